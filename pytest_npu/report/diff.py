"""What differs between two run records, worst first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pytest_npu.errors import UsageError
from pytest_npu.report.compare import Change, Limits, changes, figures_of, pair
from pytest_npu.report.record import Result, Run
from pytest_npu.report.wording import CASE_OUTCOMES, SIMULATED, case_outcome, listed, one_line
from pytest_npu.text import count

_TRENDS = {"worse": "Regressions", "unsure": "Not certain", "better": "Improvements"}
#: Wrong answers come first. A failed test comes after the figures, which say why it failed.
_TOPICS = ("conformance", "parity", "operators", "partitions", "latency", "outcome", "caveat")


@dataclass(frozen=True)
class Line:
    board: str
    test: str
    model: str | None
    change: Change

    @property
    def rank(self) -> tuple[int, int, float]:
        change = self.change
        return list(_TRENDS).index(change.trend), _TOPICS.index(change.topic), -change.size


@dataclass(frozen=True)
class Version:
    board: str
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Diff:
    compared: int
    simulated: bool
    versions: list[Version]
    lines: list[Line]
    #: ``BOARD: TEST`` of the tests that ran in one record only.
    removed: list[str]
    added: list[str]

    @property
    def regressed(self) -> bool:
        return any(line.change.trend == "worse" for line in self.lines)

    def to_record(self) -> dict[str, Any]:
        record = asdict(self)
        flat = [{**line, **line.pop("change")} for line in record.pop("lines")]
        shown = ("trend", "topic", "board", "test", "model", "text")
        found = [{name: line[name] for name in shown} for line in flat]
        return {"regressed": self.regressed, **record, "changes": found}

    def to_text(self) -> str:
        return "\n".join(map(one_line, self._text()))

    def _text(self) -> Iterator[str]:
        # What many tests saw, such as one model's operators moving, is said once.
        groups: dict[str, dict[tuple[str, str, str], list[str]]] = {trend: {} for trend in _TRENDS}
        for line in self.lines:
            key = (line.board, line.model or "", line.change.text)
            groups[line.change.trend].setdefault(key, []).append(line.test)
        worse = {(line.board, line.test) for line in self.lines if line.change.trend == "worse"}
        weaker = {(line.board, line.test) for line in self.lines if line.change.topic == "caveat"}
        caveats = f"; {len(weaker)} passed, with caveats that are new" if weaker else ""
        yield f"{count(self.compared, 'test')} compared: {len(worse) or 'none'} worse{caveats}."
        if self.simulated:
            yield f"{SIMULATED}."
        if self.versions:
            yield from ("", "Versions")
        for version in self.versions:
            old, new = version.old or "unknown", version.new or "unknown"
            yield f"  {version.board}: {version.name} {old} -> {new}"
        for trend, title in _TRENDS.items():
            if groups[trend]:
                yield from ("", title)
            for (board, model, text), tests in groups[trend].items():
                subject = model or (tests[0] if len(tests) == 1 else count(len(tests), "test"))
                yield f"  {subject} on {board}: {text}"
                if tests != [subject]:
                    yield f"    in {listed(tests, most=3)}"
        for title, keys in (("first", self.removed), ("second", self.added)):
            if keys:
                yield from ("", f"Ran only in the {title} record ({len(keys)})")
                yield f"  {listed(keys, '; ')}"


def diff(old: Run, new: Run, limits: Limits) -> Diff:
    """Boards are paired by kind. Two records of one board each are paired whatever their kinds."""
    before, after = _by_kind(old), _by_kind(new)
    if len(before) == len(after) == 1:
        kinds = [(*before, *after)]
    else:
        kinds = [(kind, kind) for kind in sorted(before.keys() & after.keys())]
    compared, versions, lines = 0, [], []
    for old_kind, new_kind in kinds:
        name = new_kind if old_kind == new_kind else f"{old_kind} -> {new_kind}"
        was, now = _facts(old, old_kind), _facts(new, new_kind)
        for fact in sorted(was.keys() | now.keys()):
            if was.get(fact) != now.get(fact):
                versions.append(Version(name, fact, was.get(fact), now.get(fact)))
        timed_alike = old.simulated == new.simulated or old_kind == new_kind
        for key in sorted(before[old_kind].keys() & after[new_kind].keys()):
            a, b = before[old_kind].pop(key), after[new_kind].pop(key)
            compared += 1
            lines += [Line(name, key, None, change) for change in _verdicts(a, b)]
            lines += [Line(name, key, None, change) for change in _new_caveats(a, b)]
            if a.conformance or b.conformance:
                continue
            figures = figures_of(b.loaded_models, new.graphs)
            for model, earlier in pair(figures_of(a.loaded_models, old.graphs), figures).items():
                if earlier.sha256 != figures[model].sha256:
                    versions.append(Version(name, model, earlier.sha256, figures[model].sha256))
                for change in changes(earlier, figures[model], limits):
                    if timed_alike or change.topic != "latency":
                        lines.append(Line(name, key, model, change))
    if not compared:
        raise UsageError("the records have no test in common on one kind of board")
    # A test that died with its worker, or that the lab gave no board, names none.
    boardless = {test.id: test for test in new.tests if test.board is None and test.red}
    for kind, left in before.items():
        for key in [key for key, test in left.items() if test.id in boardless]:
            a = left.pop(key)
            compared += 1
            lines += [Line(kind, key, None, change) for change in _verdicts(a, boardless[a.id])]
    lines.sort(key=lambda line: line.rank)
    removed, added = ([f"{k}: {key}" for k in left for key in left[k]] for left in (before, after))
    simulated = old.simulated or new.simulated
    return Diff(compared, simulated, list(dict.fromkeys(versions)), lines, removed, added)


def _by_kind(run: Run) -> dict[str, dict[str, Result]]:
    found: dict[str, dict[str, Result]] = {}
    for test in run.tests:
        if (kind := run.kind(test)) and test.outcome not in ("skipped", "interrupted"):
            found.setdefault(kind, {})[test.key] = test
    return found


def _facts(run: Run, kind: str) -> dict[str, str]:
    """Where the units of a kind differ, all their values."""
    found: dict[str, set[str]] = {}
    for board in run.boards.values():
        for name, value in board.facts.items() if board.kind == kind else ():
            found.setdefault(name, set()).add(value)
    return {name: " or ".join(sorted(values)) for name, values in found.items()}


def _new_caveats(old: Result, new: Result) -> Iterator[Change]:
    for caveat in new.pass_caveats:
        if caveat not in old.pass_caveats:
            yield Change("caveat", "unsure", f"new caveat: {caveat}")


def _verdicts(old: Result, new: Result) -> Iterator[Change]:
    if old.conformance and new.conformance and old.conformance.outcome != new.conformance.outcome:
        outcomes = old.conformance.outcome, new.conformance.outcome
        order = list(CASE_OUTCOMES)
        was, now = (order.index(word) if word in order else 0 for word in outcomes)
        words = map(case_outcome, outcomes)
        text = "{} went from '{}' to '{}'".format(new.conformance.operator, *words)
        trend = "worse" if now < was else "unsure" if outcomes[1] == "inconclusive" else "better"
        yield Change("conformance", trend, text, abs(now - was))
    elif old.red != new.red:
        causes = dict.fromkeys(f.id for f in new.findings if f.severity == "error")
        why = "a lab error" if new.lab_error else ", ".join(causes)
        text = f"went from {old.outcome} to {new.outcome}" + (f" ({why})" if why else "")
        blameless = old.lab_error or new.lab_error or new.outcome == "xfailed"
        yield Change("outcome", "unsure" if blameless else "worse" if new.red else "better", text)
    elif (old.outcome, new.outcome) == ("passed", "xfailed"):
        yield Change("outcome", "worse", "went from passed to xfailed")
