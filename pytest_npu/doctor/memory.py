"""Whether the memory that the device tree reserves for the NPU is really there."""

from __future__ import annotations

from pathlib import PurePosixPath

from pytest_npu.board.link import Link
from pytest_npu.doctor.result import Step
from pytest_npu.files import MIB
from pytest_npu.findings import Finding
from pytest_npu.session.board import Board

_TREE = "/proc/device-tree"


def _properties(link: Link, *globs: str) -> dict[PurePosixPath, bytes]:
    """Binary properties travel as hexadecimal. A small BusyBox may lack ``od``."""
    dump = """od -An -v -tx1 "$f" || hexdump -v -e '1/1 "%02x "' "$f\""""
    listed = link.run(
        f'for f in {" ".join(globs)}; do [ -f "$f" ] && echo "$f" $({dump}); done 2>/dev/null'
    )
    rows = (line.partition(" ") for line in listed.stdout.splitlines())
    try:
        return {PurePosixPath(path): bytes.fromhex(digits) for path, _, digits in rows if digits}
    except ValueError:
        return {}


def _regions(properties: dict[PurePosixPath, bytes], path: PurePosixPath) -> list[range]:
    """A ``reg`` property, whose layout is given by the node's parent."""
    address, size = (
        4 * int.from_bytes(properties.get(path.parent.with_name(name), b"\2"), "big")
        for name in ("#address-cells", "#size-cells")
    )
    data = properties[path]
    regions = []
    for at in range(0, len(data), max(address + size, 1)):
        start = int.from_bytes(data[at : at + address], "big")
        length = int.from_bytes(data[at + address : at + address + size], "big")
        regions.append(range(start, start + length))
    return regions


def reserved_memory(board: Board) -> Step:
    if not (pattern := board.stack.reserved_memory):
        return Step("", "this NPU is not known to need reserved memory", applies=False)
    pool = f"{_TREE}/reserved-memory"
    properties = _properties(
        board.link,
        *(f"{pool}/{pattern}/reg", f"{pool}/{pattern}/size", f"{pool}/?*-cells"),
        *(f"{_TREE}/memory*/reg", f"{_TREE}/?*-cells"),
    )
    ours = [path for path in properties if str(path.parent.parent) == pool]
    if not ours:
        return Step.unchecked("", f"the device tree reserves no region named {pattern}")
    name = ours[0].parent.name
    if ours[0].name == "size":
        return Step("", f"{name}, {int.from_bytes(properties[ours[0]], 'big') // MIB} MiB")
    region = _regions(properties, ours[0])[0]
    detail = f"{name}, {(region.stop - region.start) // MIB} MiB at {region.start:#x}"
    paths = [path for path in properties if path.name == "reg" and path not in ours]
    banks = sorted((b for path in paths for b in _regions(properties, path)), key=lambda b: b.start)
    backed = region.start
    for bank in banks:
        backed = bank.stop if backed in bank else backed
    if not banks or backed >= region.stop:
        return Step("", detail)
    finding = Finding(
        "device-unavailable",
        "error",
        "the NPU's reserved memory lies outside the board's RAM",
        "move or shrink the region in the device tree; a vendor's default may assume more RAM",
        f"{detail}; RAM is {', '.join(f'{bank.start:#x}-{bank.stop:#x}' for bank in banks)}",
    )
    return Step("", detail, (finding,))
