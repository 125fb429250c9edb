"""What the NPU is compared with, and the twins that calibrate the comparison."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache as once
from importlib.metadata import version

import numpy as np

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.reference import cache
from pytest_npu.checks.parity.reference.twins import twin_sample
from pytest_npu.checks.parity.values import Sample, Values, describe_tensor, fingerprint, reason
from pytest_npu.checks.parity_options import REFERENCES, ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.runtime.executor import Executor, open_on_host
from pytest_npu.runtime.values import Kernels

#: A long run has calibrated itself by then, and goes on with two twins and no cache.
SETTLED_AFTER = 64
_LARGE_MACS = 5_000_000
#: Beyond this, the reference kernels take seconds for one inference.
_SLOW_MACS = 500_000_000
_REFUSALS = (RuntimeError, ValueError, MemoryError)
#: Each set of kernels refuses a few graphs that another runs. These are tried in turn.
_CHOICES: dict[Kernels, tuple[Kernels, ...]] = {
    "reference": ("reference", "builtin", "default"),
    "builtin": ("builtin", "default", "reference"),
    "default": ("default", "builtin", "reference"),
}


class NoReference(Exception):
    """The reference cannot be run, at all or on these inputs."""


class HostRun:
    """A model on the host, loaded on first use. ``twin`` makes it that twin of itself."""

    def __init__(
        self, entry: EntryPoint, kernels: Kernels, stack: ExitStack, twin: int | None = None
    ) -> None:
        self._entry, self._stack, self._twin = entry, stack, twin
        self.kernels, *self._untried = _CHOICES[kernels]
        self._executor: Executor | None = None

    def run(self, samples: Sequence[Sample], *, rounded: bool = True) -> list[Values]:
        entry, twin = self._entry, self._twin
        if twin is not None:
            # Seeded by the inputs, so that a result does not depend on what came from the cache.
            rng = np.random.default_rng([twin, int(fingerprint(samples[:1])[:8], 16)])
            samples = [twin_sample(entry.source, sample, rng) for sample in samples]
        while True:
            loaded = False
            try:
                self._executor = self._executor or self._load()
                loaded = True
                results = list(entry.run(self._executor, samples, rounded=rounded))
            except _REFUSALS as error:
                # Reference kernels that load a graph refuse only inputs that are not valid.
                if not self._untried or (loaded and self.kernels == "reference"):
                    raise NoReference(reason(error)) from None
                if self._executor:
                    self._executor.close()
                self._executor, self.kernels = None, self._untried.pop(0)
                continue
            if entry.source.stateful:  # Other kernels would start without the state.
                self._untried.clear()
            return results

    def _load(self) -> Executor:
        entry, model = self._entry, self._entry.model
        if self._twin is not None:
            twin = entry.source.format.perturb(entry.source, self._twin)
            model = twin.format.expose(twin, entry.target.outputs, entry.graph.index)
        executor = self._stack.enter_context(open_on_host(model, self.kernels))
        executor.model = entry.model  # It has the same graph, and the twin's bytes can go.
        return executor


@dataclass(frozen=True)
class Reference:
    """For one sample: what to compare with, and twins to be measured against ``base``."""

    truth: Values
    base: Values
    twins: list[Values]


def reference_name(options: ParityOptions) -> str:
    if options.expected is not None:
        return "the stored outputs"
    if options.reference in REFERENCES:
        return "the board's CPU" if options.reference == "board" else "the host's reference kernels"
    name = "the given model" if isinstance(options.reference, bytes) else options.reference
    return f"{name!s} on the host"


@once
def host_id(runtime_package: str) -> tuple[str, str]:
    return version(runtime_package), platform.machine()


class References:
    """Computes the reference and its twins for each batch of samples, or reads them from disk."""

    def __init__(
        self,
        subject: Subject,
        shipped: EntryPoint,
        inner: Iterable[int],
        options: ParityOptions,
        stack: ExitStack,
        *,
        calibrate: bool,
        may_be_fast: bool,
    ) -> None:
        self._subject, self._options, self._stack = subject, options, stack
        self._entry = EntryPoint.exposing(shipped.source, shipped.graph.index, inner)
        self._macs = sum(op.macs for op in shipped.graph.operators)
        self._kernels: Kernels = (
            "builtin" if may_be_fast and self._macs > _SLOW_MACS else "reference"
        )
        self._host = HostRun(self._entry, self._kernels, stack)
        #: A plain file's operators can be checked, so a slow one needs few twins.
        self._few_twins = (
            self._kernels != "reference" and options.inner and shipped.model is shipped.source
        )
        self._board: Executor | None = None
        self._other = None
        if options.reference not in REFERENCES:
            self._other = HostRun(other_model(shipped, options), "reference", stack)
        self._stands_in = not options.against_source
        #: Why the source cannot be run on the host, once that is known.
        self.problem = "" if subject.source else "its source is not known"
        self._calibrate = calibrate
        self._twins: list[HostRun] | None = None
        self._refusal = ""
        self._seen = 0

    @property
    def name(self) -> str:
        name = reference_name(self._options)
        if self._host.kernels == "reference" or self._stands_in or self._board:
            return name
        if self._kernels != "reference":
            return "the host's optimised kernels"
        return "the host's optimised kernels (its reference kernels cannot load the model)"

    @property
    def uncalibrated(self) -> str:
        """Why there are no twins, if some were wanted."""
        if not self._calibrate or (self._twins and not self.problem):
            return ""
        return self.problem or f"the host cannot run copies that round otherwise: {self._refusal}"

    def compute(self, samples: Sequence[Sample], *, last: bool) -> list[Reference]:
        own = [sample for sample in samples if sample.subgraph == self._entry.graph.index]
        base, *twins = self._runs(samples, last) or [[{} for _ in own]]
        self._seen += len(samples)
        outputs: list[Values] = [sample.expected or {} for sample in own]
        if self._other:
            outputs = self._other.run(samples, rounded=False)
        truths = [values | stored for values, stored in zip(base, outputs, strict=True)]
        # Against a float model, quantization is part of the error that a sound NPU has.
        bases = truths if self._other else base
        return [
            Reference(truth, bases[n] or truth, [run[n] for run in twins])
            for n, truth in enumerate(truths)
        ]

    def _runs(self, samples: Sequence[Sample], last: bool) -> cache.Runs | None:
        twins = self._pick_twins(len(samples))
        if self._options.reference == "board":
            if self._board is None:
                self._board = self._stack.enter_context(self._subject.open_cpu(self._entry.model))
            return [list(self._entry.run(self._board, samples)), *self._run_twins(samples)]
        if self.problem:
            return None
        # State lives in the interpreters, which a cached batch would leave behind.
        whole = last and not self._seen
        key = ""
        if whole or (not self._entry.source.stateful and self._seen < SETTLED_AFTER):
            entry, host = self._entry, host_id(self._entry.model.format.runtime_package)
            key = fingerprint(
                samples, entry.model.sha256, entry.graph.index, len(twins), self._kernels, host
            )
        if key and (runs := cache.recall(key)):
            return runs
        try:
            runs = [self._host.run(samples), *self._run_twins(samples)]
        except NoReference as error:
            if not self._stands_in:
                raise
            self.problem = f"the host cannot run its source: {error}"
            return None
        if key and self._host.kernels == self._kernels and not self._refusal:
            cache.remember(key, runs)
        return runs

    def _pick_twins(self, samples: int) -> list[HostRun]:
        if self._twins is None:
            large = self._macs > _LARGE_MACS and samples >= 4
            wanted = 2 if self._few_twins else 4 if large else 6
            # The fast kernels cost a tenth of the reference, and round in their own ways too.
            kernels: list[Kernels] = ["builtin", "default"]
            self._twins = [
                HostRun(self._entry, kernels[number % 2], self._stack, number)
                for number in range(wanted if self._calibrate else 0)
            ]
        if self._seen >= SETTLED_AFTER:
            del self._twins[2:]
        return self._twins

    def _run_twins(self, samples: Sequence[Sample]) -> cache.Runs:
        runs, twins = [], self._twins or []
        for twin in list(twins):
            try:
                runs.append(twin.run(samples))
            except NoReference as error:
                self._refusal = str(error)
                twins.remove(twin)
        return runs


def other_model(shipped: EntryPoint, options: ParityOptions) -> EntryPoint:
    entry = EntryPoint.between(shipped.source, Model.load(options.reference), shipped.graph.index)
    for ours, theirs in entry.inputs + entry.outputs:
        if ours.size != theirs.size and ours.shape and theirs.shape and not ours.is_padded:
            raise UsageError(
                f"reference {entry.model.name} does not fit: expected {ours.name!r} as "
                f"{describe_tensor(ours)}, given {theirs.name!r} as {describe_tensor(theirs)}"
            )
    return entry
