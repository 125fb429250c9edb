"""The tables that the terminal, Markdown and HTML all show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pytest_npu.findings import Finding
from pytest_npu.report import wording
from pytest_npu.report.record import Case, Delegation, ModelRun, Parity, Result, Run, badness
from pytest_npu.stacks.kernel import shows_work
from pytest_npu.text import count, percent

MODEL_HEADS = ("model", "NPU ops", "MACs", "parts", "parity", "latency", "vs CPU", "tests")
#: The outcomes that have a column even when no case met them.
_USUAL_OUTCOMES = ("npu-right", "cpu", "npu-wrong", "crash")
#: Makes foreign text safe inside a sentence.
Quote = Callable[[str], str]
_PARITY_RANK = {"failed": 2, "inconclusive": 1}


@dataclass
class ModelRow:
    """One model on one board. Where its tests disagree, the worst figure stands."""

    board: str
    tests: dict[str, Result] = field(default_factory=dict)
    loads: list[ModelRun] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.loads[0].name + " (converted)" * self.loads[0].converted

    @property
    def loaded(self) -> bool:
        return any(load.loaded for load in self.loads)

    @property
    def placed(self) -> ModelRun:
        def ratio(load: ModelRun) -> float:
            known = load.delegation.ratio if load.delegation else None
            return 2 if known is None else known

        return min(self.loads, key=lambda load: (not load.loaded, ratio(load)))

    @property
    def checked(self) -> ModelRun:
        def rank(load: ModelRun) -> tuple[int, float]:
            if load.parity is None:
                return -1, 0
            return _PARITY_RANK.get(load.parity.status, 0), load.parity.limit_used or 0

        return max(self.loads, key=rank)

    @property
    def timed(self) -> ModelRun:
        return max(self.loads, key=lambda load: load.latency.median_ms if load.latency else -1)

    @property
    def kernel_evidence(self) -> tuple[str, ...]:
        """The strongest that any of its tests saw."""
        seen = (load.kernel_evidence for load in self.loads)
        return max(seen, key=lambda lines: (any(map(shows_work, lines)), bool(lines)))

    @property
    def kernel_confirmed(self) -> bool:
        return any(map(shows_work, self.kernel_evidence))

    @property
    def too_slow(self) -> bool:
        findings = (finding for test in self.tests.values() for finding in test.findings)
        return any((f.id, f.severity) == ("too-slow", "error") for f in findings)

    @property
    def outcome(self) -> str:
        return min((test.outcome for test in self.tests.values()), key=badness)

    @property
    def verdict(self) -> str:
        """The worst outcome of its tests, or ``doubtful`` for a pass that proves less."""
        parity = self.checked.parity
        doubts = (
            parity and parity.status != "passed",
            any(test.caveats for test in self.tests.values()),
            not self.loaded,
        )
        return "doubtful" if self.outcome == "passed" and any(doubts) else self.outcome

    @property
    def tally(self) -> str:
        found = Counter(test.outcome for test in self.tests.values())
        return ", ".join(f"{found[outcome]} {outcome}" for outcome in sorted(found, key=badness))

    @property
    def cells(self) -> tuple[str, ...]:
        """Under ``MODEL_HEADS``."""
        if not self.loaded:
            return (self.name, "did not load", *"-----", self.tally)
        placed = self.placed.delegation or Delegation()
        parity, latency = self.checked.parity, self.timed.latency
        share = "unknown" if placed.ratio is None else percent(placed.ratio)
        if placed.npu_ops is not None:
            share = f"{placed.npu_ops}/{placed.total_ops} ({share})"
        return (
            self.name,
            share,
            "-" if placed.mac_ratio is None else percent(placed.mac_ratio),
            "-" if placed.partitions is None else str(placed.partitions),
            _parity_cell(parity) if parity else "not checked",
            wording.milliseconds(latency.median_ms) if latency else "not timed",
            wording.times(latency.speedup) if latency and latency.speedup is not None else "-",
            self.tally,
        )


def _parity_cell(parity: Parity) -> str:
    word = {"passed": "ok", "failed": "FAILED"}.get(parity.status)
    if word and parity.limit_used is not None:
        return f"{word}, {wording.of_limit(parity.limit_used)} of limit"
    return word or parity.status


def model_rows(run: Run) -> dict[str, list[ModelRow]]:
    """By board, the models with a failed test first."""
    rows: dict[tuple[str, str, str, bool], ModelRow] = {}
    for test in run.tests:
        for model in test.models if test.board and not test.conformance else ():
            board = test.board or ""
            key = (board, model.name, model.sha256, model.converted)
            row = rows.setdefault(key, ModelRow(board))
            row.tests[test.id] = test
            row.loads.append(model)
    by_board: dict[str, list[ModelRow]] = {}
    for row in sorted(rows.values(), key=lambda row: (row.board, badness(row.outcome), row.name)):
        by_board.setdefault(row.board, []).append(row)
    return by_board


def kernel_note(rows: Sequence[ModelRow], quote: Quote = str) -> str:
    """Whether the board's kernel showed the NPU at work."""
    rows = [row for row in rows if row.loaded]
    silent = [quote(row.name) for row in rows if not row.kernel_confirmed]
    if rows and not silent:
        return "The kernel confirmed the work of the NPU."
    some = f" on {wording.listed(silent, most=3)}" if len(silent) < len(rows) else ""
    if any(row.kernel_evidence for row in rows):
        return f"The kernel saw the NPU awake, but did not confirm its work{some}."
    return "The kernel did not confirm the work of the NPU."


