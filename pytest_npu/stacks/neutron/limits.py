"""The limits that NXP states for Neutron. They vary by release, so they never fail a test."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_npu.model import Operator, Subgraph, Tensor

#: Multipliers in a row of the i.MX 95's NPU; channels are padded to a multiple of it.
NUM_MACS = 16

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_WEIGHTED = (*_CONVOLUTIONS, "FULLY_CONNECTED")
_POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
_ON_BOARD = (*_WEIGHTED, *_POOLS, "ADD", "PAD", "RESHAPE")


def broken(graph: Subgraph, op: Operator, converted: bool) -> Iterator[str]:
    """The limits that ``op`` breaks, in the host's converter or else in BSP 6.6's delegate."""
    inputs = [graph.tensors[index] for index in op.inputs if index >= 0]
    if not converted and op.name not in _ON_BOARD:
        yield f"the Neutron delegate does not take {op.name} from a plain model"
    if not inputs or op.name not in _ON_BOARD:
        return
    if inputs[0].type_name not in ("INT8", "UINT8"):
        yield f"Neutron takes 8-bit data, not {inputs[0].type_name}"
    if op.name in _WEIGHTED and not all(tensor.is_constant for tensor in inputs[1:]):
        yield "Neutron needs constant weights and bias"
    if op.name in _WEIGHTED and inputs[2:] and inputs[2].type_name != "INT32":
        yield f"Neutron needs an INT32 bias, not {inputs[2].type_name}"
    yield from _of_converter(op, inputs) if converted else _of_delegate(graph, op, inputs)


def _largest(op: Operator, *options: str) -> int:
    return int(max(op.options.get(option, 1) for option in options))


def _of_converter(op: Operator, inputs: list[Tensor]) -> Iterator[str]:
    if op.name not in _CONVOLUTIONS or len(inputs) < 2 or len(inputs[1].shape) != 4:
        return
    _, height, width, channels = inputs[1].shape
    steps = _largest(op, "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
    if max(height, width, steps) > 4096:
        yield "Neutron limits kernel, stride and dilation to 4096"
    volume = height * width * -(-channels // NUM_MACS) * NUM_MACS
    if op.name == "CONV_2D" and volume > 65535:
        yield f"Neutron limits kernel height x width x channels to 65535, and this has {volume}"


def _of_delegate(graph: Subgraph, op: Operator, inputs: list[Tensor]) -> Iterator[str]:
    shape = inputs[0].shape or (1,)
    result = (graph.tensors[op.outputs[0]].shape if op.outputs else ()) or (1,)
    if op.name in _CONVOLUTIONS and _largest(op, "dilation_h_factor", "dilation_w_factor") > 1:
        yield "the Neutron delegate takes no dilation"
    if op.name == "DEPTHWISE_CONV_2D" and result[-1] != shape[-1]:
        yield "the Neutron delegate needs a depth multiplier of 1"
    strided = op.name in ("DEPTHWISE_CONV_2D", "MAX_POOL_2D")
    if strided and _largest(op, "stride_h", "stride_w") > 2:
        yield "the Neutron delegate needs a stride of 1 or 2"
    if op.name == "ADD" and any(tensor.is_constant for tensor in inputs):
        yield "the Neutron delegate does not add a constant"
    if op.name in _POOLS and shape[0] != 1:
        yield "the Neutron delegate pools only a batch of 1"
    if op.name in _POOLS and shape[-1] % NUM_MACS:
        yield f"the Neutron delegate pools channels in multiples of {NUM_MACS}, not {shape[-1]}"
    if op.name == "PAD" and (shape[:-1] != result[:-1] or result[-1] % NUM_MACS):
        yield f"the Neutron delegate pads only channels, up to a multiple of {NUM_MACS}"
