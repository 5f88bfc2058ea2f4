"""Simulate the mesh under faults. Each run follows from its seed, its number of requests and the code."""

import argparse
import os
import sys
import time
from collections import Counter

from . import bugs
from .run import simulate_all


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.simulation",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the next has the next")
    parser.add_argument("--runs", type=positive, default=100, help="each with a fleet of its own")
    parser.add_argument("--requests", type=positive, default=500, help="in each run")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count(), help="runs at once")
    parser.add_argument("--bug", choices=bugs.BUGS, help="plant this bug; finding it may take 100 runs")
    parser.add_argument("--tenants", action="store_true", help="divide the requests between two tenants")
    parser.add_argument("--verbose", action="store_true", help="show the faults and every service's log")
    args = parser.parse_args()
    seeds, began = range(args.seed, args.seed + args.runs), time.monotonic()
    counts, failed = Counter(), []
    for result in simulate_all(
        seeds, args.requests, jobs=args.jobs, bug=args.bug, tenants=args.tenants, verbose=args.verbose
    ):
        counts += result.counts
        if (done := result.seed - args.seed + 1) % 100 == 0:
            print(f"{done} runs, {counts['requests']:,} requests", file=sys.stderr)
        if result.violation:
            failed.append(result.seed)
            print(f"seed {result.seed} fails {result.violation}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name}")
    print(f"{len(failed)} of {args.runs} runs failed, in {time.monotonic() - began:.0f} s")
    if failed:
        flags = f"--seed {failed[0]} --runs 1 --requests {args.requests}" + f" --bug {args.bug}" * bool(
            args.bug
        )
        print(f"To see the first again: {parser.prog} {flags}{' --tenants' * args.tenants} --verbose")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
