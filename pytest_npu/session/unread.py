"""Noticing a failed comparison that a test was given and never looked at."""

from __future__ import annotations

import dis
import inspect
import weakref
from dataclasses import dataclass
from typing import Any, TypeVar

from pytest_npu.errors import CheckFailed
from pytest_npu.findings import Finding

_T = TypeVar("_T")


@dataclass
class HandedResult:
    """A failure that ``compare()`` or ``blame()`` returned, and whether the test has read it."""

    message: str
    findings: tuple[Finding, ...]
    #: The call that would have failed the test.
    instead: str
    read: bool = False
    #: The test's copy of the result, for as long as anything holds it.
    copy: weakref.ref[Any] | None = None

    def require_read(self) -> None:
        __tracebackhide__ = True
        if not self.read:
            failure = CheckFailed(self.message, self.findings)
            failure.add_note(f"The test never looked at this result. Use {self.instead}.")
            raise failure

    def hand_over(self, result: _T, pending: list[HandedResult]) -> _T:
        """A copy of ``result`` that notes any use of its attributes or its truth.

        Printing it does not count, since that cannot fail a test.
        """

        def note(value: Any) -> Any:
            self.read = True
            return value

        def attribute(_: object, name: str) -> Any:
            value = getattr(result, name)
            return value if name.startswith("_") else note(value)

        members = {
            "__getattribute__": attribute,
            "__bool__": lambda _: note(bool(result)),
            "__eq__": lambda _, other: note(result == other),
            "__hash__": lambda _: hash(result),
            "__repr__": lambda _: repr(result),
            "__str__": lambda _: str(result),
        }
        copy: _T = object.__new__(type(type(result).__name__, (type(result),), members))
        self.copy = weakref.ref(copy)
        pending.append(self)
        return copy


def caller_tests_for_none() -> bool:
    """Whether the user's function goes on to an ``is None`` test, which no object can notice."""
    caller = inspect.stack(0)[2].frame
    later = (op for op in dis.get_instructions(caller.f_code) if op.offset > caller.f_lasti)
    return any(op.opname == "IS_OP" or op.opname.endswith("_NONE") for op in later)
