"""How the lab's failures are worded."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from pytest_npu.errors import LabError, NpuError
from pytest_npu.findings import Finding, describe

_T = TypeVar("_T")


def failure(headline: str, name: str, cause: str, remedy: str = "", seen: str = "") -> LabError:
    """``name`` is one of the causes that docs/lab.md lists."""
    finding = Finding(name, "error", cause, remedy, seen)
    return LabError(describe(headline, findings=[finding]), [finding])


def reason(error: BaseException) -> str:
    """An exception in one line. Many of labgrid's keep their text in ``msg``."""
    text = str(getattr(error, "msg", "") or error).strip().partition("\n")[0]
    text = re.sub(r" with args \[.*?\]", "", text)
    return text[:400] or type(error).__name__


def last_lines(text: str, number: int = 12) -> str:
    return "\n".join([line[:200] for line in text.splitlines() if line.strip()][-number:])


@contextlib.contextmanager
def equipment(what: str) -> Iterator[None]:
    """Turn whatever a labgrid driver raises into a ``LabError``."""
    try:
        yield
    except NpuError:
        raise
    except Exception as error:
        raise failure(f"{what} failed.", "equipment-failed", reason(error)) from error


def operate(what: str, action: Callable[[], _T], seconds: float) -> _T:
    """Run ``action`` with a deadline, since a labgrid driver may have none of its own."""
    outcome: Future[_T] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(seconds)
    with equipment(what):
        if not outcome.done():
            raise TimeoutError(f"no answer in {seconds:g} s")
        return outcome.result()