@dataclass
class Support:
    """The conformance cases of one board."""

    operator2cases: dict[str, list[Case]] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[str]:
        """The four usual ones, best first, then any other that was met."""
        met = {case.outcome for cases in self.operator2cases.values() for case in cases}
        return [*_USUAL_OUTCOMES, *sorted(met.difference(_USUAL_OUTCOMES))]

    @property
    def heads(self) -> tuple[str, ...]:
        outcomes = map(wording.case_outcome, self.outcomes)
        return ("operator", *outcomes, "on the NPU and always right for")

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """Under ``heads``, with the totals last."""
        outcomes, rows, total = self.outcomes, [], Counter[str]()
        for operator, cases in sorted(self.operator2cases.items()):
            found = Counter(case.outcome for case in cases)
            total += found
            flawed = {case.variant for case in cases if case.outcome != "npu-right"}
            sound = ", ".join(sorted({case.variant for case in cases} - flawed))
            numbers = (str(found[outcome] or "-") for outcome in outcomes)
            rows.append((operator, *numbers, (sound or "-") if flawed else "every case"))
        totals = (str(total[outcome]) for outcome in outcomes)
        return [*rows, (f"all {count(total.total(), 'case')}", *totals, "")]


def support(run: Run) -> dict[str, Support]:
    """By board."""
    found: dict[str, Support] = {}
    for test in run.tests:
        if test.board and (case := test.conformance):
            table = found.setdefault(test.board, Support())
            table.operator2cases.setdefault(case.operator, []).append(case)
    return dict(sorted(found.items()))


def causes(tests: Sequence[Result]) -> list[tuple[Finding, dict[int, Result]]]:
    """Each error and then each warning once, with the tests that met it, by their index."""
    found: dict[tuple[str, str], tuple[Finding, dict[int, Result]]] = {}
    for severity in ("error", "warning"):
        for number, test in enumerate(tests):
            expected = test.outcome == "xfailed" or (test.conformance and not test.red)
            for finding in () if expected else test.findings:
                if finding.severity == severity:
                    found.setdefault((finding.id, finding.cause), (finding, {}))[1][number] = test
    return list(found.values())


def caveats(tests: Sequence[Result]) -> dict[str, dict[int, Result]]:
    """Each caveat once, with the tests that passed with it, by their index."""
    found: dict[str, dict[int, Result]] = {}
    for number, test in enumerate(tests):
        for caveat in test.pass_caveats:
            found.setdefault(caveat, {})[number] = test
    return found


def unused_notes(run: Run, quote: Quote = str) -> list[str]:
    """A sentence for each named board on whose NPU no model ran."""
    reached = {board.kind for board in run.boards.values()}
    return [
        f"NOTHING RAN on the NPU of {quote(kind)}: "
        + ("no test ran a model there." if kind in reached else "no test reached the board.")
        for kind in run.npu_unused
    ]


def ungated(run: Run) -> list[str]:
    """The kinds of board on which tests loaded models, and none had an entry in the baseline."""
    kind2gated: dict[str, bool] = {}
    for test in run.tests if run.baseline and run.baseline.updated is None else ():
        if test.loaded_models and not test.conformance and (kind := run.kind(test)):
            gated = any(model.baseline for model in test.models)
            kind2gated[kind] = kind2gated.get(kind, False) or gated
    return sorted(kind for kind, gated in kind2gated.items() if not gated)


def baseline_notes(run: Run, most: int | None, quote: Quote = str) -> list[str]:
    """Sentences on how the run stood to its baseline. The first is the overview."""
    use = run.baseline
    if use is None:
        return []
    if use.updated is None:
        done = f"{count(use.compared, 'test')} compared"
    elif run.interrupted:
        done = "not updated, since the run was interrupted"
    else:
        done = f"updated from {count(use.updated, 'test')} that passed"
    kept = f"; it holds {count(use.not_run, 'test')} that did not run" if use.not_run else ""
    notes = [f"Baseline {quote(use.path)}: {done}{kept}."]
    for kind in ungated(run):
        notes.append(
            f"NOTHING WAS GATED on {quote(kind)}: the baseline has no entry for these tests there. "
            "Test ids start at pytest's rootdir, which an ini file fixes."
        )
    for title, keys in (
        ("Missing from the baseline, so not gated", use.missing),
        ("Stale in the baseline, since no such test was found", use.stale),
    ):
        if keys:
            names = wording.listed([quote(key) for key in keys], "; ", most)
            notes.append(f"{title} ({len(keys)}): {names}")
    return notes
