"""What each of TFLite's operators does, in the terms that the checks ask about."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from pytest_npu.model.graph import Lookup, Operator, Tensor, Trait
from pytest_npu.model.tflite.macs import count_macs

_OPERATORS = {
    Trait.MOVES_VALUES: """BATCH_TO_SPACE_ND BROADCAST_TO CAST CONCATENATION DEPTH_TO_SPACE
        DEQUANTIZE EXPAND_DIMS GATHER MIRROR_PAD PACK PAD PADV2 QUANTIZE RESHAPE
        RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V
        SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK""",
    Trait.RESHAPES: "RESHAPE SQUEEZE EXPAND_DIMS",
    Trait.TRANSPOSES: "TRANSPOSE",
    Trait.PADS: "PAD PADV2",
    Trait.SLICES: "SLICE STRIDED_SLICE",
    Trait.CONCATENATES: "CONCATENATION",
    Trait.QUANTIZES: "QUANTIZE",
    Trait.DEQUANTIZES: "DEQUANTIZE",
    Trait.MAY_DO_NOTHING: """RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR CAST SPLIT SPLIT_V
        CONCATENATION CONCAT_EMBEDDINGS""",
    Trait.WEIGHTED_SUM: """CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED BATCH_MATMUL AVERAGE_POOL_2D
        MEAN""",
    Trait.CLAMPS: "MAXIMUM MINIMUM",
    Trait.SQUASHES: "SOFTMAX LOG_SOFTMAX LOGISTIC TANH",
    Trait.SELECTS: """TFLite_Detection_PostProcess TOPK_V2 UNIQUE NON_MAX_SUPPRESSION_V4
        NON_MAX_SUPPRESSION_V5""",
    Trait.LISTS_DETECTIONS: "TFLite_Detection_PostProcess",
    Trait.READS_SHAPE: "SHAPE RANK",
    Trait.OPENS_VARIABLE: "VAR_HANDLE",
    Trait.READS_VARIABLE: "READ_VARIABLE",
    Trait.WRITES_VARIABLE: "ASSIGN_VARIABLE",
    Trait.RANDOM: "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
    Trait.RUNS_ONCE: "CALL_ONCE",
    Trait.NO_PER_CHANNEL_KERNEL: "BATCH_MATMUL",
}
#: Input positions of the data, the weights and the bias.
WEIGHTED_INPUTS = {
    **dict.fromkeys(("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
#: Positions of the inputs whose values decide the shape of the result.
_SHAPE_INPUTS = {
    **dict.fromkeys(("RESHAPE", "PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE", "TILE"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "BROADCAST_TO"), (1,)),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "SLICE", "SPLIT_V"), (1, 2)),
    **dict.fromkeys(("TRANSPOSE_CONV", "SPLIT", "FILL"), (0,)),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}
#: Input positions of the table and of the indices into it.
_LOOKUP_INPUTS = {"GATHER": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}


@lru_cache(maxsize=256)
def _traits(name: str) -> Trait:
    return Trait(sum(trait.value for trait, names in _OPERATORS.items() if name in names.split()))


def describe(op: Operator, tensors: Sequence[Tensor]) -> Operator:
    """Fill in the fields that follow from the operator's name."""

    def inputs(positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(op.inputs[n] for n in positions if n < len(op.inputs) and op.inputs[n] >= 0)

    pair = inputs(_LOOKUP_INPUTS.get(op.name, ()))
    return replace(
        op,
        traits=_traits(op.name),
        macs=count_macs(op, tensors),
        shape_inputs=inputs(_SHAPE_INPUTS.get(op.name, ())),
        lookup=Lookup(pair[0], pair[1], op.options.get("axis", 0)) if len(pair) == 2 else None,
    )
