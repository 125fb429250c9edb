"""What is known about each vendor's NPU software, one sub-package each."""

from pytest_npu.stacks.base import Compiler, Converter, Stack, all_stacks, compiler_of, get_stack

__all__ = ["Compiler", "Converter", "Stack", "all_stacks", "compiler_of", "get_stack"]
