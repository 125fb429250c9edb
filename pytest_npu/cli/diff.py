"""``pytest-npu diff A B``."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from pytest_npu.report.compare import ChangeLimits
from pytest_npu.report.diff import diff
from pytest_npu.report.record import RunRecord


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="A", help="the earlier --npu-report FILE.json")
    parser.add_argument("new", type=Path, metavar="B", help="the later one")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--latency-percent",
        type=float,
        default=ChangeLimits.latency_percent,
        metavar="N",
        help="a median may rise by this percentage (default: %(default)g)",
    )
    parser.add_argument(
        "--latency-floor-ms",
        type=float,
        default=ChangeLimits.latency_floor_ms,
        metavar="MS",
        help="or by this much, if that is more (default: %(default)g)",
    )
    parser.add_argument(
        "--score-points",
        type=float,
        default=ChangeLimits.score_points,
        metavar="N",
        help="a score may fall by this many points (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    limits = ChangeLimits(args.latency_percent, args.latency_floor_ms, args.score_points)
    found = diff(RunRecord.load(args.old), RunRecord.load(args.new), limits)
    print(json.dumps(found.to_record(), indent=2) if args.json else found.to_text())
    return int(found.regressed)
