"""Simulate the mesh under faults. A seed that fails runs the same way again with --seed N --runs 1."""

import argparse
import os
import sys
import time
from collections import Counter

from . import bugs
from .run import simulate_all


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the next has the next")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--requests", type=int, default=500, help="in each run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--bug", choices=bugs.BUGS, help="plant this bug, to see it found")
    parser.add_argument("--verbose", action="store_true", help="show the faults and every service's log")
    args = parser.parse_args()
    seeds, began = range(args.seed, args.seed + args.runs), time.monotonic()
    counts, failed = Counter(), []
    for result in simulate_all(seeds, args.requests, jobs=args.jobs, bug=args.bug, verbose=args.verbose):
        counts += result.counts
        if (done := result.seed - args.seed + 1) % 100 == 0:
            print(f"{done} runs, {counts['requests']:,} requests", file=sys.stderr)
        if result.violation:
            failed.append(result.seed)
            print(f"seed {result.seed} fails {result.violation}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name}")
    print(f"{len(failed)} of {args.runs} runs failed, in {time.monotonic() - began:.0f} s")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
