"""Which tracebacks are those of an exception that nothing caught."""

import subprocess
import sys

import pytest

from pytest_npu.app.ending import uncaught_exception

LOGGED = """
import logging
def step():
    try: {}[1]
    except KeyError: logging.exception("skipped")
step()
"""


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("{}[1]", "KeyError: 1"),
        ("import threading; threading.Thread(target=lambda: {}[1]).start()", "KeyError: 1"),
        (LOGGED, ""),
        (f"{LOGGED}raise OSError('later')", "OSError: later"),
        ("raise KeyboardInterrupt", ""),
    ],
)
def test_python(source, found):
    done = subprocess.run([sys.executable, "-S", "-c", source], capture_output=True, text=True)
    assert "Traceback" in done.stderr and uncaught_exception(done.stderr) == found


def test_cpp():
    lines = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  boom"
    assert uncaught_exception(f"frame 1\n{lines}\nAborted\n") == lines
