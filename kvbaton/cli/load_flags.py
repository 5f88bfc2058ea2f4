"""The flags that `kvbaton bench` and `kvbaton plan` share."""

import argparse
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import StartupError

if TYPE_CHECKING:
    from ..loadgen.lengths import Lengths


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _lengths(text: str) -> "Lengths":
    from ..loadgen.lengths import parse_lengths

    try:
        return parse_lengths(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no length: {error}") from None


def add_length_flags(add: Callable[..., object]) -> None:
    for flag, text in (
        ("--input-tokens", "length of each prompt; for text, in words of about one token"),
        ("--output-tokens", "length of each answer"),
    ):
        forms = "N, uniform:LEAST:MOST or lognormal:MEDIAN:SIGMA"
        add(flag, type=_lengths, metavar="LENGTH", help=f"{text}: {forms} (default: 128)")
    add(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay a Mooncake or WEKA trace: a file, archive or folder",
    )


def add_target_flags(add: Callable[..., object]) -> None:
    add("--ttft-ms", type=positive(float), metavar="MS", help="target for the time to the first token")
    add("--tpot-ms", type=positive(float), metavar="MS", help="target for a request's mean time a token")


def check_load_flags(args: argparse.Namespace) -> None:
    if args.trace and (args.input_tokens or args.output_tokens):
        raise StartupError("a trace has its own lengths: leave out --input-tokens and --output-tokens")
    if args.trial_seconds and args.requests:
        raise StartupError("with --requests every trial sends the same number: leave out --trial-seconds")
    if args.tpot_ms and args.output_tokens == 1:
        raise StartupError("--tpot-ms needs answers of at least two tokens")
    if args.plot:
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StartupError(f"--plot must end in .png, .svg or .pdf, not {args.plot}")
        check_writable("--plot", args.plot)
        if not find_spec("matplotlib"):
            raise StartupError("--plot needs matplotlib: pip install matplotlib")


def check_writable(flag: str, path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise StartupError(f"{flag} cannot write to {path}")
