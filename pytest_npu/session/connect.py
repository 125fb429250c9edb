"""From the user's options to a provider of boards, and to one board for a command."""

from __future__ import annotations

import argparse
import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_npu.board.address import PASSWORD_VARIABLE, Address
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.control import BoardProvider, Request
from pytest_npu.board.profile import Profile
from pytest_npu.errors import LabError, UsageError
from pytest_npu.session.settings import Settings

if TYPE_CHECKING:
    from pytest_npu.session.board import Board


def make_request(
    profile: Profile,
    *,
    host: str | None,
    lg_env: str | None,
    coordinator: str | None,
    faults: Sequence[str],
    delegate: str | None,
    timeout: float | None,
    say: Callable[[str], None],
) -> Request:
    """Lay options over a profile. Labgrid's variables stand in for its options."""
    if host is not None and host != "local":
        Address.parse(host)
    if delegate:
        profile = profile.model_copy(update={"delegate": delegate})
    if timeout is not None:
        if not 0 < timeout < float("inf"):
            raise UsageError(f"--npu-timeout must be more than 0 seconds, not {timeout:g}")
        timeouts = profile.timeouts.model_copy(update={"call": timeout, "first_inference": timeout})
        profile = profile.model_copy(update={"timeouts": timeouts})
    lg_env = lg_env or os.environ.get("LG_ENV")
    return Request(
        profile,
        host,
        os.environ.get(PASSWORD_VARIABLE),
        Path(lg_env).absolute() if lg_env else None,
        coordinator or os.environ.get("LG_COORDINATOR"),
        tuple(faults),
        say,
    )


def provider_for(request: Request) -> BoardProvider:
    """The profile alone decides on a simulator, so one never stands in for a real board."""
    provider: BoardProvider
    if name := request.profile.simulator:
        try:
            maker = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"profile {request.profile.name}: simulator: {error}") from None
        provider = maker(request)
    elif request.host or request.faults:
        # This one needs no lab, so faults are refused even where none can be had.
        from pytest_npu.board.desk import DeskProvider

        provider = DeskProvider(request)
    else:
        from pytest_npu.board.lab.provider import LabProvider

        provider = LabProvider(request)
    provider.check_faults(request.faults)
    return provider


@contextlib.contextmanager
def open_board(
    request: Request,
    *,
    container: str | None = None,
    check: bool = True,
    agent: bool = True,
    wait: float = 60,
) -> Iterator[Board]:
    """Hold one board as it is. ``check=False`` accepts another SoC, and starts no agent."""
    from pytest_npu.session.board import Board

    board = Board(request, Settings(container=container))
    control = provider_for(request).take(0, wait)
    if control is None:
        raise LabError(f"every {request.profile.name} board stayed busy for {wait:g} s")
    with contextlib.closing(control):
        try:
            board.attach(control, control.bring_up, check=check, agent=agent)
            board.begin()
            yield board
        finally:
            board.detach()


def add_board_arguments(parser: argparse.ArgumentParser) -> None:
    """The options with which a command names a board, spelt as for pytest."""
    add = parser.add_argument
    add("--board", "--npu-board", required=True, metavar="NAME", help="a profile's name or path")
    add("--npu-host", "--host", metavar="[USER@]HOST[:PORT]", help="a desk board, or local")
    add("--npu-container", metavar="IMAGE", help="the container that holds the runtime")
    add("--npu-delegate", metavar="LIBRARY", help="the delegate, in place of the profile's")
    add("--npu-timeout", metavar="SECONDS", type=float, help="the deadline of each call")
    add("--npu-fault", metavar="NAME", action="append", default=[], help="a simulated fault")
    add("--lg-env", metavar="FILE", help="a labgrid environment")
    add("--lg-coordinator", metavar="HOST[:PORT]", help="a labgrid coordinator")


def request_from(args: argparse.Namespace) -> Request:
    return make_request(
        load_profile(args.board),
        host=args.npu_host,
        lg_env=args.lg_env,
        coordinator=args.lg_coordinator,
        faults=args.npu_fault,
        delegate=args.npu_delegate,
        timeout=args.npu_timeout,
        say=lambda line: print(line, file=sys.stderr),
    )
