"""An ``Interpreter`` whose model is in another process, usually on another machine.

The board's runtime judges every call, so results and errors are its own. The host answers only
what it knows for certain: an input that fits waits for ``invoke()``, which brings the outputs back.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from pytest_npu.runtime import replies
from pytest_npu.runtime.executor import Feed
from pytest_npu.runtime.runner import Runner
from pytest_npu.runtime.values import Array, Details, Inference


class RemoteInterpreter(Runner):
    """The methods of ``tflite_runtime.interpreter.Interpreter``, over a ``Runner``."""

    _resized = False

    def allocate_tensors(self) -> None:
        __tracebackhide__ = True
        self._tensors.require_no_views()
        self._allocate()

    def get_input_details(self) -> Details:
        __tracebackhide__ = True
        return self._get_details("inputs", "get_input_details")

    def get_output_details(self) -> Details:
        __tracebackhide__ = True
        return self._get_details("outputs", "get_output_details")

    def get_tensor_details(self, subgraph_index: int = 0) -> Details:
        __tracebackhide__ = True
        # Older runtimes take no argument here.
        arguments = () if subgraph_index == 0 else (subgraph_index,)
        return self._forward("get_tensor_details", *arguments, check=replies.details)

    def num_subgraphs(self) -> int:
        return len(self.model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        __tracebackhide__ = True
        return self._forward("get_signature_list", check=replies.mapping)

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        __tracebackhide__ = True
        self._call("call_runner", signature_key, "get_input_details", check=replies.mapping)
        return SignatureRunner(self, signature_key or next(iter(self.model.signatures)))

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        __tracebackhide__ = True
        self._tensors.require_no_views()
        shape = np.array(tensor_size, dtype=np.int32)
        if self._call("resize", input_index, shape, strict, check=bool):
            self._resized = True
            self._forget_layout()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        __tracebackhide__ = True
        if type(subgraph_index) is not int or subgraph_index != 0:
            return self._forward("get_tensor", tensor_index, subgraph_index, check=replies.tensor)
        self._land_all()
        if not self._tensors.knows(tensor_index):
            return self._forward("get_tensor", tensor_index, check=replies.tensor)
        self._tensors.collect_writes()
        return self._tensors.known[tensor_index].copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """What is written to the view reaches the board with the next call."""

        def view() -> Array:
            __tracebackhide__ = True
            self._learn(tensor_index)
            return self._tensors.view(int(tensor_index))

        return view

    def invoke(self) -> None:
        __tracebackhide__ = True
        self._tensors.require_no_views()
        self._await(self._take_off())

    def reset_all_variables(self) -> None:
        __tracebackhide__ = True
        self._forward("reset_all_variables", check=replies.nothing)
        self._tensors.drop(t.index for t in self.model.subgraphs[0].tensors if t.is_variable)
        self._variables_were_reset()

    def input_shapes(self) -> dict[int, tuple[int, ...]]:
        return {each["index"]: tuple(each["shape"].tolist()) for each in self.get_input_details()}

    def run_feeds(self, feeds: Iterable[Feed], signature: str | None = None) -> Iterator[Feed]:
        __tracebackhide__ = True
        if signature is not None:
            entry = self.model.signatures[signature]
            for feed in feeds:
                got = self._run_signature(signature, {n: feed[i] for n, i in entry.inputs.items()})
                yield {index: got[name] for name, index in entry.outputs.items()}
            return
        for shapes, alike in groupby(feeds, lambda feed: {i: a.shape for i, a in feed.items()}):
            if changed := shapes.items() - self.input_shapes().items():
                for index, shape in sorted(changed):
                    self.resize_tensor_input(index, shape)
                self.allocate_tensors()
            for outputs in self._stream(alike, self.set_feed):
                yield dict(zip(self._outputs, outputs, strict=True))

    def reset_state(self) -> None:
        """Put the state back as it was just after loading: unlike the above, all of it."""
        __tracebackhide__ = True
        self._land_all()
        if self.model.stateful and not self._fresh:
            self._call("rebuild", doing="reloading", vital=True, check=replies.nothing)
            self._allocate()
        self._fresh = True

    def _get_ops_details(self) -> Details:
        return self._forward("_get_ops_details", check=replies.items)

    def _get_full_signature_list(self) -> dict[str, Any]:
        return self._forward("_get_full_signature_list", check=replies.mapping)

    def _get_details(self, which: str, method: str) -> Details:
        __tracebackhide__ = True
        self._land_all()
        details = self._tensors.details
        if which not in details:
            details[which] = self._forward(method, check=replies.details)
        return copy.deepcopy(details[which])

    def _allocate(self) -> None:
        __tracebackhide__ = True
        try:
            inputs, outputs, lost = self._call(
                "allocate", doing="allocate_tensors()", vital=True, check=replies.allocation
            )
        finally:
            self._forget_layout()
        self._tensors.allocated(inputs, outputs)
        self.partitions_lost = max(self.partitions_lost, lost)
        if self._resized:
            self._resized = False
            self._variables_were_reset()

    def _forget_layout(self) -> None:
        self._warm.clear()
        self._tensors.unallocated()

    def _variables_were_reset(self) -> None:
        """TFLite resets variable tensors, but neither resource variables nor random generators."""
        graphs = self.model.subgraphs
        if all(op.name not in _NOT_RESET for graph in graphs for op in graph.operators):
            self._fresh = True

    def _run_signature(self, key: str, inputs: dict[str, Any]) -> dict[str, Array]:
        __tracebackhide__ = True
        signature = self.model.signatures[key]
        entry = (key, *(getattr(inputs.get(name), "shape", None) for name in signature.inputs))
        try:
            outputs, elapsed, lost = self._call(
                "run_signature",
                key,
                inputs,
                doing=f"the signature {key!r}",
                timeout=self._timeout(entry),
                vital=True,
                check=partial(replies.signature, names=set(signature.outputs)),
            )
        finally:
            # A signature resizes and allocates for itself.
            self._tensors.unallocated()
        if entry not in self._warm:
            self._warm = {other for other in self._warm if _key_of(other) not in (None, key)}
        self.partitions_lost = max(self.partitions_lost, lost)
        fresh = self._ran(entry, elapsed)
        if self.on_inference:
            given = [np.array(inputs[name]) for name in signature.inputs]
            got = [outputs[name].copy() for name in signature.outputs]
            self.on_inference(Inference(key, given, got, fresh))
        return outputs


_NOT_RESET = ("ASSIGN_VARIABLE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def _key_of(entry: object) -> object:
    return entry[0] if isinstance(entry, tuple) else None


class SignatureRunner:
    """One entry point of a model. Call it with an array for each input, by name."""

    def __init__(self, interpreter: RemoteInterpreter, key: str) -> None:
        self._interpreter, self._key = interpreter, key

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        __tracebackhide__ = True
        return self._interpreter._run_signature(self._key, inputs)

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return self._ask("get_input_details")

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return self._ask("get_output_details")

    def _ask(self, method: str) -> dict[str, dict[str, Any]]:
        return self._interpreter._call("call_runner", self._key, method, check=replies.mapping)
