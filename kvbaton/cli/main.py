"""Serve language models with prefill and decode disaggregated."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from kvbaton.config.flags import add_flags
from kvbaton.config.settings import ServeSettings

from ..errors import StartupError
from . import admin, bench, chat, check, doctor, live, plan, replay, serve, service
from .unknown_flags import explain


class Parser(argparse.ArgumentParser):
    """Reports errors without the usage text, and says what to use in place of each unknown flag."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, "".join(f"{self.prog}: error: {line}\n" for line in message.splitlines()))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse calls this on the parser of the chosen command, which alone knows that command's flags."""
        parsed, rest = super().parse_known_args(args, namespace)
        # Values are left out, because one may be a key.
        if flags := [match[0] for each in rest if (match := re.match(r"--?[A-Za-z][\w-]*(?=$|[=.])", each))]:
            known = [name for each in self._actions for name in each.option_strings or [str(each.metavar)]]
            self.error("\n".join(explain(flag, known) for flag in dict.fromkeys(flags)))
        return parsed, rest


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="kvbaton", description=__doc__)
    parser.add_argument("--version", action="version", version=f"kvbaton {version('kvbaton')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, summary: str | None, run: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        # Abbreviated flags would break whenever a new flag starts the same.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    add_flags(command("serve", serve.__doc__, serve.run), ServeSettings)
    for module in (check, doctor, plan, chat, bench, replay):
        module.add_arguments(command(module.__name__.rpartition(".")[2], module.__doc__, module.run))
    admin.add_commands(command)
    live.add_commands(command)
    for name, settings in service.SERVICES.items():
        add_flags(command(name, f"Run one {name} service.", partial(service.run, name)), settings)
    return parser


def main() -> NoReturn:
    args = build_parser().parse_args()
    try:
        code = args.run(args)
        sys.stdout.flush()
    except StartupError as error:
        print(error.line(), file=sys.stderr)
        code = 1
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes, and fails again
        code = 141
    sys.exit(code)
