"""What the faults that need something to act on have found, in any process of the board."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

from .kernel import Kernel

_FILE = "/.sim/hits"


def read(kernel: Kernel) -> dict[str, bool]:
    """For each fault whose operator or tensor some model had, whether the NPU had it too."""
    return dict(json.loads(kernel.read(_FILE))) if kernel.exists(_FILE) else {}


def add(kernel: Kernel, found: Mapping[str, bool]) -> None:
    if found:
        with kernel.locked("hits"):
            hits = read(kernel)
            hits.update({fault: hit for fault, hit in found.items() if not hits.get(fault)})
            kernel.write(_FILE, json.dumps(hits))


def keep_only(kernel: Kernel, faults: Collection[str]) -> None:
    with kernel.locked("hits"):
        kept = {fault: hit for fault, hit in read(kernel).items() if fault in faults}
        kernel.write(_FILE, json.dumps(kept))
