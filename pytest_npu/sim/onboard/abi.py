"""The C structures of TFLite's delegate interface (``tensorflow/lite/core/c/common.h``)."""

from __future__ import annotations

import ctypes as c
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

OK, ERROR = 0, 1
#: ``TfLiteAllocationType``.
CONSTANT, ARENA, PERSISTENT, DYNAMIC = 1, 2, 3, 4
#: ``TfLiteType``.
FLOAT32, INT32, UINT8, INT16, INT8 = 1, 2, 3, 7, 9
DTYPES = {
    FLOAT32: "float32", INT32: "int32", UINT8: "uint8", 4: "int64", 6: "bool", INT16: "int16",
    INT8: "int8",
}  # fmt: skip
#: ``kTfLiteBuiltinDelegate`` and ``kTfLiteDelegateFlagsAllowDynamicTensors``.
DELEGATE_CODE, ALLOW_DYNAMIC_TENSORS = 51, 1

_P = c.c_void_p
Init = c.CFUNCTYPE(_P, _P, _P, c.c_size_t)
Free = c.CFUNCTYPE(None, _P, _P)
#: ``prepare`` and ``invoke`` of a kernel, and ``Prepare`` of a delegate.
Call = c.CFUNCTYPE(c.c_int, _P, _P)
AddTensors = c.CFUNCTYPE(c.c_int, _P, c.c_int, c.POINTER(c.c_int))

libc = c.CDLL(None)
libc.realloc.argtypes, libc.realloc.restype = (_P, c.c_size_t), _P
libc.free.argtypes, libc.free.restype = (_P,), None


class TfLiteTensor(c.Structure):
    """The C struct ``TfLiteTensor``."""

    _fields_ = (
        ("type", c.c_int),
        ("data", _P),
        ("dims", _P),
        ("scale", c.c_float),
        ("zero_point", c.c_int32),
        ("allocation_type", c.c_int),
        ("bytes", c.c_size_t),
        ("allocation", _P),
        ("name", c.c_char_p),
        ("delegate", _P),
        ("buffer_handle", c.c_int),
        ("data_is_stale", c.c_bool),
        ("is_variable", c.c_bool),
        ("quantization_type", c.c_int),
        ("quantization", _P),
        ("sparsity", _P),
        ("dims_signature", _P),
    )

    @property
    def label(self) -> str:
        return str(self.name or b"", "utf-8", "replace")

    @property
    def quantized(self) -> bool:
        return self.type in (UINT8, INT8, INT16) and self.scale > 0

    def content(self) -> bytes:
        return c.string_at(self.data, self.bytes) if self.data else b""

    def array(self) -> Any:
        """A flat view, which holds until the runtime moves the tensor."""
        memory = (c.c_char * self.bytes).from_address(self.data) if self.data else bytearray()
        return np.frombuffer(memory, DTYPES.get(self.type, "uint8"))

    def shaped(self) -> Any:
        return self.array().reshape(read_ints(self.dims))


class TfLiteNode(c.Structure):
    """The C struct ``TfLiteNode``."""

    _fields_ = (
        ("inputs", _P),
        ("outputs", _P),
        ("intermediates", _P),
        ("temporaries", _P),
        ("user_data", _P),
        ("builtin_data", _P),
        ("custom_initial_data", _P),
        ("custom_initial_data_size", c.c_int),
        ("delegate", _P),
        ("might_have_side_effect", c.c_bool),
    )


class Registration(c.Structure):
    """The C struct ``TfLiteRegistration``."""

    _fields_ = (
        ("init", Init),
        ("free", Free),
        ("prepare", Call),
        ("invoke", Call),
        ("profiling_string", _P),
        ("builtin_code", c.c_int32),
        ("custom_name", c.c_char_p),
        ("version", c.c_int),
        # Each release adds fields here; all of them mean "absent" when zero.
        ("reserved", _P * 8),
    )


class Context(c.Structure):
    """The C struct ``TfLiteContext``."""

    _fields_ = (
        ("tensors_size", c.c_size_t),
        ("get_execution_plan", c.CFUNCTYPE(c.c_int, _P, c.POINTER(_P))),
        ("tensors", c.POINTER(TfLiteTensor)),
        ("impl", _P),
        ("resize_tensor", _P),
        ("report_error", c.CFUNCTYPE(None, _P, c.c_char_p)),
        ("add_tensors", _P),
        ("get_node", c.CFUNCTYPE(c.c_int, _P, c.c_int, c.POINTER(_P), c.POINTER(_P))),
        ("replace_nodes", c.CFUNCTYPE(c.c_int, _P, Registration, _P, _P)),
    )


class TfLiteDelegate(c.Structure):
    """The C struct ``TfLiteDelegate``."""

    _fields_ = (
        ("data", _P),
        ("prepare", Call),
        ("buffer_handle_functions", _P * 3),
        ("flags", c.c_int64),
        ("reserved", _P * 4),
    )


class DelegateParams(c.Structure):
    """The C struct ``TfLiteDelegateParams``."""

    _fields_ = (("delegate", _P), ("nodes", _P), ("inputs", _P), ("outputs", _P))


@lru_cache(maxsize=None)
def _ints(length: int) -> Any:
    return c.c_int * length


def read_ints(address: int | None) -> list[int]:
    """The values of a ``TfLiteIntArray``."""
    if not address:
        return []
    return list(_ints(c.c_int.from_address(address).value).from_address(address + 4))


def pack_ints(values: Sequence[int]) -> Any:
    """A ``TfLiteIntArray`` that Python owns."""
    return _ints(len(values) + 1)(len(values), *values)


def replace_ints(address: int | None, values: Sequence[int]) -> int:
    """Rewrite a ``TfLiteIntArray`` that the runtime owns and will free; returns where it is now."""
    packed = pack_ints(values)
    moved: int = libc.realloc(address, c.sizeof(packed))
    c.memmove(moved, packed, c.sizeof(packed))
    return moved
