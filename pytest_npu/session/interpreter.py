"""The interpreters that a test holds."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pytest_npu.board.probe import read_conditions
from pytest_npu.checks.blame import Blame, blame_for, compare_and_blame
from pytest_npu.checks.delegation import Delegation, measure_delegation
from pytest_npu.checks.latency import Latency, measure_latency
from pytest_npu.checks.parity import InferenceAudit, Parity, compare
from pytest_npu.checks.subject import Subject
from pytest_npu.diagnosis import diagnose
from pytest_npu.errors import BoardError, CheckFailed, NpuError
from pytest_npu.findings import Finding
from pytest_npu.model import Model
from pytest_npu.runtime import Inference, LoadOptions, RemoteInterpreter
from pytest_npu.runtime.values import Array, Details
from pytest_npu.session.delegate_cache import without_cache
from pytest_npu.session.loading import Plan, convert_copy
from pytest_npu.session.paths import located_parity
from pytest_npu.session.unread import HandedResult, tests_for_none
from pytest_npu.stacks import compiler_of

if TYPE_CHECKING:
    from pytest_npu.session.board import Board
    from pytest_npu.session.watch import Watch

_NOT_LOADED = Finding(
    "unrecognised",
    "error",
    "the model did not load, and no rule knows why",
    "Run pytest-npu doctor, to see whether any model loads.",
)


class SignatureRunner:
    """One entry point of a model. It follows the model when that is loaded again."""

    def __init__(self, live: Callable[[], RemoteInterpreter], key: str | None) -> None:
        __tracebackhide__ = True
        self._live = live
        self._runner_of = lru_cache(1)(lambda remote: remote.get_signature_runner(key))
        self._runner_of(live())

    def __call__(self, /, **inputs: Any) -> Any:
        __tracebackhide__ = True
        return self._runner_of(self._live())(**inputs)

    def get_input_details(self) -> Any:
        return self._runner_of(self._live()).get_input_details()

    def get_output_details(self) -> Any:
        return self._runner_of(self._live()).get_output_details()


class BoardInterpreter:
    """A model on the board, with the methods of ``tflite_runtime.interpreter.Interpreter``."""

    def __init__(self, board: Board, plan: Plan) -> None:
        __tracebackhide__ = True
        self._board, self._plan = board, plan
        self._index2shape: dict[int, Any] = {}
        self._earlier_invocations = 0
        #: Its process went with a restart or an earlier test's crash, so it is loaded afresh.
        self._may_reload = False
        self._load()
        board.interpreters.append(self)

    def _load(self) -> None:
        __tracebackhide__ = True
        try:
            self._remote = self._open(self._plan.model, self._plan.options, own=True)
        except BoardError as error:
            if not any(finding.severity == "error" for finding in error.findings):
                error.findings += (_NOT_LOADED,)
            raise

    def _open(
        self, model: Model, options: LoadOptions, *, own: bool = False, allocate: bool = True
    ) -> RemoteInterpreter:
        """A failure of a copy that a check loads, not ``own``, is that check's to judge,
        unless it took the board down.
        """
        __tracebackhide__ = True
        board, plan = self._board, self._plan
        if model.sha256 != plan.model.sha256:
            options = replace(options, delegate_options=without_cache(options.delegate_options))

        def explained(error: BaseException, output: str) -> BaseException:
            if not isinstance(error, BoardError) and not (
                options.delegate and isinstance(error, RuntimeError)
            ):
                return error
            result = board.watch.explain(error, plan.rows, output, plan.hints)
            if board.trouble or (own and (options.delegate or not isinstance(error, ValueError))):
                board.watch.errors.append(result)
            return result

        try:
            remote = board.agent.open(model, options)
        except BoardError as error:
            raise explained(error, getattr(error, "output", "")) from None
        remote.on_failure = lambda error: explained(error, remote.output)
        if own:
            board.watch.follow(remote)
        try:
            for index, shape in self._index2shape.items() if model is plan.model else ():
                remote.resize_tensor_input(index, shape)
            if allocate:
                remote.allocate_tensors()
        except BaseException:
            remote.close()
            raise
        return remote

    def _live(self) -> RemoteInterpreter:
        __tracebackhide__ = True
        if self._may_reload:
            self._remote.close()
            invocations = self._invocations
            self._load()
            self._earlier_invocations, self._may_reload = invocations, False
        return self._remote

    def _join(self, watch: Watch) -> None:
        """Carry on into another test."""
        self._may_reload = self._may_reload or self._remote.closed
        watch.follow(self._remote)

    @property
    def _invocations(self) -> int:
        return self._earlier_invocations + self._remote.invocations

    def allocate_tensors(self) -> None:
        __tracebackhide__ = True
        self._live().allocate_tensors()

    def get_input_details(self) -> Details:
        return self._live().get_input_details()

    def get_output_details(self) -> Details:
        return self._live().get_output_details()

    def get_tensor_details(self, subgraph_index: int = 0) -> Details:
        return self._live().get_tensor_details(subgraph_index)

    def num_subgraphs(self) -> int:
        return len(self._plan.model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return self._live().get_signature_list()

    def get_signature_runner(self, signature_key: str | None = None) -> Any:
        __tracebackhide__ = True
        return SignatureRunner(self._live, signature_key)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        __tracebackhide__ = True
        self._live().resize_tensor_input(input_index, tensor_size, strict)
        self._index2shape[input_index] = list(tensor_size)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        __tracebackhide__ = True
        self._live().set_tensor(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        __tracebackhide__ = True
        return self._live().get_tensor(tensor_index, subgraph_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        return lambda: self._live().tensor(tensor_index)()

    def invoke(self) -> None:
        __tracebackhide__ = True
        self._live().invoke()

    def reset_all_variables(self) -> None:
        __tracebackhide__ = True
        self._live().reset_all_variables()

    def run(self, *inputs: Any) -> list[Array]:
        """Set every input, in the order of their details; invoke; return every output."""
        __tracebackhide__ = True
        return self._live().run(*inputs)

    def run_many(self, samples: Iterable[Any]) -> Iterator[list[Array]]:
        """``run`` each sample, streamed: an array, or a tuple with one for each input."""
        __tracebackhide__ = True
        return self._live().run_many(samples)

    def close(self) -> None:
        """Unload the model now. Its fixture does that at the end otherwise."""
        self._may_reload = False
        self._remote.close()
        if self in self._board.interpreters:
            self._board.interpreters.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._plan.given.name} on {self._board.profile.name}>"


class NpuInterpreter(BoardInterpreter):
    """A model on the board's NPU."""

    #: Which operators of the source model the NPU took.
    delegation: Delegation

    def _load(self) -> None:
        __tracebackhide__ = True
        board, plan = self._board, self._plan
        super()._load()
        remote = self._remote
        #: These hold for every test that uses the model, not only for the one that loaded it.
        self._findings = (*diagnose(remote.output, [board.stack]).findings, *plan.hints)
        try:
            self.delegation = measure_delegation(
                plan.model,
                plan.source,
                board.stack,
                board.profile,
                board.info,
                nodes=remote.nodes,
                output=remote.output,
                probe=self._probe,
                converter_log=plan.converter_log,
            )
        except BaseException:
            remote.close()
            raise
        board.watch.use(self)
        self._listen(board.watch.audit is not None)

    def _probe(self, model: Model) -> Details | None:
        try:
            with self._open(model, self._plan.options, allocate=False) as remote:
                return remote.nodes
        except BoardError:
            if self._board.trouble:
                raise
            return None

    def _join(self, watch: Watch) -> None:
        super()._join(watch)
        watch.expect(self, self._invocations)

    def _listen(self, listening: bool) -> None:
        def record(inference: Inference) -> None:
            self._audit().record(inference)

        self._remote.on_inference = record if listening else None

    def _audit(self) -> InferenceAudit:
        watch = self._board.watch
        use = watch.use(self)
        use.audit = use.audit or InferenceAudit(self._subject, **self._located(**watch.audit or {}))
        return use.audit

    def _located(self, **arguments: Any) -> dict[str, Any]:
        return located_parity(arguments, self._board.settings.root)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[RemoteInterpreter]:
        """A check's own inferences are not the test's, so no audit hears them."""
        __tracebackhide__ = True
        remote = self._live()
        listener, remote.on_inference = remote.on_inference, None
        try:
            yield remote
        finally:
            remote.on_inference = listener

    def _subject(self) -> Subject:
        board, plan = self._board, self._plan
        converted = compiler_of(plan.model) is not None

        def open_npu(model: Model) -> RemoteInterpreter:
            plain = converted and not compiler_of(model)
            return self._open(convert_copy(board, plan, model) if plain else model, plan.options)

        # Two tests, or two models of one name, must not share a folder.
        label = f"{board.watch.name.rpartition('::')[2]}-{Path(plan.given.name).stem}"
        unique = f"{board.watch.name} {board.profile.name} {plan.model.sha256}"
        digest = hashlib.sha256(unique.encode(errors="replace")).hexdigest()[:8]
        folder = f"{re.sub(r'[^A-Za-z0-9_.]+', '-', label).strip('-.')[:80]}-{digest}"
        return Subject(
            interpreter=self._remote,
            model=plan.model,
            source=plan.source,
            delegated=self.delegation.delegated,
            open_npu=open_npu,
            reopen=lambda: self._open(plan.model, plan.options),
            open_cpu=self._open_cpu,
            artifacts=board.settings.artifacts / folder,
            rows=plan.rows,
            say=board.say,
            converted_from=plan.given if plan.given is not plan.model else None,
        )

    def _open_cpu(self, model: Model) -> RemoteInterpreter:
        return self._open(model, replace(self._plan.options, delegate=None, delegate_options={}))

    def compare(self, inputs: Any = None, **options: Any) -> Parity:
        """Compare the NPU's results with the CPU's. docs/parity.md lists the options."""
        __tracebackhide__ = True
        parity = self._compare(inputs, **options)
        if parity.passed:
            return parity
        return self._unread(parity.message, parity, "assert_parity()").hand_over(parity)

    def _unread(self, message: str, parity: Parity, instead: str) -> HandedResult:
        failure = CheckFailed(message, parity.findings)
        failure.add_note(f"The test never looked at this result. Assert it, as with {instead}.")
        self._board.watch.handed.append(handed := HandedResult(failure))
        return handed

    def _compare(self, inputs: Any, **options: Any) -> Parity:
        __tracebackhide__ = True
        use = self._board.watch.use(self)
        with self._checking():
            parity = compare(self._subject(), **self._located(inputs=inputs, **options))
        use.add_parity(parity)
        return parity

    def assert_parity(self, inputs: Any = None, **options: Any) -> Parity:
        """``compare``, raising ``AssertionError`` unless it passed."""
        __tracebackhide__ = True
        return self._require(self._compare(inputs, **options))

    def _require(self, parity: Parity) -> Parity:
        __tracebackhide__ = True
        if parity.status != "failed" or not self._board.settings.blame:
            parity.require()
            return parity
        try:
            self._board.watch.use(self).blame = culprit = blame_for(parity)
            verdict = culprit.message
        except NpuError as error:
            verdict = f"The search for the operator failed: {error}"
        raise CheckFailed(f"{parity.message}\n{verdict}", parity.findings)

    def blame(self, inputs: Any = None, **options: Any) -> Blame | None:
        """The first source operator that is wrong, or ``None`` if parity holds."""
        __tracebackhide__ = True
        use = self._board.watch.use(self)
        with self._checking():
            arguments = self._located(inputs=inputs, **options)
            parity, culprit = compare_and_blame(self._subject(), **arguments)
        use.add_parity(parity)
        if culprit is None:
            return None
        use.blame = culprit
        handed = self._unread(culprit.message, culprit.parity, "assert npu.blame() is None")
        handed.read = tests_for_none(sys._getframe(1))
        return handed.hand_over(culprit)

    def benchmark(
        self,
        inputs: Any = None,
        *,
        runs: int | None = None,
        warmup: int | None = None,
        cpu: bool = True,
    ) -> Latency:
        """Time inferences on the board, and with ``cpu`` the source model on its CPU as well."""
        __tracebackhide__ = True
        use, source = self._board.watch.use(self), self._plan.source
        open_cpu = (lambda: self._open_cpu(source)) if source and cpu else None
        with self._checking() as remote:
            use.latency = measure_latency(remote, open_cpu, inputs=inputs, runs=runs, warmup=warmup)
        use.conditions = read_conditions(self._board.link)
        return use.latency
