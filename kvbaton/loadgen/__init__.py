"""Loads an OpenAI-compatible endpoint with streaming requests, and measures what the client sees."""

from .goodput import Goodput, Targets, Trial, find_goodput
from .lengths import Lognormal, Uniform
from .report import Report, Spread
from .run import run_load
from .traces import read_trace
from .workload import Request, Workload

__all__ = [
    "Goodput",
    "Lognormal",
    "Report",
    "Request",
    "Spread",
    "Targets",
    "Trial",
    "Uniform",
    "Workload",
    "find_goodput",
    "read_trace",
    "run_load",
]
