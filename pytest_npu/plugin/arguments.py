"""Correcting how pytest reads the command line before our options are declared."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence

import pytest

from pytest_npu.plugin import compat, options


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
    """Declare our options after the project's, so that it keeps any name that both use.

    ``--board`` is never declared. It is rewritten to ``--npu-board`` if nobody else knows it.
    """
    places = [n for n, arg in enumerate(args) if arg.partition("=")[0] == "--board"]
    # Pytest takes the value of an option that is not declared yet for a path to test.
    if (joined := _join_values(args, ("--board", *options.FLAGS_WITH_VALUES))) != args:
        compat.look_for_conftests_in(early_config, parser.parse_known_args(joined).file_or_dir)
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
    if not suspect or compat.worker_input(config):
        return None
    if compat.root_and_ini(config) == (config.rootpath, config.inipath):
        return None
    return pytest.main(args, list(start.plugins or ()))
