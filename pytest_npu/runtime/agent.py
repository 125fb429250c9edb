"""Starting the agent on a board, and loading models into it."""

from __future__ import annotations

import atexit
import json
import math
import os
import re
import secrets
import shlex
import subprocess
import sys
import textwrap
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import resources
from typing import TYPE_CHECKING, Self

from pytest_npu.agent.codec import pack_value
from pytest_npu.agent.frames import HEADER, MESSAGE, WireError, frame
from pytest_npu.board.shell import LocalLink
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost, RuntimeCrash
from pytest_npu.files import MIB
from pytest_npu.findings import Finding, describe
from pytest_npu.model.edit import repair
from pytest_npu.runtime import replies
from pytest_npu.runtime.channel import Channel, DelegateError
from pytest_npu.runtime.connection import Connection, last_lines
from pytest_npu.runtime.interpreter import RemoteInterpreter
from pytest_npu.runtime.values import Kernels, LoadOptions
from pytest_npu.text import printable

if TYPE_CHECKING:
    from pytest_npu.model import Model

Spawn = Callable[[str], "subprocess.Popen[bytes]"]

_MODULES = ("frames", "codec", "cache", "worker", "supervisor")
_TOO_OLD = "the agent needs Python 3.8 or later"
#: One line that any Python can parse. It runs the program that follows on its input.
_BOOT = (
    f'import sys; sys.version_info < (3, 8) and sys.exit("{_TOO_OLD}, not " + sys.version); '
    "exec(sys.stdin.buffer.read({size}))  # pytest-npu agent"
)
_LOADER = """
sys.path[:] = [folder for folder in sys.path if folder]  # Not whatever the login's folder holds.
import importlib.machinery

class Sent:
    def find_spec(self, name, path=None, target=None):
        if name in SOURCES:
            return importlib.machinery.ModuleSpec(name, self, is_package="." not in name)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))

sys.meta_path.insert(0, Sent())
supervisor = importlib.import_module("npu_agent.supervisor")
"""
#: The same for a child that starts Python again. Its program is the body of its first request.
_CHILD_BOOT = "import sys; exec(sys.stdin.buffer.read({size})[{header}:])  # pytest-npu agent"
_NOT_PRELOADED = re.compile(rb".*cannot be preloaded.*")
_FATAL = re.compile(rb"Fatal Python error: .*")
_MAX_BANNER = MIB
_CHUNK = MIB
_CHUNKS_AHEAD = 4


class ModelRefused(BoardError, ValueError):
    """The board's runtime would not load a file. A local one raises ``ValueError`` for that."""


def _program(call: str) -> bytes:
    """The agent's modules as one program, which ends with this call of the supervisor's."""
    folder = resources.files("pytest_npu.agent")
    sources = {f"npu_agent.{name}": (folder / f"{name}.py").read_bytes() for name in _MODULES}
    sources["npu_agent"] = b""
    return f"SOURCES = {sources!r}{_LOADER}supervisor.{call}".encode()


def _restart(program: bytes, options: LoadOptions) -> bytes:
    boot = _CHILD_BOOT.format(size=HEADER.size + len(program), header=HEADER.size)
    return json.dumps({"boot": boot, "env": options.to_record()["env"]}).encode()


def _missing(cause: str, evidence: str) -> BoardError:
    remedy = (
        "Use an image with Python 3.8 or later, numpy and tflite_runtime or ai_edge_litert; name "
        "another Python with `python` in the board's profile; or pass --npu-container."
    )
    findings = [Finding("runtime-missing", "error", cause, remedy, evidence)]
    return BoardError(describe("The board cannot run models.", (), findings), findings)


def _crashed(report: bytes, before: bytes) -> RuntimeCrash:
    cause = "importing the runtime killed Python"
    remedy = "Install a runtime and a numpy that were built for this processor and this Python."
    findings = [Finding("runtime-crash", "error", cause, remedy, last_lines(report))]
    rows = [("output", last_lines(before))]
    return RuntimeCrash(describe("The agent did not start.", rows, findings), findings)


