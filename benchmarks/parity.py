"""How often the default parity check is right, on simulated boards.

    python -m benchmarks.parity [--quick | --full] [--models FOLDER]... [--only WORD]...

The cases come in a fixed order, in which any start is balanced, and the run stops when its
processor time is spent. Each case is appended to the results as it ends, and a rerun does only the
rest. A change to the package starts a new file of results, unless --results names one.
"""

import argparse
import hashlib
import json
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import cpu_seconds
from benchmarks.parity_cases import (
    FAULTS,
    FOLDERS,
    HEALTHY,
    PARTS,
    ROOT,
    SETUPS,
    in_order,
    load,
    macs,
    plain_models,
)
from benchmarks.parity_run import run
from fixtures.parity import sim_board
from pytest_npu.errors import NpuError

MINUTES, QUICK_MINUTES, QUICK_MACS = 25, 2, 50e6


def default_results():
    sources = sorted((ROOT / "pytest_npu").rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return ROOT / "build" / f"parity-{digest[:8]}.jsonl"


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    # A run that was killed may have left half a line.
    return {row["key"]: row for row in (json.loads(x) for x in lines if x.endswith("}"))}


def measure(wanted, results, seconds):
    results.parent.mkdir(parents=True, exist_ok=True)
    done = read(results)
    spent = sum(done[case.key]["seconds"] for case in wanted if case.key in done)
    with ExitStack() as stack:
        artifacts, boards = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for case in (case for case in wanted if case.key not in done):
            if spent >= seconds:
                break
            started = cpu_seconds()
            if case.board not in boards:
                boards[case.board] = stack.enter_context(sim_board(case.board, artifacts / "a"))
            try:
                row = run(case, boards[case.board])
            except (NpuError, RuntimeError, ValueError) as error:
                row = {"status": "error", "summary": str(error)[:500]}
            row |= {"key": case.key, "model": case.path.stem, "part": case.part}
            row |= {"name": case.name, "setup": case.setup}
            row["seconds"] = round(max(0, cpu_seconds() - started), 2)
            spent += row["seconds"]
            with results.open("a") as file:
                file.write(f"\n{json.dumps(row)}")
            print(f"{spent:.0f} s  {case.key}: {row['status']}", flush=True)


def right(row):
    return row["status"] == ("passed" if row["name"] in HEALTHY else "failed")


def tally(rows, test=right):
    return f"{sum(map(bool, map(test, rows)))} of {len(rows)}" if rows else ""


def table(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows) + "\n"


def where(rows, **wanted):
    return [row for row in rows if wanted.items() <= row.items()]


def report_part(rows):
    setups = [setup for setup in SETUPS if where(rows, setup=setup)]
    lines = [
        [f"`{name}`", *(tally(where(rows, name=name, setup=setup)) for setup in setups)]
        for name in FAULTS
    ]
    print(table(["Caught", *setups], lines))
    lines = []
    for name in HEALTHY:
        for setup in setups:
            if own := where(rows, name=name, setup=setup):
                counts = Counter(row["status"] for row in own)
                most = max(row.get("limit_used") or 0 for row in own)
                figures = len(own), counts["failed"] + counts["error"], counts["inconclusive"]
                lines.append([f"`{name}`", setup, *figures, f"{most:.0%}"])
    header = ["Healthy", "Set-up", "Runs", "False alarms", "Inconclusive", "Most of a limit used"]
    print(table(header, lines))


def report(rows):
    for why, number in Counter(row["why"] for row in where(rows, status="left out")).items():
        print(f"Left out, since {why}: {number}")
    rows = [row for row in rows if row["status"] != "left out"]
    for part in PARTS:
        if own := where(rows, part=part):
            print(f"\n### The {part} models\n")
            report_part(own)
    healthy = [row for row in rows if row["name"] in HEALTHY]
    faulty = [row for row in rows if row["name"] not in HEALTHY]
    lines = []
    for model in dict.fromkeys(row["model"] for row in rows):
        own = where(rows, model=model)
        figures = (tally(where(among, model=model)) for among in (healthy, faulty))
        lines.append(
            [f"`{model}`", own[0]["part"], *figures, round(sum(r["seconds"] for r in own))]
        )
    print(table(["Model", "Part", "Healthy and passed", "Caught", "Seconds"], lines))
    for rule, key in (("6 steps", "steps_fail"), ("a cosine of 0.99", "cosine_fail")):
        alarms, caught = (tally(among, lambda r, k=key: r.get(k)) for among in (healthy, faulty))
        print(
            f"A fixed rule of {rule}, on the same outputs: false alarms {alarms}, caught {caught}"
        )
    if blamed := [row for row in rows if "named" in row]:
        keys = ("named", "in_budget", "reproduces")
        print("blame():", ", ".join(f"{k} {tally(blamed, lambda r, k=k: r[k])}" for k in keys))
    for row in rows:
        if not (right(row) and row.get("named", True) and row.get("reproduces", True)):
            print(
                f"Wrong: {row['key']}: {row['status']}, {row['summary']}", *row.get("caveats", ())
            )


def differences(rows, earlier):
    """A line for each figure that is not exactly the earlier one, among the cases that both ran."""
    for row in rows:
        before = earlier.get(row["key"], row)
        for name in sorted((row.keys() | before.keys()) - {"seconds"}):
            if row.get(name) != before.get(name):
                yield f"{row['key']}: {name} was {before.get(name)}, and is {row.get(name)}"


def main(words=None):
    parser = argparse.ArgumentParser(usage=__doc__)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="the small tuning models, briefly")
    size.add_argument("--full", action="store_true", help="every fault in every layer, for days")
    parser.add_argument("--minutes", type=float, help=f"of processor time; default {MINUTES}")
    parser.add_argument("--models", action="append", type=Path, help="a folder of models")
    parser.add_argument("--only", action="append", default=[], help="a part of the case's name")
    parser.add_argument("--results", type=Path, default=default_results())
    parser.add_argument("--report", action="store_true", help="run nothing more")
    parser.add_argument("--compare", type=Path, help="earlier results; exit with 1 if any differ")
    args = parser.parse_args(words)
    wanted = in_order(plain_models(args.models or FOLDERS), full=args.full)
    wanted = [case for case in wanted if all(word in case.key for word in args.only)]
    if args.quick:
        small = {path for path in {case.path for case in wanted} if macs(load(path)) < QUICK_MACS}
        wanted = [c for c in wanted if c.path in small and c.part == PARTS[0]]
    if not wanted:
        parser.error("no case is left to run; check --models and --only")
    earlier = read(args.compare) if args.compare else {}
    if args.compare and not any(case.key in earlier for case in wanted):
        parser.error(f"{args.compare} holds none of these cases")
    minutes = float("inf") if args.full else QUICK_MINUTES if args.quick else MINUTES
    if not args.report:
        print(f"Results go to {args.results}")
        measure(wanted, args.results, 60 * (args.minutes or minutes))
    done = read(args.results)
    rows = [done[case.key] for case in wanted if case.key in done]
    print(f"\n{len(rows)} cases took {sum(r['seconds'] for r in rows):.0f} s of processor time.")
    report(rows)
    lines = list(differences(rows, earlier))
    if args.compare:
        both = sum(row["key"] in earlier for row in rows)
        print(*lines, f"Differences from {args.compare}: {len(lines)} in {both} cases", sep="\n")
        return int(bool(lines) or not both)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
