"""The interpreters that a test holds. They only pass calls on to a loaded model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Self

from pytest_npu.checks.blame import Blame
from pytest_npu.checks.delegation import Delegation
from pytest_npu.checks.latency import Latency
from pytest_npu.checks.parity import Parity
from pytest_npu.runtime import RemoteInterpreter
from pytest_npu.runtime.values import Array, Details
from pytest_npu.session.loaded_model import LoadedModel
from pytest_npu.session.npu_model import NpuModel
from pytest_npu.session.unread import HandedResult, caller_tests_for_none


class _SignatureRunner:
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

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def allocate_tensors(self) -> None:
        __tracebackhide__ = True
        self._model.live().allocate_tensors()

    def get_input_details(self) -> Details:
        return self._model.live().get_input_details()

    def get_output_details(self) -> Details:
        return self._model.live().get_output_details()

    def get_tensor_details(self, subgraph_index: int = 0) -> Details:
        return self._model.live().get_tensor_details(subgraph_index)

    def num_subgraphs(self) -> int:
        return len(self._model.plan.model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return self._model.live().get_signature_list()

    def get_signature_runner(self, signature_key: str | None = None) -> Any:
        __tracebackhide__ = True
        return _SignatureRunner(self._model.live, signature_key)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        __tracebackhide__ = True
        self._model.live().resize_tensor_input(input_index, tensor_size, strict)
        self._model.index2shape[input_index] = list(tensor_size)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        __tracebackhide__ = True
        self._model.live().set_tensor(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        __tracebackhide__ = True
        return self._model.live().get_tensor(tensor_index, subgraph_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        return lambda: self._model.live().tensor(tensor_index)()

    def invoke(self) -> None:
        __tracebackhide__ = True
        self._model.live().invoke()

    def reset_all_variables(self) -> None:
        __tracebackhide__ = True
        self._model.live().reset_all_variables()

    def run(self, *inputs: Any) -> list[Array]:
        """Set every input, in the order of their details; invoke; return every output."""
        __tracebackhide__ = True
        return self._model.live().run(*inputs)

    def run_many(self, samples: Iterable[Any]) -> Iterator[list[Array]]:
        """``run`` each sample, streamed: an array, or a tuple with one for each input."""
        __tracebackhide__ = True
        return self._model.live().run_many(samples)

    def close(self) -> None:
        """Unload the model now. Its fixture does that at the end otherwise."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        model = self._model
        return f"<{type(self).__name__} of {model.plan.given.name} on {model.device.profile.name}>"


class NpuInterpreter(BoardInterpreter):
    """A model on the board's NPU."""

    _model: NpuModel

    @property
    def delegation(self) -> Delegation:
        """Which operators of the source model the NPU took."""
        return self._model.delegation

    def compare(self, inputs: Any = None, **options: Any) -> Parity:
        """Compare the NPU's results with the CPU's. docs/parity-reference.md lists the options."""
        __tracebackhide__ = True
        parity = self._model.observe().compare(inputs, **options)
        if parity.passed:
            return parity
        handed = HandedResult(parity.message, parity.findings, "assert_parity()")
        return handed.hand_over(parity, self._model.current_log().handed)

    def assert_parity(self, inputs: Any = None, **options: Any) -> Parity:
        """``compare``, raising ``AssertionError`` unless it passed."""
        __tracebackhide__ = True
        observation = self._model.observe()
        return observation.require_parity(observation.compare(inputs, **options))

    def blame(self, inputs: Any = None, **options: Any) -> Blame | None:
        """The first source operator that is wrong, or ``None`` if parity holds."""
        __tracebackhide__ = True
        culprit = self._model.observe().find_culprit(inputs, **options)
        if culprit is None:
            return None
        handed = HandedResult(culprit.message, culprit.parity.findings, "assert blame() is None")
        handed.read = caller_tests_for_none()
        return handed.hand_over(culprit, self._model.current_log().handed)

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
        return self._model.observe().benchmark(inputs=inputs, runs=runs, warmup=warmup, cpu=cpu)
