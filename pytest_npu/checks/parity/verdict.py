"""Judging a trial: what is beyond its limit, and what the trial could not have shown."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_npu.checks.parity import boxes
from pytest_npu.checks.parity.gauge import Excess, Gauge
from pytest_npu.checks.parity.operators import Audit, audit_operators
from pytest_npu.checks.parity.probes import Unavailable, constants_differ, editable
from pytest_npu.checks.parity.trial import Case, Trial, same
from pytest_npu.checks.parity.values import Array, is_quantized, numbers
from pytest_npu.checks.parity_options import REFERENCES
from pytest_npu.model import Operator
from pytest_npu.text import percent

#: Up to this many times its limit, an error may be rounding that built up. The operators say.
DOUBTFUL = 4.0
#: From this share of its limit, an error is unusual enough to look at the operators too. Since
#: the user did not ask for that, only one that is this many times beyond rounding counts: the
#: second figure is for sums of products, which leave an NPU less freedom than its tables do.
UNUSUAL = 0.55
GROSS = (4.0, 1.5)
#: Rounding does not level an output whose values lie further apart than this.
_BLANK_STEPS = 16


@dataclass(frozen=True)
class Breach:
    """A measurement beyond its limit, on a tensor or (with no index) on the whole."""

    index: int | None
    text: str
    excess: Excess


class Verdict:
    """``origin`` says where the samples came from: ``generated``, ``given`` or ``recorded``."""

    def __init__(self, trial: Trial, origin: str) -> None:
        self.trial, self.origin = trial, origin
        self.notes, self.caveats = list(trial.notes), list(trial.caveats)
        self.excesses = {index: self._excess(index) for index in trial.gauges}
        self.audit_problem = ""
        self.built_up = False
        self.breaches = self._breaches()
        if self.breaches and self._doubtful() and self.audit and not self.audit.faults:
            self.built_up = self.reproduced()
        if self.built_up:
            worst = max(self.breaches, key=lambda breach: breach.excess.ratio)
            self.caveats.append(
                f"an error of {percent(worst.excess.ratio)} of its limit passed, since every "
                f"operator is within rounding and it built up: {worst.text}"
            )
            self.breaches = []
        #: Beyond limits that could not be calibrated. That is neither a pass nor a mismatch.
        self.unproven = [breach for breach in self.breaches if breach.excess.guessed]
        self.breaches = [breach for breach in self.breaches if not breach.excess.guessed]
        if not self.breaches and (self._strict or self._unusual()) and self.audit:
            self.breaches = [
                Breach(None, f"{f.watch.label}, given the same inputs, {f.excess.text}", f.excess)
                for f in self.audit.faults
                if self._strict or f.excess.ratio > GROSS[trial.port.graph.macs(f.op) > 0]
            ]
        if self.audit_problem and self._edited:
            self.caveats.append(
                "the file's constants are not the source's, and its operators could not be "
                f"checked one by one: {self.audit_problem}"
            )

    @cached_property
    def _edited(self) -> bool:
        """The file's constants are not the source's, which is reason to check every operator."""
        subject, port = self.trial.subject, self.trial.port
        by_default = self._may_look_inside and bool(self.calibrated)
        return by_default and constants_differ(port.source, editable(subject, port))

    @property
    def _strict(self) -> bool:
        return self.trial.options.deep or self._edited

    def _excess(self, index: int) -> Excess:
        trial, gauge = self.trial, self.trial.gauges[index]
        if gauge.broken:
            return Excess(math.inf, gauge.broken)
        explicit = index in trial.tolerances and trial.tolerances[index].explicit
        excess = trial.metrics[index].explicit() if explicit else gauge.calibrated()
        if gauge.stuck and (excess.ratio > 1 or gauge.watch.kind != "decided"):
            text = "does not follow the input: it is the same for every sample"
            return Excess(max(excess.ratio, 1.01), text)
        if (explicit or excess.guessed) and self.is_blank(index):
            text = "holds one and the same value throughout, where the reference's values differ"
            return Excess(max(excess.ratio, 1.01), text)
        if index in trial.unstable:
            text = "changes between two runs on the same input, though the model has no state"
            return Excess(max(excess.ratio, 1.01), text)
        return excess

    def is_blank(self, index: int) -> bool:
        """A dead output that too few samples, and a wide limit, would let pass."""
        gauge = self.trial.gauges[index]
        pairs = [(c.got[index], c.truth[index]) for c in self.trial.cases if index in c.got]
        return (
            gauge.watch.kind == "rounded"
            and not any(_spread(got) for got, _ in pairs)
            and any(_spread(truth) > _BLANK_STEPS * gauge.step for _, truth in pairs)
        )

    def _breaches(self) -> list[Breach]:
        gauges = self.trial.gauges
        breaches = [
            Breach(index, f"{gauges[index].watch.label} {excess.text}", excess)
            for index, excess in self.excesses.items()
            if not excess.ratio <= 1
        ]
        # Outputs first, since they are what the user knows.
        breaches.sort(key=lambda b: (b.index not in self.trial.tolerances, -b.excess.ratio))
        if self.trial.task and (excess := self.trial.task.excess()).ratio > 1:
            breaches.insert(0, Breach(None, excess.text, excess))
        return breaches

    @property
    def suspect(self) -> bool:
        """Something is beyond its limit, whether or not that limit was calibrated."""
        return bool(self.breaches or self.unproven)

    @property
    def against_source(self) -> bool:
        return self.trial.options.expected is None and self.trial.options.reference in REFERENCES

    @property
    def _may_look_inside(self) -> bool:
        return self.trial.options.inner and self.against_source

    def _unusual(self) -> bool:
        excesses = self.excesses.values()
        return self._may_look_inside and any(e.gradual and e.ratio > UNUSUAL for e in excesses)

    def _doubtful(self) -> bool:
        gauges = self.trial.gauges
        return self._may_look_inside and all(
            breach.index is not None
            and breach.excess.gradual
            and (breach.excess.ratio <= DOUBTFUL or gauges[breach.index].watch.kind == "decided")
            for breach in self.breaches
        )

    @cached_property
    def cases(self) -> list[Case]:
        """The evidence in the order to run it in: the worst first, where there is no state."""
        trial = self.trial
        if trial.port.source.stateful:
            return trial.cases[: trial.unbroken]
        return sorted(trial.cases, key=lambda case: -case.badness)

    @property
    def wrong_tensors(self) -> list[int]:
        """Those beyond their limits; all the outputs if only the whole is, as in a lost score."""
        wrong = [breach.index for breach in self.breaches if breach.index is not None]
        return wrong or list(self.trial.port.graph.outputs if self.breaches else ())

    @cached_property
    def audit(self) -> Audit | None:
        """Each operator's own error, on the samples that were kept."""
        trial = self.trial
        try:
            if trial.subject.source is None:
                raise Unavailable("its source is not known")
            samples = [case.sample for case in self.cases]
            return audit_operators(
                trial.subject,
                trial.port,
                samples,
                show=self.wrong_tensors,
                every=bool(self.breaches) or self._edited,
            )
        except Unavailable as error:
            self.audit_problem = str(error)
            return None

    def reproduced(self) -> bool:
        """Whether the copy that shows every tensor gave the very values that were too far off."""
        worst = max(self.trial.cases, key=lambda case: case.badness)
        if self.audit is None or worst not in self.cases:
            return False
        detections = boxes.post_processed(self.trial.port.graph)
        cases = [case for case in self.cases if case.got]
        for case, shown in zip(cases, self.audit.shown, strict=True):
            shown = boxes.tidy(shown, detections, case.truth)
            if not all(n in shown and same(shown[n], case.got[n]) for n in self.wrong_tensors):
                return False
        return True

    @cached_property
    def blind(self) -> list[Gauge]:
        """The calibrated outputs for which a constant would have passed, with all behind them."""
        trial = self.trial
        sensitive = [
            g.watch for g in trial.gauges.values() if g.watch.role == "head" and g.sensitive
        ]
        seen = {output for watch in sensitive for output in watch.feeds}
        return [
            trial.gauges[index]
            for index in self.calibrated
            if index not in seen and not trial.gauges[index].sensitive
        ]

    @property
    def calibrated(self) -> list[int]:
        """The outputs for which the user set no limit."""
        return [index for index, limits in self.trial.tolerances.items() if not limits.explicit]

    @property
    def insensitive(self) -> bool:
        return 0 < len(self.blind) == len(self.calibrated)

    @property
    def flat(self) -> bool:
        return not any(gauge.signal.deviation().peak for gauge in self.trial.gauges.values())

    @property
    def undefined(self) -> bool:
        return any(gauge.undefined for gauge in self.trial.gauges.values())

    @property
    def dead_product(self) -> Operator | None:
        """LiteRT's BATCH_MATMUL gives zeros for per-channel weights, and no error."""
        trial, graph = self.trial, self.trial.port.graph
        for op in graph.operators:
            if op.name == "BATCH_MATMUL" and any(
                len(graph.tensors[n].scales) > 1 for n in op.inputs
            ):
                index = op.outputs[0]
                seen = [case.truth[index] for case in trial.cases if index in case.truth]
                level = not any(map(_spread, seen)) if seen else self.against_source and self.flat
                if level and is_quantized(graph.tensors[index]):
                    return op
        return None


def _spread(values: Array) -> float:
    return float(np.ptp(numbers(values))) if values.size else 0.0
