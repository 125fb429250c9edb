"""``pytest-npu init``: a first test and configuration for the models in a folder."""

from __future__ import annotations

import argparse
import glob
import json
import os
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_npu.board.catalog import load_profile
from pytest_npu.checks.delegation import resolve_source
from pytest_npu.errors import ModelError, UsageError
from pytest_npu.files import MIB, decode, read_bytes, write_atomically
from pytest_npu.model import Model
from pytest_npu.report.wording import one_line
from pytest_npu.stacks import compiler_of
from pytest_npu.text import count

_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_FIRST_BOARD = "sim-imx95"
_SKIPPED = "not quantized"

_TEST = '''\
"""Each model must run on the board's NPU, and give the CPU's answers."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[{depth}]
MODELS = [
{models}
]


# by="macs" weighs operators by their work: a healthy model may leave many cheap ones on the CPU.
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.requires_delegation(min_ratio=0.9, by="macs")
def test_model(npu_interpreter, remoteproc, model):
    npu = npu_interpreter(ROOT / model)
    npu.assert_parity()
    remoteproc.assert_healthy()
'''
_SETTINGS = """\
# For `pytest --npu-models GLOB`, which needs no test code.
[tool.pytest-npu]
min_ratio = 0.9
by = "macs"  # Weigh operators by their work.
# max_ms = 20
# inputs = "samples/{stem}.npz"
"""


@dataclass(frozen=True)
class _Found:
    #: From the project's folder.
    path: str
    quantized: bool
    #: For a converted file: the stack that it is for, and its source if that lies beside it.
    stack: str | None = None
    source: Path | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: this one")
    parser.add_argument("--board", metavar="NAME", help="the board for the command to run next")


def run(args: argparse.Namespace) -> int:
    root: Path = args.folder
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder")
    if args.board:
        load_profile(args.board, root)
    test = root / "tests" / "test_npu.py" if (root / "tests").is_dir() else root / "test_npu.py"
    found = list(_read_models(root))
    if not found:
        raise UsageError(f"no usable .tflite model is in {root.absolute()} or below it")
    sources = {model.source for model in found}
    models = [model for model in found if (root / model.path).absolute() not in sources]
    _say(f"Found {count(len(models), 'model')} to test.")
    for model in found:
        if model not in models:
            _say(f"{model.path} is the source of a converted file, which is tested in its place.")
    # Both are worked out before either is written, so an error leaves nothing half done.
    files = {
        test: None if os.path.lexists(test) else _test(models, len(test.relative_to(root).parts)),
        root / "pyproject.toml": _settings(root / "pyproject.toml", models),
    }
    for path, data in files.items():
        try:
            if data is not None:
                write_atomically(path, data)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        _say(f"Left {path} as it is." if data is None else f"Wrote {path}.")
    _say(f"Next: {shlex.join(['pytest', str(test), '--board', args.board or _FIRST_BOARD])}")
    if not args.board:
        _say("That board is simulated. For your own, use --board NAME --npu-host USER@HOST.")
    return 0


def _say(text: str) -> None:
    print(one_line(text))


def _model_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        if _ENVIRONMENT_MARKS & {*folders, *names} and Path(folder) != root:
            folders.clear()
            continue
        folders[:] = sorted(n for n in folders if n[0] != "." and n not in _NOT_SEARCHED)
        paths = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if path.suffix == ".tflite" and path.is_file())


def _read_models(root: Path) -> Iterator[_Found]:
    for path in _model_files(root):
        name = path.relative_to(root).as_posix()
        try:
            model = Model.load(path, name)
            compiler = compiler_of(model)
            source = resolve_source(model, None) if compiler else None
        except ModelError as error:
            _say(f"Left out: {error}")
            continue
        if compiler is None:
            yield _Found(name, model.quantized)
            continue
        if source is None:
            _say(f"{name} is converted. Put its source beside it, or its tests cannot pass.")
        yield _Found(name, True, compiler.stack, source.path if source else None)


def _is_skipped(model: _Found, models: list[_Found]) -> bool:
    """A float model beside quantized ones is most likely what they were made from."""
    return not model.quantized and any(other.quantized for other in models)


def _test(models: list[_Found], depth: int) -> bytes:
    lines = []
    for model in models:
        entry = _quoted(model.path) if model.path.isprintable() else repr(model.path)
        if model.stack:
            entry = f'pytest.param({entry}, marks=pytest.mark.only_on("{model.stack}"))'
        elif _is_skipped(model, models):
            entry = f'pytest.param({entry}, marks=pytest.mark.skip(reason="{_SKIPPED}"))'
        lines.append(f"    {entry},")
    return _TEST.format(depth=depth - 1, models="\n".join(lines)).encode()


def _settings(path: Path, models: list[_Found]) -> bytes | None:
    """The file with our table at its end, or ``None`` if it has that table already."""
    old = read_bytes(path, "settings file", 16 * MIB) if os.path.lexists(path) else b""
    added = ("\n" if old.endswith(b"\n") else "\n\n") * bool(old) + _SETTINGS
    for model in models:
        if (model.stack or _is_skipped(model, models)) and model.path.isprintable():
            setting = f'only_on = "{model.stack}"' if model.stack else f'skip = "{_SKIPPED}"'
            added += f"\n[tool.pytest-npu.models.{_quoted(glob.escape(model.path))}]\n{setting}\n"
    new = old + added.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
    try:
        if "pytest-npu" in tomllib.loads(decode(old)).get("tool", ()):
            return None
        tomllib.loads(new.decode("utf-8-sig"))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot add [tool.pytest-npu] to {path}: {error}") from None
    return new


def _quoted(text: str) -> str:
    """A string that Python and TOML read alike."""
    return json.dumps(text, ensure_ascii=False)
