"""Running a vendor's converter on the host, with a cache that processes share."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from pytest_npu.errors import ConverterError, ModelError
from pytest_npu.files import MIB, cache_dir, decode, write_atomically
from pytest_npu.findings import Finding, describe
from pytest_npu.model import Model
from pytest_npu.stacks.base import Converter, Stack
from pytest_npu.stacks.registry import compiler_of

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile

TIMEOUT_SECONDS = 1800
CACHE_BYTES = 2048 * MIB
_CACHE_VERSION = 1
_LOG_BYTES = 4 * MIB
_MODULE = "python:"

_log = logging.getLogger(__name__)

Program = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Conversion:
    model: Model
    tool: str
    version: str | None
    #: All that the converter printed.
    log: str


@dataclass(frozen=True)
class _Tool:
    name: str
    command: tuple[str, ...]
    #: The program's file, with its size and time: a tool that was replaced is another tool.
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
    key = json.dumps([_CACHE_VERSION, model.sha256, banner, digest, flags, settings])
    stem = re.sub(r"[^\w.-]+", "_", Path(model.name).stem).strip("_.-")[:60] or "model"
    name = f"{stem}{converter.suffix}.tflite"
    run = cache(partial(_run, tool, converter, model, profile, remedy))
    try:
        converted, log = _through_cache(key, name, run)
    except OSError as error:
        # The cache only saves time, so a conversion that it cannot keep is still used.
        _log.warning("%s is not cached: %s. PYTEST_NPU_CACHE moves the cache.", name, error)
        data, log = run()
        converted = Model.load(data, name)
    version = re.search(r"\d+\.\d+[\w.+-]*", banner)
    return Conversion(converted, tool.name, version.group() if version else None, log)


def _through_cache(key: str, name: str, run: Callable[[], tuple[bytes, str]]) -> tuple[Model, str]:
    folder = cache_dir("converted") / hashlib.sha256(key.encode()).hexdigest()[:20]
    path = folder / name
    with _lock(folder):
        found = _cached(folder)
        data, log = found or run()
        if not found:
            shutil.rmtree(folder, ignore_errors=True)
        if not path.exists() or path.read_bytes() != data:
            write_atomically(path, data)
        if not found:
            entry = {"file": name, "sha256": _digest(path), "log": log}
            write_atomically(folder / "entry.json", json.dumps(entry).encode())
        os.utime(folder)
        converted = Model.load(path)
    if not found:
        _prune(keep=folder)
    return converted, log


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
            return f"cannot be started: {error.strerror}", ""
        try:
            status = process.wait(timeout)
            problem = f"ended with status {status}" if status else ""
            if status < 0:
                problem = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        except subprocess.TimeoutExpired:
            problem = f"did not finish within {timeout:g} s"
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
    with _scratch(model) as scratch:
        source = Path(scratch, "model.tflite")
        output = Path(scratch, f"model{converter.suffix}.tflite")
        source.write_bytes(model.data)
        command = [*tool.command, *converter.arguments(source, output, profile)]
        problem, log = _call(command, TIMEOUT_SECONDS)
        if not problem and not output.exists():
            problem = "wrote no model"
        if not problem:
            try:
                return Model.load(output, "its output").data, log
            except ModelError as error:
                problem = f"wrote a file that cannot be used: {error}"
    raise _failure(model, f"{tool.name} {problem}", remedy, f"$ {shlex.join(command)}\n{log}")


def _lock(folder: Path, timeout: float = -1) -> FileLock:
    # Locks outlive their entries, so entries share a bounded set of them.
    return FileLock(folder.with_name(f"{folder.name[:2]}.lock"), timeout=timeout)


def _cached(folder: Path) -> tuple[bytes, str] | None:
    try:
        entry = json.loads((folder / "entry.json").read_bytes())
        data = (folder / entry["file"]).read_bytes()
        if hashlib.sha256(data).hexdigest() == entry["sha256"]:
            return data, str(entry["log"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _prune(keep: Path) -> None:
    """Drop the entries that were used longest ago, down to the cache's limit."""
    entries = []
    for folder in keep.parent.glob("*/"):
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append((folder.stat().st_mtime, size, folder))
    total = 0
    for _, size, folder in sorted(entries, reverse=True):
        total += size
        if total > CACHE_BYTES and folder != keep:
            with contextlib.suppress(OSError), _lock(folder, timeout=0):
                shutil.rmtree(folder)
