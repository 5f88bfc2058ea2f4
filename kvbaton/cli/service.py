"""Runs one service as this process."""

import argparse
import gc
import logging
import os
import signal
import socket
import sys
import threading
from importlib.metadata import entry_points
from typing import NoReturn, TypeVar

from kvbaton.config.flags import load, misspelt_variables
from kvbaton.config.settings import (
    CommonSettings,
    KvStoreSettings,
    PairSettings,
    ScalerSettings,
    SchedulerSettings,
    ServeSettings,
    TokenizerSettings,
    WorkerSettings,
)

from ..errors import StartupError

S = TypeVar("S", bound=CommonSettings)
SERVICES: dict[str, type[CommonSettings]] = {
    "tokenizer": TokenizerSettings,
    "scheduler": SchedulerSettings,
    "kvstore": KvStoreSettings,
    "worker": WorkerSettings,
    "pair": PairSettings,
    "scaler": ScalerSettings,
}
# Names a socket to the `serve` that started this process. A start-up error is written to it,
# and when it closes, `serve` is gone and so must we be.
LIFELINE_VARIABLE = "KVBATON_LIFELINE_FD"


def load_settings(kind: type[S], args: argparse.Namespace) -> S:
    if misspelt := misspelt_variables(os.environ, ServeSettings, *SERVICES.values()):
        raise StartupError(misspelt[0])
    return load(kind, args, os.environ)


def run(name: str, args: argparse.Namespace) -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # the only forks here are compilers, which exec
    import uvloop

    from kvbaton.observability.telemetry import start_logging, start_tracing, stop_tracing

    lifeline, code = _lifeline(), 0
    try:
        settings = load_settings(SERVICES[name], args)
        start_logging(getattr(settings, "id", None) or name, settings.log_level)
        start_tracing(getattr(settings, "role", name), settings)
        signal.signal(signal.SIGINT, lambda *_: _exit(130))  # a stop without a drain
        serve = entry_points(group="kvbaton.services")[name].load()
        gc.freeze()  # a full collection would walk all that is imported, and hold up requests
        uvloop.run(serve(settings))
    except StartupError as error:
        code = 1
        if lifeline:
            lifeline.sendall(str(error).encode(errors="replace"))
        else:
            print(error.line(), file=sys.stderr)
    except Exception:
        code = 1
        logging.getLogger("kvbaton").critical("crashed", exc_info=True)
    stop_tracing()
    _exit(code)


def _exit(code: int) -> NoReturn:
    """Skip the interpreter's clean-up, which would wait for threads that may be inside CUDA or UCX."""
    os._exit(code)


def _lifeline() -> socket.socket | None:
    descriptor = os.environ.pop(LIFELINE_VARIABLE, None)
    if descriptor is None:
        return None
    lifeline = socket.socket(fileno=int(descriptor))
    lifeline.set_inheritable(False)

    def wait() -> None:
        try:
            lifeline.recv(1)
        finally:
            _exit(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()
    return lifeline
