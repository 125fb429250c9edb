"""The host's copies of a model's tensors, which make an inference cost one round trip."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytest_npu.agent.codec import PLAIN
from pytest_npu.runtime.values import Array, Details

_INDEX = (int, np.integer)


class _ViewBase:
    """The ``base`` of a view and of its slices. While this lives, the caller holds one of them."""

    def __init__(self, array: Array) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__


class TensorCache:
    """The tensors of the first subgraph whose values the host knows without asking the board.

    Arrays in ``known`` are never changed, so they can be shared with whoever records them.
    """

    def __init__(self, outputs: Sequence[int]) -> None:
        self._outputs = outputs
        #: What tensors hold on the board, or will once ``unsent`` is sent.
        self.known: dict[int, Array] = {}
        self.unsent: dict[int, Array] = {}
        #: The results of ``get_input_details`` and ``get_output_details``, while they are valid.
        self.details: dict[str, Details] = {}
        #: The type and shape of each input that is sure to accept an array of them.
        self._accepts: dict[int, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._views: dict[int, Array] = {}
        self._live_views: weakref.WeakSet[_ViewBase] = weakref.WeakSet()

    def allocated(self, inputs: Details, outputs: Details) -> None:
        self.details = {"get_input_details": inputs, "get_output_details": outputs}
        self._accepts = {
            tensor["index"]: (np.dtype(tensor["dtype"]), tuple(tensor["shape"].tolist()))
            for tensor in inputs
            if np.dtype(tensor["dtype"]).kind in PLAIN and tensor["shape"].all()
        }

    def unallocated(self) -> None:
        """Shapes may have changed, and tensors may have moved."""
        self.details, self._accepts = {}, {}
        self.forget(keep={})

    def knows(self, index: object) -> bool:
        return isinstance(index, _INDEX) and index in self.known

    def write(self, index: int, array: Array) -> bool:
        """Hold an input back for the next request. Return False if the board might refuse it."""
        if not isinstance(index, _INDEX) or self._accepts.get(index) != (array.dtype, array.shape):
            return False
        index = int(index)
        self.unsent[index] = array.copy()
        # The runtime reads a tensor of no dimensions back as a scalar.
        self.known[index] = self.unsent[index] if array.ndim else array[()]
        if index in self._views:
            self._views[index][...] = array
        return True

    def overwritten(self, index: int, array: Array) -> None:
        """Record a tensor that was set on the board, which may have converted it (strings)."""
        view = self._views.get(index)
        if view is not None and (view.dtype, view.shape) == (array.dtype, array.shape):
            view[...] = self.known[index] = array.copy()
        else:
            self.drop([index])

    def invoked(self, outputs: list[Array | None] | None) -> None:
        """Record the outputs of the latest inference, or with ``None`` that they are unknown."""
        if outputs is None:
            self.details.pop("get_output_details", None)
            return
        for n, output in enumerate(outputs):
            # Whether an empty tensor can be read depends on the runtime's version.
            if output is not None and output.size:
                self.known.setdefault(self._outputs[n], output)
        # An output's shape can depend on the data.
        for tensor, output in zip(self.details.get("get_output_details", ()), outputs):  # noqa: B905
            if output is None or tuple(tensor["shape"].tolist()) != output.shape:
                self.details.pop("get_output_details", None)

    def drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.known.pop(index, None)
            self._views.pop(index, None)

    def view(self, index: int) -> Array:
        """A writable array that stands for the memory of a known tensor."""
        if not self.known[index].ndim or self.known[index].dtype.hasobject:
            return self.known[index].copy()  # The runtime has no usable view of these either.
        if index not in self._views:
            self._views[index] = np.array(self.known[index])
        base = _ViewBase(self._views[index])
        self._live_views.add(base)
        return np.asarray(base)

    def collect_writes(self) -> None:
        """Treat what was written through views as if it had been set."""
        for index, view in self._views.items():
            if view.tobytes() != self.known[index].tobytes():
                self.known[index] = self.unsent[index] = view.copy()

    def forget(self, keep: dict[int, Array]) -> None:
        """The board has run something, and may have changed any tensor not in ``keep``."""
        self.known = keep
        self._views.clear()

    def require_no_views(self) -> None:
        """Raise as a local interpreter does while the caller holds a view of a tensor."""
        if self._live_views:
            raise RuntimeError(
                "There is at least 1 reference to internal data in the interpreter, in the form "
                "of a numpy array or slice. Hold only the function that tensor() returns."
            )