def _greet(connection: Connection, greeting: bytes, python: str, timeout: float) -> dict[str, str]:
    """Read up to the agent's first line, past whatever the login prints."""
    seen, hello = bytearray(), {}

    def on_data(data: bytes) -> None:
        seen.extend(data)
        line, complete, rest = seen.partition(greeting)[2].partition(b"\n")
        if complete:
            try:
                hello.update(
                    {key: printable(text[:2000]) for key, text in json.loads(line).items()}
                )
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                raise WireError("its greeting is malformed") from None
            if "python" not in hello or not hello.keys() & {"runtime", "missing"}:
                hello.clear()
                raise WireError("its greeting is incomplete")
            connection.on_data = connection.read_frames
            connection.read_frames(bytes(rest))
        elif len(seen) > _MAX_BANNER:
            raise WireError(f"the login printed more than {_MAX_BANNER // MIB} MiB")

    connection.on_data = on_data
    try:
        greeted = connection.wait(lambda: hello, timeout)
    except LinkLost:
        said = last_lines(bytes(seen) + b"\n" + connection.stderr.read())
        status = connection.process.returncode
        if status in (126, 127):
            raise _missing(f"the board has no {python} that can be run", said) from None
        # With the version, since from Python 3.13 any traceback quotes the line that says this.
        if re.search(rf"{_TOO_OLD}, not \d", said):
            raise _missing(f"the board's {python} is too old", said) from None
        if fatal := _FATAL.search(connection.stderr.read()):
            raise _crashed(fatal[0], fatal.string[: fatal.start()]) from None
        headline = f"The agent did not start: {connection.lost} (status {status})."
        raise LinkLost(describe(headline, [("said", said)])) from None
    if not greeted:
        said = last_lines(bytes(seen) + b"\n" + connection.stderr.read())
        raise BoardTimeout(describe(f"The agent did not start in {timeout:g} s.", [("said", said)]))
    if "missing" in hello:
        raise _missing(f"{python} {hello['python']} has no TFLite runtime", hello["missing"])
    return hello


