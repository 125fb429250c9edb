"""Apply the stacks' rules to a log."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pytest_npu.diagnosis.counts import Count, judge_converters, judge_summaries, summaries
from pytest_npu.diagnosis.messages import FIELD, message
from pytest_npu.diagnosis.ranking import EVIDENCE_LINES, is_failure, rank, with_evidence
from pytest_npu.diagnosis.transcript import Run, read_runs
from pytest_npu.diagnosis.unknown import EXCUSED, FAILURE, unrecognised
from pytest_npu.findings import Finding
from pytest_npu.stacks import Stack, all_stacks, common
from pytest_npu.stacks.rules import Rule


@dataclass(frozen=True)
class Diagnosis:
    """What a log shows: its findings, root cause first, and the delegate's count if it has one."""

    findings: tuple[Finding, ...] = ()
    delegation: Count | None = None

    def to_record(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_record() for finding in self.findings],
            "delegation": self.delegation._asdict() if self.delegation else None,
        }


def diagnose(text: str, stacks: Iterable[Stack] | None = None) -> Diagnosis:
    """Read runtime output, kernel log and console by the rules of ``stacks`` (default: all)."""
    runs = read_runs(text)
    if not runs:
        return Diagnosis()
    chosen = all_stacks() if stacks is None else tuple(stacks)
    everything = " ".join(run.flat for run in runs)
    rules = [
        (rule, present)
        for rule in (*(rule for stack in chosen for rule in stack.rules), *common.RULES)
        if (present := [text for text in rule.messages if message(text).anchor in everything])
    ]
    topics = _topics(tuple(stack.name for stack in chosen))
    findings = [finding for run in runs for finding in _read(run, rules, topics)]
    return Diagnosis(tuple(rank(findings)), _count(runs))


def summary_count(text: str) -> Count | None:
    """``(delegated, total, partitions)`` from any delegate's summary line."""
    return _count(read_runs(text))


def _count(runs: Sequence[Run]) -> Count | None:
    """The main graph's count, from the first run that fell back or else the first of all."""
    firsts = [next(iter(found)) for found in map(summaries, runs) if found]
    return min(firsts, key=lambda figures: figures.delegated > 0, default=None)


@cache
def _topics(names: tuple[str, ...]) -> re.Pattern[str]:
    words = {*common.NPU_WORDS, *(name.lower() for name in names)} - {"generic"}
    return re.compile(rf"(?<![a-z])(?:lib)?(?:{'|'.join(map(re.escape, sorted(words)))})")


def _read(
    run: Run, rules: Sequence[tuple[Rule, list[str]]], topics: re.Pattern[str]
) -> list[Finding]:
    claimed = bytearray(len(run.text))
    causes: list[Finding] = []
    later: dict[int, Finding] = {}
    for rule, messages in rules:
        matches = _claim(rule, messages, run, claimed)
        if matches and rule.consequence:
            later[matches[0].start()] = _finding(rule, matches, run)
        elif matches:
            causes.append(_finding(rule, matches, run))
    causes = rank(causes)
    consequences = [later[start] for start in sorted(later)]
    # If the log shows no cause, its first consequence is reported in place of one.
    root = next(filter(is_failure, [*causes, *consequences]), None)
    if root:
        joined = with_evidence(root, (finding.evidence for finding in consequences))
        findings = [joined, *(finding for finding in causes if finding is not root)]
    else:
        findings = causes + consequences
    errors = {finding.id for finding in findings if finding.severity == "error"}
    if errors.isdisjoint(("cpu-fallback", "model-not-converted")):
        findings += judge_summaries(summaries(run))
    return [*findings, *judge_converters(run), *unrecognised(run, claimed, topics)]


def _claim(rule: Rule, messages: list[str], run: Run, claimed: bytearray) -> list[re.Match[str]]:
    """Match ``rule`` where no earlier rule has, and mark that text as explained."""
    matches = [match for match in run.find(*messages) if not any(claimed[slice(*match.span())])]
    if not matches or (rule.when and not run.has(*rule.when)) or run.has(*rule.unless):
        return []
    mark = bytes([FAILURE if rule.severity == "error" else EXCUSED])
    for match in matches:
        claimed[slice(*match.span())] = mark * len(match.group())
    return sorted(matches, key=re.Match.start)


def _finding(rule: Rule, matches: list[re.Match[str]], run: Run) -> Finding:
    words = run.fields(matches[0])
    cause, remedy = (
        FIELD.sub(lambda field: words.get(field[1], field[1].upper()), text)
        for text in (rule.cause, rule.remedy)
    )
    # Leave room in the evidence for the lines of this finding's consequences.
    quotes = [run.quote(*match.span()) for match in matches[: EVIDENCE_LINES // 2 + 1]]
    return with_evidence(Finding(rule.id, rule.severity, cause, remedy, "", rule.suspected), quotes)
