"""The table of scores that the terminal, Markdown and HTML all show."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_npu.report.compare import earlier_score
from pytest_npu.report.record import ColumnsRecord, ScoreFigures, ScoreRecord
from pytest_npu.report.tables import ModelRow
from pytest_npu.report.wording import score

_HEADS = ("model", "score", "samples", "float", "CPU", "NPU", "baseline", "drop (95% interval)")
_TITLES = {"map50": "mAP50", "top1": "top-1 accuracy", "top5": "top-5 accuracy"}


def scores_of(row: ModelRow) -> list[tuple[ScoreRecord, ScoreFigures | None]]:
    """Each different score of a model, with the baseline's on the same data."""
    found = {
        (each.name, each.data_id, each.float_model, each.npu): (
            each,
            earlier_score(load.baseline, each),
        )
        for load in row.loads
        for each in load.scores
    }
    return list(found.values())


def score_table(rows: Sequence[ModelRow]) -> list[tuple[str, ...]]:
    """The heads and then the rows, without empty columns. Nothing if there is no score."""
    lines = []
    for row in rows:
        for each, before in scores_of(row):
            name = each.name + ("" if each.labelled else " (no labels)")
            was = score(before.npu if before else None)
            lines.append((row.name, name, str(each.samples), *_columns(each), was, _drop(each)))
            for key, other in each.others.items():
                lines.append(("", _TITLES.get(key, key), "", *_columns(other), "", ""))
    used = [n for n in range(len(_HEADS)) if any(line[n] not in ("", "-") for line in lines)]
    return [tuple(line[n] for n in used) for line in (_HEADS, *lines)] if lines else []


def _columns(scores: ColumnsRecord) -> list[str]:
    return [score(value) for value in (scores.float_model, scores.cpu, scores.npu)]


def _drop(each: ScoreRecord) -> str:
    drop, low, high = (
        score(value) if value is None or each.point != 0.01 else f"{value:z.3f}"
        for value in (each.drop, *each.interval)
    )
    return f"{drop} ({low} to {high})" + ", FAILED" * (each.passed is False)
