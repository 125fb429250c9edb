"""Mesa's Teflon delegate, over the mainline kernel's NPU drivers."""

from pytest_npu.stacks.base import Stack


class Teflon(Stack):
    """The Teflon delegate, which takes plain quantized models."""

    name = "teflon"
    takes_float = False
    # The drivers name their interrupt after the device, whose node is called npu.
    interrupt = r"\.npu\b"
