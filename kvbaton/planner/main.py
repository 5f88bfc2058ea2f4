"""`kvbaton plan`, once the CLI has checked its flags."""

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from statistics import fmean

from kvbaton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.loadgen import Targets, Workload, read_trace
from kvbaton.loadgen.goodput import PERCENT
from kvbaton.v1.admin_pb2 import WorkerStatus

from .answer import Answer
from .from_server import profile_of
from .layouts import Goal, Option, Planner, best
from .plot import draw
from .profile import Profile, read_profile
from .text import as_json, latencies, table
from .traffic import sample
from .values import helm_values
from .workers import TP_SIZES, candidates

_TCP_SPEED = 0.4e9  # from GPU to GPU
_TP_CHOICES = 2


def run(args: argparse.Namespace, settings: WorkerSettings, workers: Sequence[WorkerStatus] | None) -> int:
    """`workers` are those of --from-server."""
    checkpoint = open_checkpoint(settings, weights=False)
    if not (checkpoint.generates and checkpoint.native):
        raise StartupError(
            f"{settings.model} cannot be planned: it must generate text, and be of a native family"
        )
    card = read_profile(args.gpu or "h100") if workers is None else profile_of(workers, settings, checkpoint)
    try:
        if args.save_profile:
            args.save_profile.write_bytes(card.encode())
        if args.rate or args.gpus:
            _show(args, _plan(args, settings, checkpoint, card))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StartupError(f"cannot write to {error.filename}: {error.strerror}") from None
    return 0


def _plan(
    args: argparse.Namespace, settings: WorkerSettings, checkpoint: Checkpoint, card: Profile
) -> Answer:
    lengths = {name: given for name in ("input_tokens", "output_tokens") if (given := getattr(args, name))}
    trace = args.trace and read_trace(args.trace)
    workload = Workload(trace=trace, requests=args.requests, seed=args.seed, **lengths)
    usual = sample(workload, checkpoint.context_length)
    length = round(fmean(each.input_tokens + each.output_tokens for each in usual.requests))
    if length > checkpoint.context_length:
        raise StartupError(
            f"requests of {length:,} tokens do not fit a context of {checkpoint.context_length:,}"
        )
    targets, goal = Targets(args.ttft_ms, args.tpot_ms), Goal(args.rate, args.gpus)
    link = _link(args, card)
    sizes = (args.tp,) if args.tp else tuple(tp for tp in TP_SIZES if tp <= (args.gpus or tp))
    options: list[Option] = []
    workers = candidates(settings, checkpoint, card, sizes, length)
    with ProcessPoolExecutor(min(2 * _TP_CHOICES, os.cpu_count() or 1), get_context("spawn")) as processes:
        while not best(options, goal):  # workers with more ranks may still meet the targets
            searches = []
            for sized in islice(workers, _TP_CHOICES):
                print(f"simulating workers with a tp size of {sized.spec.tp}", file=sys.stderr)
                planner = Planner(sized, workload, targets, link[0], args.trial_seconds)
                searches += [processes.submit(each, goal) for each in (planner.unified, planner.split)]
            if not searches:
                break
            options += [option for each in searches for option in each.result()]
    return Answer(settings, card, usual, targets, goal, *link, options, best(options, goal))


def _link(args: argparse.Namespace, card: Profile) -> tuple[float, str]:
    if args.link_gb_per_s:
        return args.link_gb_per_s * 1e9, "given"
    if card.link_speed:
        return card.link_speed, "measured" if args.from_server else "given by the profile"
    return _TCP_SPEED, "assumed: TCP; see --link-gb-per-s"


def _show(args: argparse.Namespace, answer: Answer) -> None:
    print(as_json(answer) if args.json else table(answer))
    if args.plot:
        draw(answer, args.plot)
    if not answer.best:
        slowest = answer.options[0].found.trials[0]
        raise StartupError(
            f"no layout meets the targets: at {slowest.rate:.2g} requests/s on the first, {slowest.attainment:.1%} "
            f"of requests meet them and {PERCENT}% must; {slowest.refused / slowest.requests:.0%} are refused, "
            f"and the others have {latencies(slowest)}"
        )
    if args.values:
        args.values.write_text(helm_values(answer, answer.best))
