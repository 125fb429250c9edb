"""A report to paste into a support request, with what identifies a board or a site taken out."""

from __future__ import annotations

import contextlib
import getpass
import ipaddress
import re
import socket
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from pytest_npu.board.address import Address
from pytest_npu.board.control import Request
from pytest_npu.board.probe import read_files
from pytest_npu.doctor.result import Examination
from pytest_npu.errors import BoardError
from pytest_npu.session.board import Board
from pytest_npu.text import printable

_LOG_LINES = 80
_LINE_CHARACTERS = 500
_NAMES_NOBODY = {"", "local", "localhost", "root"}
_IDENTITY = (
    *("/etc/hostname", "/proc/sys/kernel/hostname", "/etc/machine-id"),
    *("/sys/devices/soc0/serial_number", "/sys/devices/soc0/soc_uid"),
    "/proc/device-tree/serial-number",
)
_PATTERNS = {
    r"\b[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5,}\b": "<address>",
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b": "<serial>",
    r"(\b(?:serial[ _-]?(?:number|no\.?|#)|s/n|soc_uid|(?:part)?uuid)\W{1,3}|\bserial ?[:=] ?)"
    r"(?=[\w-]*\d)[\w-]+": r"\1<serial>",
    r"(\bhostname(?: set)?(?: to <?|[:=] ?)|\bhost=|\bdomain=)[\w.-]+": r"\1<host>",
    # A device tree's node@address is nobody's login.
    r"\b[\w.-]+@(?![0-9a-f]+(?![\w.-]))[\w.-]+": "<user>@<host>",
    r"(?<![\w.-])(?!eiq\.nxp\.com\b)(?:[\w-]+\.)+"
    r"(?:com|net|org|io|edu|local|localdomain|lan|home|corp|internal|intra|example|test|arpa)"
    r"(?![\w-]|\.\w)": "<host>",
    r"(/home/|/Users/)[^/\s]+": r"\1<user>",
}
_IP_LIKE = (
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)",
    r"(?<![\w:])[0-9a-fA-F:]*:[0-9a-fA-F]+(?!\w)",
)


def _if_address(match: re.Match[str]) -> str:
    try:
        ipaddress.ip_address(match.group())
    except ValueError:
        return match.group()
    return "<address>"


def redact(text: str, private: Iterable[str] = ()) -> str:
    """Take out the ``private`` words, and whatever has the form of a name, address or serial."""
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    for pattern in _IP_LIKE:
        text = re.sub(pattern, _if_address, text)
    words = {word.strip() for word in private} - _NAMES_NOBODY
    for word in sorted(words, key=len, reverse=True):
        # A short name, such as "npu", is also part of words that say nothing about the site.
        edge = r"[\w<>-]" if len(word) < 8 else "(?!)"
        text = re.sub(f"(?<!{edge}){re.escape(word)}(?!{edge})", "<private>", text, flags=re.I)
    return text


def _private(request: Request, board: Board | None) -> list[str]:
    words = [socket.gethostname(), socket.gethostname().partition(".")[0], request.password or ""]
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        words += [getpass.getuser(), str(Path.home()).rstrip("/")]
    if request.host and request.host != "local":
        address = Address.parse(request.host)
        words += [address.host, address.user or ""]
    words.append((request.coordinator or "").rsplit(":", 1)[0])
    if board:
        words.append(board.control.name)
        registry, slash, _ = (board.info.container or "").partition("/")
        words += [registry] if slash and re.search("[.:]", registry) else []
        with contextlib.suppress(BoardError):
            words += read_files(board.link, *_IDENTITY).values()
            words += board.link.run("uname -n; id -un").stdout.split()
    return words


def _logs(board: Board) -> dict[str, str]:
    """Of the kernel's earlier lines, only those about the NPU: the rest is none of the vendor's."""
    logs, profile = board.log.logs(), board.profile
    names = filter(None, (profile.driver, profile.stack.replace("-", "")))
    topic = "|".join(
        [*map(re.escape, names), r"remoteproc|rproc|rpmsg|\bnpu\b|\bcma\b|reserved mem"]
    )
    earlier = ""
    with contextlib.suppress(BoardError):
        earlier = board.kernel_log.read() or ""
    new = logs.kernel.splitlines()
    old = [
        line for line in earlier.splitlines() if re.search(topic, line, re.I) and line not in new
    ]
    lost = logs.console if board.trouble else ""
    return {"Runtime output": logs.output, "Kernel log": "\n".join(old + new), "Console": lost}


def support_report(examination: Examination, request: Request, board: Board | None) -> str:
    """Markdown that also reads well as plain text. ``board`` is ``None`` if it was not reached."""
    sections = {"Steps": str(examination)}
    if board:
        facts = {**board.info.to_record(), **board.info.versions, "versions": None}
        facts["compatible"] = " ".join(board.info.compatible)
        sections["Board"] = "\n".join(f"{key}: {value}" for key, value in facts.items() if value)
        for title, log in _logs(board).items():
            sections[title] = "\n".join(log.splitlines()[-_LOG_LINES:])
    private = _private(request, board)
    simulated = " (SIMULATED)" if request.profile.simulated else ""
    parts = [
        f"# NPU report for {redact(request.profile.name, private)}{simulated}",
        f"Written by pytest-npu {version('pytest-npu')}. "
        "Host names, addresses and serial numbers were removed; read it before you send it.",
    ]
    for title, text in sections.items():
        lines = (line[: 2 * _LINE_CHARACTERS] for line in printable(text).splitlines())
        # Lines are cut again afterwards, so that no half of a name is left at an end.
        safe = [line[:_LINE_CHARACTERS] for line in redact("\n".join(lines), private).splitlines()]
        if safe:
            parts += [f"## {title}", "\n".join(f"    {line}".rstrip() for line in safe)]
    return "\n\n".join(parts) + "\n"
