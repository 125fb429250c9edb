"""How often the default parity check is right, beside two fixed rules, on simulated boards.

    python -m benchmarks.parity [--models FOLDER]... [--only WORD]... [--results FILE]

Each case is appended to the results as it ends, and a rerun does only the rest. To show that a
change moved nothing, record results before it, and give them to a run after it as --compare FILE.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.parity_cases import BLAME_BOARDS, SEEDS, cases, quantized_models, run
from fixtures.parity import sim_board

ROOT = Path(__file__).parent.parent
FOLDERS = (ROOT / "fixtures" / "models", ROOT.parent / "shared" / "models")
FAULTS = ("frozen-output", "zero-output", "bad-op", "damaged")


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    # A run that was killed may have left half a line.
    return {row["key"]: row for row in (json.loads(x) for x in lines if x.endswith("}"))}


def measure(todo, results):
    results.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        artifacts, boards = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for number, case in enumerate(todo, 1):
            if case.board not in boards:
                boards[case.board] = stack.enter_context(sim_board(case.board, artifacts / "a"))
            row = run(case, boards[case.board])
            row |= {"key": case.key, "model": case.path.stem, "board": case.board}
            with results.open("a") as file:
                file.write(f"\n{json.dumps(row | {'kind': case.kind})}")
            print(
                f"{number}/{len(todo)} {case.key}: {row.get('status', 'does not apply')}",
                flush=True,
            )


def tally(rows, test):
    return f"{sum(map(bool, map(test, rows)))} of {len(rows)}"


def table(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows) + "\n"


def report(rows):
    def of(kind, among=rows):
        return [row for row in among if row["kind"] == kind]

    def caught(row):
        return row["status"] == "failed"

    def alarm(row):
        return row["status"] != "passed"

    fixed = (lambda row: row["steps_fail"], lambda row: row["cosine_fail"])
    lines = [["Healthy: false alarms", *(tally(of("healthy"), t) for t in (alarm, *fixed))]]
    lines += [[f"`{k}`: caught", *(tally(of(k), t) for t in (caught, *fixed))] for k in FAULTS]
    print(table(["Case", "Default", "6 steps", "Cosine 0.99"], lines))

    lines = []
    for model in dict.fromkeys(row["model"] for row in rows):
        own = [row for row in rows if row["model"] == model]
        nearest = max((row["limit_used"] for row in of("healthy", own)), default=0)
        others = [row for row in own if row["kind"] not in ("healthy", "bad-op")]
        figures = [tally(of("healthy", own), alarm), f"{nearest:.0%}"]
        lines.append(
            [f"`{model}`", *figures, *(tally(r, caught) for r in (of("bad-op", own), others))]
        )
    print(
        table(["Model", "False alarms", "Most of a limit used", "`bad-op`", "Other faults"], lines)
    )

    lines = []
    for board in BLAME_BOARDS:
        blamed = [row for row in rows if row["board"] == board and "named" in row]
        figures = (tally(blamed, lambda r, k=k: r[k]) for k in ("named", "in_budget", "reproduces"))
        lines.append([f"`{board}`", *figures, max((row["loads"] for row in blamed), default=0)])
    print(table(["Board", "Named", "Within budget", "Reproduced", "Most loads"], lines))

    for kind, test in (("healthy", "passed"), ("bad-op", "failed")):
        deep = [row for row in of(kind) if "deep" in row]
        print(f"deep=True, {kind}: {tally(deep, lambda r, t=test: r['deep'] == t)} {test}")
    print(
        f"Healthy, and passed as built-up rounding: {tally(of('healthy'), lambda r: r['built_up'])}"
    )
    for row in rows:
        right = not alarm(row) if row["kind"] == "healthy" else caught(row)
        if not (right and row.get("named", True) and row.get("reproduces", True)):
            print("Wrong:", json.dumps(row))


def differences(rows, earlier):
    """A line for each figure that is not exactly the earlier one, and for each case that is new."""
    for row in rows:
        before = earlier.get(row["key"])
        if before is None:
            yield f"{row['key']}: not among the earlier results"
        for name in sorted(row.keys() | before.keys()) if before else ():
            if row.get(name) != before.get(name):
                yield f"{row['key']}: {name} was {before.get(name)}, and is {row.get(name)}"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--models", action="append", type=Path, help="a folder of models")
    parser.add_argument("--only", action="append", default=[], help="a part of the case's name")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "parity.jsonl")
    parser.add_argument("--report", action="store_true", help="run nothing more")
    parser.add_argument("--compare", type=Path, help="earlier results; exit with 1 if any differ")
    args = parser.parse_args()
    if args.compare and not read(args.compare):
        parser.error(f"{args.compare} holds no results")
    paths = quantized_models(args.models or FOLDERS)
    wanted = [case for path in paths for case in cases(path, args.seeds)]
    wanted = [case for case in wanted if all(word in case.key for word in args.only)]
    if not args.report:
        done = read(args.results)
        measure([case for case in wanted if case.key not in done], args.results)
    done = read(args.results)
    rows = [done[case.key] for case in wanted if case.key in done]
    applied = [row for row in rows if row["applies"]]
    print(f"\n{len(rows)} of {len(wanted)} cases have run; the NPU has a part in {len(applied)}.\n")
    report(applied)
    if args.compare:
        lines = list(differences(rows, read(args.compare)))
        print(
            "",
            *lines,
            f"Differences from {args.compare}: {len(lines)} in {len(rows)} cases",
            sep="\n",
        )
        raise SystemExit(1 if lines or not rows else 0)


if __name__ == "__main__":
    main()
