"""What a test must have shown by its end, and the record of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_npu.checks.delegation import judge_delegation
from pytest_npu.checks.latency import judge_latency, measure_latency
from pytest_npu.diagnosis import rank
from pytest_npu.errors import BoardError, CheckFailed, NpuError
from pytest_npu.findings import Finding, describe
from pytest_npu.session.board import Board
from pytest_npu.session.interpreter import NpuInterpreter
from pytest_npu.session.use import Use
from pytest_npu.session.watch import ABOUT_DELEGATION, Evidence, is_proof, telling
from pytest_npu.text import count, shortened

_NOT_FORGIVEN = "npu_board.forgive() does not waive a requires_* marker."
#: Options of ``requires_parity`` that describe its ``inputs``, and not the test's own inferences.
_ABOUT_INPUTS = ("inputs", "labels", "task", "expected", "max_drop", "min_score", "preprocess")


@dataclass(frozen=True)
class Requirements:
    """The arguments of a test's markers. Each mapping must hold for every model."""

    delegation: tuple[Mapping[str, Any], ...] = ()
    parity: Mapping[str, Any] | None = None
    latency: tuple[Mapping[str, Any], ...] = ()
    #: The test asked for a fault, so one that it catches is no surprise.
    expects_faults: bool = False

    @property
    def marked(self) -> bool:
        return bool(self.delegation or self.latency or self.parity is not None)

    @property
    def allows_the_cpu(self) -> bool:
        """Whether ``min_ratio=0`` holds, and no operator is wanted on the NPU all the same."""
        return bool(self.delegation) and all(
            wanted.get("min_ratio") == 0 and not wanted.get("on_npu") for wanted in self.delegation
        )


def prepare(board: Board, requirements: Requirements) -> None:
    """Have the inferences of this test heard, if they must all match the CPU."""
    if requirements.parity is not None:
        given = requirements.parity.get("inputs") is not None
        board.watch.audit = {
            name: value
            for name, value in requirements.parity.items()
            if name not in (_ABOUT_INPUTS if given else ["inputs"])
        }
    for interpreter in board.interpreters:
        if isinstance(interpreter, NpuInterpreter):
            interpreter._listen(requirements.parity is not None)


def judge(board: Board, requirements: Requirements, arguments: Iterable[object]) -> None:
    """Raise unless a test that ran to its end, given these fixtures, deserves to pass."""
    __tracebackhide__ = True
    watch = board.watch
    if requirements.marked and not watch.uses():
        for value in arguments:
            if isinstance(value, NpuInterpreter):
                watch.use(value)
    caught = bool(watch.errors) or watch.events_read is not None
    if caught and requirements.expects_faults and not requirements.marked:
        watch.forgiven = True
    _raise_what_was_caught(board, requirements)
    if requirements.marked and not watch.uses():
        # A load that failed, and was forgiven, says why.
        causes = [f for e in watch.errors if isinstance(e, NpuError) for f in e.findings]
        headline = "This test has a requirement on the NPU, but ran no model there."
        hint = _NOT_FORGIVEN if watch.errors else "Load one with the npu_interpreter fixture."
        raise CheckFailed(describe(f"{headline} {hint}", (), telling(causes)), causes)
    forgiven = watch.forgiven and bool(watch.errors)
    try:
        for use in watch.uses():
            _judge_delegation(use, requirements)
            if requirements.parity is not None:
                _judge_parity(use, requirements.parity)
            for wanted in requirements.latency:
                _judge_latency(use, wanted)
    except BoardError as error:
        if forgiven:
            error.add_note(_NOT_FORGIVEN)
        raise
    for handed in watch.handed:
        if not handed.read:
            raise handed.failure


def judge_logs(board: Board, requirements: Requirements, evidence: Evidence) -> Evidence:
    """Raise if the logs prove a failure that the runtime kept quiet about.

    Returns the evidence less the failures that are a neighbour's, which become caveats.
    """
    __tracebackhide__ = True
    watch = board.watch
    # Reading the logs may have shown that the board is lost.
    _raise_what_was_caught(board, requirements)
    uses = watch.uses()
    if uses and not watch.saw_everything:
        watch.caveats.append("the kernel log could not be read whole, so a crash could go unseen")
    proof = [finding for finding in rank(evidence.findings) if is_proof(finding)]
    if watch.forgiven or not proof:
        return evidence
    if all(map(_is_unharmed, uses)):
        own = [*watch.own_findings(evidence.logs), *(f for u in uses for f in u.npu._findings)]
        if not any(map(is_proof, own)):
            watch.caveats += [
                f"trouble elsewhere on the board ({f.id}): " + f.evidence.partition("\n")[0]
                for f in proof
            ]
            return replace(evidence, findings=tuple(own))
        proof = [finding for finding in rank(own) if is_proof(finding)]
    if not uses:
        # A test of a remote processor may start it on bad firmware, or crash it and see that.
        read = watch.events_read or ""
        proof = [
            finding
            for finding in proof
            if finding.id != "device-unavailable"
            and not (
                finding.id == "remoteproc-crash"
                and all(line in read for line in finding.evidence.splitlines())
            )
        ]
    if proof:
        rows = uses[0].npu._plan.rows if len(uses) == 1 else watch.remoteprocs.rows
        headline = "The test ran to its end, but the board reported a failure."
        raise CheckFailed(describe(headline, rows, telling(proof)), proof)
    return evidence


def _is_unharmed(use: Use) -> bool:
    """Whether a model kept its place on the NPU and answered, and its process has not died."""
    __tracebackhide__ = True
    npu = use.npu
    if npu in npu._board.interpreters and not npu._may_reload:
        npu._remote.get_signature_list()
    return use.ran_on_npu and not npu._remote.partitions_lost


