"""Chat with a running server, or ask it one thing."""

import argparse
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ..errors import RequestError, StartupError
from .connect import add_connection_flags, connect

if TYPE_CHECKING:
    from ..client import Client

History = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="answer this and exit; `-` reads stdin")
    parser.add_argument("--system", metavar="TEXT", help="system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: as many as fit")
    parser.add_argument("--temperature", type=float, metavar="X", help="default: the model's")
    parser.add_argument("--seed", type=int, metavar="N", help="default: random")
    add_connection_flags(parser)


def run(args: argparse.Namespace) -> int:
    opening = [{"role": "system", "content": args.system}] if args.system else []
    if args.max_tokens is not None and not 1 <= args.max_tokens < 2**31:
        raise StartupError(f"--max-tokens must be from 1 to {2**31 - 1}, not {args.max_tokens}")
    with connect(args) as client:
        if args.prompt:
            question = sys.stdin.read() if args.prompt == ["-"] else " ".join(args.prompt)
            if not question.strip():
                raise StartupError("the prompt is empty")
            _answer(client, [*opening, {"role": "user", "content": question}], args)
        else:
            _converse(client, opening, args)
    return 0


def _converse(client: "Client", opening: History, args: argparse.Namespace) -> None:
    model = client.model_info(timeout=10).model
    if terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        print(f"{model}. /clear forgets the chat, Ctrl-C stops an answer, /exit or Ctrl-D leaves.")
    history = opening
    while True:
        try:
            line = input("> " if terminal else "").strip()
        except EOFError:
            print(end="\n" if terminal else "")
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(client, asked, args)}]
            except (KeyboardInterrupt, RequestError) as error:
                if not terminal:  # a script would go on with a turn missing
                    raise
                print(f"[{str(error) or 'stopped'}; that turn is forgotten]", file=sys.stderr)


def _answer(client: "Client", messages: History, args: argparse.Namespace) -> str:
    """Print the answer as it comes, and return it."""
    messages = [message | {"content": _repair(message["content"])} for message in messages]
    seed = None if args.seed is None else args.seed % 2**64
    pieces = client.stream(messages, max_tokens=args.max_tokens, temperature=args.temperature, seed=seed)
    text = ""
    try:
        with closing(pieces):
            for piece in pieces:
                text += piece.text
                print(piece.text, end="", flush=True)
    finally:
        if text:
            print()
    if piece.finish_reason == "length" and args.max_tokens is None:
        print("[the context is full]", file=sys.stderr)
    return text


def _repair(text: str) -> str:
    """Python keeps input that is not UTF-8 as lone surrogates, which cannot be sent."""
    return text.encode(errors="surrogateescape").decode("utf-8-sig", errors="replace")
