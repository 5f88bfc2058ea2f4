"""One request on its way through the simulation."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS
from kvbaton.loadgen.workload import Request
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.routing.placement import Choice


@dataclass(eq=False, slots=True)
class Job:
    number: int
    request: Request
    sent: float
    keys: list[int] = field(default_factory=list)  # one for each INDEX_TOKENS that other prompts may share
    ticket: "Ticket[Job]" = None
    choice: Choice = None
    first_token: float = math.inf
    on_decode: int = 0  # of a handoff: the tokens that the decode worker has, or that are on their way
    transferred: float = 0.0  # when those will have arrived


def block_hashes(request: Request) -> list[int]:
    """Stand-ins for the API server's hashes, from a trace's blocks. The unique rest of a prompt gets none."""
    size = request.block_tokens
    chain = list(accumulate(request.blocks, lambda before, block: hash((before, block)), initial=0))
    shared = min(len(request.blocks) * size, request.input_tokens - 1)
    return [chain[(end - 1) // size + 1] + end for end in range(BLOCK_TOKENS, shared + 1, BLOCK_TOKENS)]