def caveats(board: Board) -> list[str]:
    """What the present test's pass does not prove."""
    of_models = (caveat for use in board.watch.uses() for caveat in use.caveats)
    return list(dict.fromkeys([*of_models, *board.watch.caveats]))


def refuse_caveats(board: Board) -> None:
    __tracebackhide__ = True
    if board.settings.strict and (found := caveats(board)):
        remedy = "remove its cause, or run without --npu-strict to pass with the caveat"
        findings = [Finding("evidence-unavailable", "error", text, remedy) for text in found]
        headline = (
            f"The test passed with {count(len(found), 'caveat')}, which --npu-strict forbids."
        )
        raise CheckFailed(describe(headline, board.watch.remoteprocs.rows, findings), findings)


def _raise_what_was_caught(board: Board, requirements: Requirements) -> None:
    __tracebackhide__ = True
    for error in () if board.watch.forgiven else board.watch.errors:
        findings = error.findings if isinstance(error, NpuError) else ()
        # A wrong call, such as invoke() before allocate_tensors(), has no finding.
        if requirements.marked or any(finding.severity == "error" for finding in findings):
            error.add_note(
                "The test went on after this error. If that is its purpose, "
                "call npu_board.forgive()."
            )
            raise error


def _judge_delegation(use: Use, requirements: Requirements) -> None:
    __tracebackhide__ = True
    npu = use.npu
    findings = rank(npu._findings)
    for wanted in requirements.delegation or ({},):
        judge_delegation(npu.delegation, **wanted, rows=npu._plan.rows, findings=findings)
    if requirements.delegation and not use.invoked:
        _reload_if_closed(npu)
        with npu._checking() as remote:
            measure_latency(remote, None, runs=1, warmup=0)
    lost = npu._remote.partitions_lost
    if lost and not requirements.allows_the_cpu:
        finding = Finding(
            "cpu-fallback",
            "error",
            "TFLite took the work back from the delegate after loading, as it may on a resize",
            "Export the model with the shapes that it runs at.",
        )
        headline = f"{count(lost, 'NPU partition')} ran on the CPU."
        raise CheckFailed(describe(headline, npu._plan.rows, [finding]), [finding])


def _judge_parity(use: Use, wanted: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    npu = use.npu
    _reload_if_closed(npu)
    given = wanted.get("inputs") is not None
    # With no inference to judge, the audit would hold generated inputs to the limits.
    if use.audit or not given:
        with npu._checking():
            parity = npu._audit().finish()
        use.add_parity(parity)
        npu._require(parity)
    if given:
        npu.assert_parity(**wanted)


def _judge_latency(use: Use, wanted: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    npu = use.npu
    cpu = wanted.get("min_speedup") is not None
    if use.latency is None or (cpu and use.latency.speedup is None):
        _reload_if_closed(npu)
        npu.benchmark(cpu=cpu)
    assert use.latency
    limits = {name: wanted.get(name) for name in ("max_ms", "min_speedup")}
    judge_latency(use.latency, **limits, rows=npu._plan.rows)


def _reload_if_closed(npu: NpuInterpreter) -> None:
    npu._may_reload = npu._may_reload or npu._remote.closed


def record(board: Board, evidence: Evidence, error: BaseException | None) -> dict[str, Any]:
    """The board's part of a test's entry in the run record."""
    watch = board.watch
    uses = watch.uses()
    raised = list(error.findings) if isinstance(error, NpuError) else []
    logs, seen = evidence.logs, list(evidence.findings)
    if error is None:
        # The graph has cleared what a log only suggests.
        seen = [f for f in seen if is_proof(f) or f.severity != "error" or f.id == "unrecognised"]
        if uses and all(use.npu.delegation.ratio is not None for use in uses):
            # A log counts the nodes of a converted file, which says little about the source.
            seen = [f for f in seen if not (f.id == "low-delegation" and f.suspected)]
        seen += filter(None, map(_passed_over, uses))
    elif any(finding.id in ABOUT_DELEGATION for finding in raised):
        # The graph has given the cause, where a log can only guess at it.
        seen = [finding for finding in seen if finding.id not in ABOUT_DELEGATION]
    elif not isinstance(error, BoardError):
        for use in uses:
            try:
                judge_delegation(use.npu.delegation, min_ratio=None, findings=use.npu._findings)
            except CheckFailed as fallback:
                seen += fallback.findings
    known = {finding.id for finding in raised}
    findings = [*raised, *(f for f in rank(seen) if f.id not in known and f.id != "harmless")]
    confirmation = watch.kernel_evidence(logs) if uses else []
    return {
        "board": board.info.to_record(),
        "unit": board.rig.name,
        "findings": [finding.to_record() for finding in findings],
        # Cut now, since pytest holds every entry until the run ends.
        "logs": {name: shortened(text) for name, text in vars(logs).items()},
        "models": [
            *(use.to_record(confirmation) for use in uses),
            *({"name": m.name, "sha256": m.sha256, "loaded": False} for m in watch.not_loaded),
        ],
        "caveats": caveats(board) if error is None else [],
    }


def _passed_over(use: Use) -> Finding | None:
    """A test may look at a comparison that did not pass, and pass all the same."""
    if use.parity is None or use.parity.passed:
        return None
    kind = "parity-mismatch" if use.parity.status == "failed" else "parity-inconclusive"
    cause = f"a test passed, though a comparison of {use.npu._plan.given.name} did not"
    return Finding(kind, "warning", cause, "Unless that is meant, call assert_parity().")
