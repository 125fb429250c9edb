"""Running a vendor's converter on the host, with a cache that processes share."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_npu.cache import HostCache
from pytest_npu.errors import ConverterError, ModelError
from pytest_npu.files import MIB, decode
from pytest_npu.findings import Finding, describe
from pytest_npu.model import Model
from pytest_npu.stacks.base import Converter, Stack, compiler_of

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile

TIMEOUT_SECONDS = 1800
_CACHE = HostCache("converted", 2048 * MIB)
_LOG_BYTES = 4 * MIB
_MODULE = "python:"
_NOT_STARTED, _TIMED_OUT = "cannot be started", "did not finish"

Program = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Conversion:
    """A converted model, and the name and version of the tool that made it."""

    model: Model
    tool: str
    version: str | None
    #: All that the converter printed.
    log: str
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class FailedRun:
    """A run of the converter that ended without a model."""

    #: Such as "vela ended with status 1".
    problem: str
    log: str
    #: The same command line, for a model at another path.
    command_for: Callable[[Path], list[str]]


class ConverterRunError(ConverterError):
    """The converter was found, ran to an end, and failed on this model."""

    run: FailedRun


@dataclass(frozen=True)
class _Tool:
    name: str
    command: tuple[str, ...]
    #: The program's file, with its size and time, so that a replaced program is identified anew.
    file: Path
    stamp: tuple[int, int]


def convert(
    model: Model, stack: Stack, profile: Profile, info: BoardInfo | None, program: Program = None
) -> Conversion:
    """Convert ``model`` for a board. One that is converted already is returned as it is."""
    if compiler := compiler_of(model):
        return Conversion(model, compiler.name, compiler.version, "")
    converter = stack.converter
    if converter is None:
        raise ConverterError(f"the {stack.name} stack has no converter: it takes plain models")
    remedy = converter.how_to_get(profile, info)
    configured = program or profile.converter.path
    tools = _installed(converter, configured)
    if not tools:
        where = f"at {configured}" if configured else "on PATH"
        cause = f"no converter is {where} (looked for {', '.join(converter.programs)})"
        raise _failure(model, cause, remedy)
    tool = max(tools, key=lambda t: converter.suits(str(t.file), _identify(t)[0], profile, info))
    banner, digest = _identify(tool)
    flags = converter.arguments(Path("in"), Path("out"), profile)
    # A flag may name a file of settings, whose content matters as much as the flag.
    named = (Path(flag.rpartition("=")[2]) for flag in profile.converter.args)
    settings = [_digest(path) for path in named if os.path.isfile(path)]
    key = json.dumps([model.sha256, banner, digest, flags, settings])
    stem = re.sub(r"[^\w.-]+", "_", Path(model.name).stem).strip("_.-")[:60] or "model"
    name = f"{stem}{converter.suffix}.tflite"
    with _CACHE.lock(key):
        found = _CACHE.get(key)
        data, log = found[:2] if found else _run(tool, converter, model, profile, remedy)
        path = found.path if found and found.path.name == name else _CACHE.put(key, data, name, log)
    converted = replace(Model.load(data, str(path or name)), path=path and path.absolute())
    if retry := converter.retry(converted, profile):
        more, caveat = retry
        spec = profile.converter.model_copy(update={"args": (*profile.converter.args, *more)})
        # If that fails too, the first result is used, and ``check_model`` names its defect.
        with contextlib.suppress(ConverterError):
            retried = profile.model_copy(update={"converter": spec})
            return replace(convert(model, stack, retried, info, program), caveats=(caveat,))
    version = re.search(r"\d+\.\d+[\w.+-]*", banner)
    return Conversion(converted, tool.name, version.group() if version else None, log)


def _failure(model: Model, cause: str, remedy: str, log: str = "") -> ConverterError:
    tail = "\n".join(line[:300] for line in log.strip().splitlines()[-30:])
    finding = Finding("model-not-converted", "error", cause, remedy, tail)
    return ConverterError(describe(f"{model.name} cannot be converted.", (), [finding]), [finding])


def _installed(converter: Converter, configured: Program) -> list[_Tool]:
    where = os.path.expanduser(configured) if configured else ""
    if where.startswith(_MODULE):
        return _module(where.removeprefix(_MODULE))
    if where and not os.path.isdir(where):
        found = [shutil.which(os.path.abspath(where)) or shutil.which(where)]
    else:
        folders = os.get_exec_path()
        if where:
            # A vendor's toolkit keeps one copy for each BSP, in folders side by side.
            below = (Path(where).glob(glob) for glob in ("*/", "*/*/", "bin/*/*/"))
            folders = [where, *(str(path) for paths in below for path in sorted(paths))]
        found = [shutil.which(name, path=at) for at in folders for name in converter.programs]
    paths = dict.fromkeys(Path(path).absolute() for path in found if path)
    tools = [_tool(path.name, (str(path),), path) for path in paths]
    return tools or (_module(converter.module) if converter.module and not where else [])


def _module(name: str) -> list[_Tool]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None or spec.origin is None:
        return []
    return [_tool(name, (sys.executable, "-m", name), Path(spec.origin))]


def _tool(name: str, command: tuple[str, ...], file: Path) -> _Tool:
    stat = file.stat()
    return _Tool(name, command, file, (stat.st_size, stat.st_mtime_ns))


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _identify(tool: _Tool) -> tuple[str, str]:
    """What ``--version`` prints, and the program's hash, since old ones lack that option."""
    problem, text = _call([*tool.command, "--version"], 60)
    return "" if problem else text.strip(), _digest(tool.file)


def _call(command: list[str], timeout: float) -> tuple[str, str]:
    """Run a program; return what went wrong, if anything, and the end of its output."""
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return f"{_NOT_STARTED}: {error.strerror}", ""
        try:
            status = process.wait(timeout)
            problem = f"ended with status {status}" if status else ""
            if status < 0:
                problem = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        except subprocess.TimeoutExpired:
            problem = f"{_TIMED_OUT} within {timeout:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return problem, decode(log.read())


@contextlib.contextmanager
def _scratch(model: Model) -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="pytest-npu-") as folder:
            yield folder
    except OSError as error:
        cause = f"the host's temporary folder cannot be written: {error.strerror}"
        raise _failure(model, cause, "make room there, or set TMPDIR to another folder") from None


def _run(
    tool: _Tool, converter: Converter, model: Model, profile: Profile, remedy: str
) -> tuple[bytes, str]:
    name = f"model{converter.suffix}.tflite"

    def command_for(source: Path) -> list[str]:
        return [*tool.command, *converter.arguments(source, source.with_name(name), profile)]

    with _scratch(model) as scratch:
        source, output = Path(scratch, "model.tflite"), Path(scratch, name)
        source.write_bytes(model.data)
        command = command_for(source)
        problem, log = _call(command, TIMEOUT_SECONDS)
        if not problem and not output.exists():
            problem = "wrote no model"
        if not problem:
            try:
                return Model.load(output, "its output").data, log
            except ModelError as error:
                problem = f"wrote a file that cannot be used: {error}"
    failure = _failure(model, f"{tool.name} {problem}", remedy, f"$ {shlex.join(command)}\n{log}")
    if not problem.startswith((_NOT_STARTED, _TIMED_OUT)):
        failure = ConverterRunError(str(failure), failure.findings)
        failure.run = FailedRun(f"{tool.name} {problem}", log, command_for)
    raise failure
