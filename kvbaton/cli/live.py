"""The commands that change what a running mesh has loaded. Each returns when every worker has done it."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from ..errors import StartupError
from .connect import add_connection_flags, connect

_SOURCE = "a folder that the workers can read, or hf://owner/name; within the server's --load-roots"


def add_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    def add(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        parser = command(run.__name__.replace("_", "-"), run.__doc__, run)
        add_connection_flags(parser)
        return parser

    parser = add(load_adapter)
    parser.add_argument("name", metavar="NAME", help="what requests give as their model")
    parser.add_argument("source", metavar="SOURCE", help=_SOURCE)
    add(unload_adapter).add_argument("name", metavar="NAME")
    parser = add(update_weights)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help=f"{_SOURCE}. Or a .safetensors file here, which is sent; or `original`",
    )
    parser.add_argument("--version", default="", help="default: the number of updates so far")
    parser = add(read_weight)
    parser.add_argument("name", metavar="NAME", help="as in the checkpoint")
    parser.add_argument("--output", type=Path, metavar="FILE", help="save it as safetensors")
    parser.add_argument("--worker", default="", help="default: any")
    add(pause_generation)
    add(continue_generation)
    for parser in (add(release_memory), add(resume_memory)):
        parser.add_argument(
            "tags", nargs="*", metavar="TAG", help="weights, kv_cache or cuda_graph; default: all"
        )
        parser.add_argument("--worker", default="", help="default: all")


def load_adapter(args: argparse.Namespace) -> int:
    """Load a PEFT LoRA adapter on every worker."""
    with connect(args) as client:
        client.load_adapter(args.name, _located(args.source))
    print(f"{args.name} is loaded")
    return 0


def unload_adapter(args: argparse.Namespace) -> int:
    """Wait for an adapter's requests, and remove it."""
    with connect(args) as client:
        client.unload_adapter(args.name)
    print(f"{args.name} is unloaded")
    return 0


def update_weights(args: argparse.Namespace) -> int:
    """Give every worker new weights."""
    with connect(args) as client:
        if args.source.lower().endswith(".safetensors"):
            from safetensors import SafetensorError
            from safetensors.torch import load_file

            from ..trainer import send_weights

            try:
                tensors = load_file(args.source)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {args.source}: {error}") from None
            version = send_weights(client, tensors, version=args.version)
        else:
            version = client.load_weights(_located(args.source), version=args.version)
    print(f"the weights have version {version}")
    return 0


def read_weight(args: argparse.Namespace) -> int:
    """Read one weight back from a worker."""
    from safetensors.torch import save

    from .. import trainer

    with connect(args) as client:
        tensor = trainer.read_weight(client, args.name, worker=args.worker)
    if args.output:
        try:
            args.output.write_bytes(save({args.name: tensor}))
        except OSError as error:
            raise StartupError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"{args.name}: {list(tensor.shape)} of {str(tensor.dtype).removeprefix('torch.')}\n{tensor}")
    return 0


def pause_generation(args: argparse.Namespace) -> int:
    """Stop all generation. Streams stay open, and new requests queue."""
    with connect(args) as client:
        client.pause_generation()
    print("generation is paused")
    return 0


def continue_generation(args: argparse.Namespace) -> int:
    """Resume generation after a pause."""
    with connect(args) as client:
        client.continue_generation()
    print("generation goes on")
    return 0


def release_memory(args: argparse.Namespace) -> int:
    """Free the workers' GPU memory (sleep)."""
    with connect(args) as client:
        client.release_memory(*map(str.lower, args.tags), worker=args.worker)
    print("the memory is released")
    return 0


def resume_memory(args: argparse.Namespace) -> int:
    """Take released memory back (wake)."""
    with connect(args) as client:
        client.resume_memory(*map(str.lower, args.tags), worker=args.worker)
    print("the memory is resumed")
    return 0


def _located(source: str) -> str:
    return (
        source
        if source == "original" or source.startswith("hf://")
        else os.path.abspath(os.path.expanduser(source))
    )
