"""Why an operator is on the CPU, as far as that can be known."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

from pytest_npu.checks.delegation.anchors import RESHAPES
from pytest_npu.model import Operator, Subgraph, Tensor
from pytest_npu.stacks import Stack

NOT_KNOWN = "not known"

#: The operands that decide the shape of an operator's result.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("RESHAPE", "PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE", "TILE"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "BROADCAST_TO"), (1,)),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "SLICE", "SPLIT_V"), (1, 2)),
    **dict.fromkeys(("TRANSPOSE_CONV", "SPLIT", "FILL"), (0,)),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}
_STATE = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_ADDED = {
    "PAD": "the converter added it to pad channels to a multiple that the NPU takes",
    "SLICE": "the converter added it to drop the padding of a layer that did go to the NPU",
    "QUANTIZE": "the converter added it to change between uint8 and int8",
}
_LAYOUT = RESHAPES | {"TRANSPOSE"}
#: Box decoding may weigh a few bins with a convolution. A layer has more weights than this.
_DECODING_WEIGHTS = 256


def why_added(op: Operator) -> str:
    kind = {"PADV2": "PAD", "STRIDED_SLICE": "SLICE"}.get(op.name, op.name)
    return _ADDED.get(kind, "the converter added it")


def why_on_cpu(graph: Subgraph, op: Operator, stack: Stack, *, converted: bool) -> str | None:
    if op.is_custom:
        return "it is a custom operator, which only the CPU has a kernel for"
    if op.calls:
        return "it is control flow; the subgraphs that it runs are counted on their own"
    if op.name in _STATE:
        return "it handles a resource variable, which NPUs leave to the runtime"
    inputs = [graph.tensors[index] for index in op.inputs if index >= 0]
    outputs = [graph.tensors[index] for index in op.outputs if index >= 0]
    return (
        _dynamic(graph, op)
        or _types(graph, op, inputs, outputs, stack)
        or stack.why_on_cpu(graph, op, converted=converted)
        or _resizable(inputs + outputs)
    )


def what_was_left(graph: Subgraph, op: Operator) -> str | None:
    """What an operator is for, where a converter left it on the CPU and gave no reason."""
    if op.name in _LAYOUT:
        return "it only changes a tensor's layout, and the converter left it out"
    if op.index in _box_decoding(graph):
        return "it decodes a detector's boxes and scores, and the converter left it out"
    return None


@lru_cache(maxsize=2)
def _box_decoding(graph: Subgraph) -> frozenset[int]:
    """The operators from where a detector joins its grids to the outputs, if no layer follows."""
    found: set[int] = set()
    for join in (op for op in graph.operators if _joins_grids(graph, op)):
        tail, written = [join], set(join.outputs)
        for op in graph.operators[join.index + 1 :]:
            if not written.isdisjoint(op.inputs):
                tail.append(op)
                written.update(op.outputs)
        operands = (graph.tensors[n] for op in tail if graph.macs(op) for n in op.inputs[1:2])
        if all(tensor.size <= _DECODING_WEIGHTS for tensor in operands):
            found.update(op.index for op in tail)
    return frozenset(found)


def _joins_grids(graph: Subgraph, op: Operator) -> bool:
    """Whether it joins feature maps of several sizes, each flattened to one row per anchor."""

    def flattened(index: int) -> bool:
        writer = graph.producer(index)
        if writer and writer.name == "QUANTIZE":
            writer = graph.producer(writer.inputs[0])
        return bool(writer and writer.name == "RESHAPE" and len(graph.tensors[index].shape) > 2)

    if op.name != "CONCATENATION" or not all(map(flattened, op.inputs)):
        return False
    sizes = sorted(graph.tensors[index].size for index in op.inputs)
    # Each grid has about half the width and height of the one before it.
    return len(sizes) > 1 and all(large >= 1.5 * small for small, large in pairwise(sizes))


def _types(
    graph: Subgraph, op: Operator, inputs: list[Tensor], outputs: list[Tensor], stack: Stack
) -> str | None:
    floats = [t.type_name for t in inputs + outputs if "FLOAT" in t.type_name and not t.is_constant]
    if floats and graph.macs(op) and any(t.is_constant and t.scales for t in inputs):
        return "it is hybrid: quantized weights with float activations"
    if not floats or stack.takes_float:
        return None
    if op.name in ("QUANTIZE", "DEQUANTIZE"):
        return f"it converts {'from' if op.name == 'QUANTIZE' else 'to'} {floats[0].lower()}"
    return f"it computes in {floats[0].lower()}"


def _dynamic(graph: Subgraph, op: Operator) -> str | None:
    operands = (op.inputs[n] for n in _SHAPE_OPERANDS.get(op.name, ()) if n < len(op.inputs))
    if op.name == "SHAPE" or any(n >= 0 and not graph.tensors[n].is_constant for n in operands):
        return "it has a dynamic shape, worked out at run time"
    return None


def _resizable(tensors: list[Tensor]) -> str | None:
    # Nearly every exported model leaves its batch open, and no delegate minds that.
    open_shape = next((t.shape_signature for t in tensors if -1 in t.shape_signature[1:]), None)
    return f"it has a dynamic shape, {list(open_shape)}" if open_shape else None
