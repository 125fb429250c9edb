"""What the user chose for one kind of board, beside how to reach it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The options of a run, as they apply to one kind of board."""

    #: Models are named relative to this, so that records are the same on every machine.
    root: Path = field(default_factory=Path.cwd)
    #: Where replay files and reproducers go.
    artifacts: Path = Path("npu-artifacts")
    container: str | None = None
    convert: bool = False
    converter: str | None = None
    #: A caveat fails the test.
    strict: bool = False
    #: A version mismatch between model and board stops the test.
    strict_versions: bool = False
    #: Every parity failure goes on to find the operator.
    blame: bool = False
    image: Path | None = None
    bootloader: Path | None = None
    #: Seconds to wait for a busy board.
    wait: float = 1800
