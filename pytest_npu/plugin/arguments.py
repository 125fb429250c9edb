"""Mending what pytest makes of the command line before it knows our options."""

from __future__ import annotations

import inspect
import os
from collections.abc import Generator, Sequence

import pytest
from _pytest.config.findpaths import determine_setup

from pytest_npu.plugin import options


def _join_values(args: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Spell ``FLAG VALUE`` as ``FLAG=VALUE``."""
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in flags:
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Declare our options last, and ``--board`` never, so that a project may have its own."""
    places = [n for n, arg in enumerate(args) if arg.partition("=")[0] == "--board"]
    # An option that is not declared yet leaves its value looking like a path to test.
    if (joined := _join_values(args, ("--board", *options.FLAGS_WITH_VALUES))) != args:
        early_config.known_args_namespace.file_or_dir = parser.parse_known_args(joined).file_or_dir
    try:
        result = yield
    finally:
        options.declare(early_config, parser)
    places = places if options.is_ours(early_config, "--npu-board") else []
    if places and args[places[0]] in parser.parse_known_and_unknown_args(args)[1]:
        for n in places:
            args[n] = args[n].replace("--board", "--npu-board", 1)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Start again if pytest took an option's value for a path to test, and so chose another root.

    ``--npu-baseline ../b.json`` would otherwise lose the ini file and change every test's id.
    """
    start = config.invocation_params
    typed = list(map(str, start.args))
    ours = [flag for flag in options.FLAGS_WITH_VALUES if options.is_ours(config, flag)]
    args = _join_values(typed, ("--board", *ours))
    suspect = any(os.path.exists(arg.partition("=")[2]) for arg in args if arg not in typed)
    if not suspect or hasattr(config, "workerinput"):
        return None
    given = {
        "inifile": config.option.inifilename,
        "override_ini": None,
        "args": config.option.file_or_dir,
        "rootdir_cmd_arg": config.option.rootdir,
        "invocation_dir": start.dir,
    }
    wanted = inspect.signature(determine_setup).parameters
    root, ini, *_ = determine_setup(**{name: given[name] for name in wanted})
    if (root, ini) == (config.rootpath, config.inipath):
        return None
    return pytest.main(args, list(start.plugins or ()))