class Agent:
    """The process on a board that holds its models."""

    def __init__(
        self,
        connection: Connection,
        hello: dict[str, str],
        cache_mib: int,
        call_timeout: float,
        first_timeout: float,
    ) -> None:
        self.connection = connection
        #: Versions on the board, such as ``3.12.4`` and ``tflite_runtime 2.16.2``.
        self.python, self.runtime = hello["python"], hello["runtime"]
        #: The bytes of models that had to be sent, because the board did not have them.
        self.bytes_sent = 0
        self._cache_bytes = cache_mib * MIB
        self._call_timeout, self._first_timeout = call_timeout, first_timeout

    @classmethod
    def start(
        cls,
        spawn: Spawn,
        *,
        python: str = "python3",
        prefix: Sequence[str] = (),
        cache_mib: int = 256,
        call_timeout: float = 120,
        first_timeout: float = 900,
        start_timeout: float = 120,
        silence_timeout: float = 10,
    ) -> Self:
        """``spawn`` runs a shell command on the board, as ``Link.spawn`` does.

        ``first_timeout`` covers whatever may compile: loading, allocating, the first inference.
        A board that sends no heartbeat for ``silence_timeout`` seconds is taken for dead.
        """
        greeting = f"pytest-npu {secrets.token_hex(8)} ".encode()
        program = _program(f"main({greeting!r}, {math.ceil(start_timeout) + 1})")
        # -u also takes the buffer off C's stdout, where a driver's last words would be lost.
        command = shlex.join([*prefix, python, "-u", "-c", _BOOT.format(size=len(program))])
        connection = Connection(spawn(command), silence_timeout=math.inf)
        try:
            connection.send(program)
            hello = _greet(connection, greeting, python, start_timeout)
        except BaseException:
            connection.close(patience=0.2)
            raise
        connection.silence_timeout = silence_timeout
        return cls(connection, hello, cache_mib, call_timeout, first_timeout)

    @property
    def alive(self) -> bool:
        """False once the link is known to be lost. It does not wait to find out."""
        return self.connection.check()

    def open(self, model: Model, options: LoadOptions | None = None) -> RemoteInterpreter:
        """Load a model in a new process. An error has what that printed as ``output``."""
        __tracebackhide__ = True
        options = options or LoadOptions()
        program = _program("resume()") if options.loader_variables else b""
        channel = Channel(self.connection, model.name, program and _restart(program, options))
        try:
            if program:
                self._resume(channel, program, options)
            self._deliver(channel, model)
            nodes = channel.call(
                "load",
                options.to_record(),
                doing="loading",
                timeout=self._first_timeout,
                check=replies.nodes,
            )
        except Exception as cause:
            channel.close()
            error = _load_error(cause, model, options)
            error.output = channel.mailbox.output.read().decode(errors="replace")  # type: ignore[attr-defined]
            raise error from None
        except BaseException:
            channel.close()
            raise
        return RemoteInterpreter(
            channel, model, options, nodes, self._call_timeout, self._first_timeout
        )

    def _resume(self, channel: Channel, program: bytes, options: LoadOptions) -> None:
        """Give a child's new Python its program, and wait until it has imported the runtime."""
        names = ", ".join(options.loader_variables)
        remedy = f"Check {names} in `env`, and that each library there is built for this board."
        channel.send(frame(MESSAGE, channel.number, program))
        try:
            channel.receive(f"starting with {names}", self._first_timeout, replies.nothing)
        except RuntimeCrash as crash:
            findings = [replace(finding, remedy=remedy) for finding in crash.findings]
            rows = [("output", last_lines(channel.mailbox.output.read()))]
            headline = f"The model's process cannot start with {names}."
            raise RuntimeCrash(describe(headline, rows, findings), findings) from None
        # The loader only warns, and the test would go on without the library that it asked for.
        if warning := _NOT_PRELOADED.search(channel.mailbox.output.read()):
            rows = [("seen", last_lines(warning[0])), ("remedy", remedy)]
            raise BoardError(describe("The board cannot load a library of LD_PRELOAD.", rows))

    def _deliver(self, channel: Channel, model: Model) -> None:
        data, doing, timeout = model.data, "sending the model", self._call_timeout
        key = (f"{model.sha256}.tflite", len(data), zlib.crc32(data), time.time())
        if channel.call("find", *key, self._cache_bytes, doing=doing, timeout=timeout, check=bool):
            return
        starts = range(0, len(data), _CHUNK)
        for number, start in enumerate(starts):
            if number >= _CHUNKS_AHEAD:
                channel.receive(doing, timeout, replies.nothing)
            channel.send(pack_value(channel.number, "receive", [data[start : start + _CHUNK]]))
        for _ in starts[:_CHUNKS_AHEAD]:
            channel.receive(doing, timeout, replies.nothing)
        self.bytes_sent += len(data)

    def close(self) -> None:
        """End the agent and every model's process."""
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load_error(cause: Exception, model: Model, options: LoadOptions) -> Exception:
    if isinstance(cause, DelegateError):
        return BoardError(
            printable(f"The board cannot load the delegate {options.delegate}: {cause}")
        )
    if isinstance(cause, BoardError):
        return cause
    kind = ModelRefused if isinstance(cause, ValueError) else BoardError
    # The runtime repeats itself for each tensor that it dislikes.
    reason = textwrap.shorten(str(cause), 500) or type(cause).__name__
    return kind(printable(f"The runtime cannot load {model.name}: {reason}"))


_pid2agent: dict[int, Agent] = {}


def host_agent() -> Agent:
    """The agent on this machine, shared by all its users: a model that crashes spares pytest."""
    agent = _pid2agent.get(os.getpid())
    if agent is None or not agent.alive:
        agent = _pid2agent[os.getpid()] = Agent.start(
            LocalLink().spawn,
            python=sys.executable,
            # The one that this package depends on, whatever else is installed.
            prefix=("env", "PYTEST_NPU_RUNTIME=ai_edge_litert"),
            cache_mib=0,
            # A pipe cannot go silent, so a slow host is not taken for a dead one.
            silence_timeout=math.inf,
        )
        atexit.register(agent.close)
    return agent


def open_tflite_on_host(model: Model, kernels: Kernels) -> RemoteInterpreter:
    """The TFLite side of ``executor.open_on_host``."""
    interpreter = host_agent().open(repair(model), LoadOptions(kernels=kernels))
    try:
        interpreter.allocate_tensors()
    except BaseException:
        interpreter.close()
        raise
    return interpreter
