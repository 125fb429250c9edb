"""The stacks that ship here, and those that other packages add through an entry point."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from pytest_npu.errors import UsageError
from pytest_npu.text import suggest

S = TypeVar("S")

GROUP = "pytest_npu.stacks"

_BUILT_IN = {
    "neutron": "pytest_npu.stacks.neutron:Neutron",
    "ethos-u": "pytest_npu.stacks.ethos_u:EthosU",
    "vx": "pytest_npu.stacks.vx:Vx",
    "teflon": "pytest_npu.stacks.teflon:Teflon",
    "edgetpu": "pytest_npu.stacks.edgetpu:EdgeTpu",
    "generic": "pytest_npu.stacks.generic:Generic",
}


@cache
def _entries() -> dict[str, EntryPoint]:
    entries = {name: EntryPoint(name, value, GROUP) for name, value in _BUILT_IN.items()}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        entries.setdefault(entry.name, entry)
    return entries


def stack_names() -> list[str]:
    """Every stack's name, without importing any."""
    return list(_entries())


def load_stack(name: str, base: type[S]) -> S:
    """Import the stack of that name, and check that it is an instance of ``base``."""
    entries = _entries()
    if name not in entries:
        raise UsageError(
            f"unknown NPU stack {name!r}.{suggest(name, entries)} "
            f"Known stacks: {', '.join(entries)}."
        )
    where = f"the {GROUP} entry point {name} = {entries[name].value}"
    try:
        loaded = entries[name].load()
        stack = loaded() if isinstance(loaded, type) else loaded
    except Exception as error:
        raise UsageError(f"{where} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(stack, base) or getattr(stack, "name", None) != name:
        raise UsageError(f"{where} must be a pytest_npu.stacks.Stack whose name is {name!r}")
    return stack
