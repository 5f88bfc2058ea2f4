"""A router over workers that have step costs, with a clock that the test moves."""

from itertools import count

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.router import TICK_SECONDS
from kvbaton.scheduler.routing.candidates import Need
from kvbaton.scheduler.routing.placement import Choice
from kvbaton.v1.mesh_pb2 import Member
from tests.scheduler.test_placement import Bench, member

# About those of an 8B model on an H100.
COSTS = StepCosts(((1, 0.0052), (128, 0.0064), (256, 0.0078), (1024, 0.0232), (4096, 0.087)), 1e-9, 4.9e-8)
TOKEN_BYTES, FAST, SLOW = 147_456, 25e9, 0.4e9


def worker(name, link=FAST, pages=23_000, **options):
    made = member(name, pages=pages, **{"max_running": 256} | options)
    made.step_costs, made.page_bytes, made.link_speed = COSTS.encode(), 16 * TOKEN_BYTES, link
    made.deployed_role = made.role
    return made


class Timed(Bench):
    def __init__(self, *members, **options):
        super().__init__(
            *(worker(each) if isinstance(each, str) else each for each in members), limit=4096, **options
        )
        self.now, self.results, self.changes = 0.0, {}, []
        self._names = count()
        self.router.tick(0.0)

    def send(self, length, new_tokens=200, *, blocks=(), priority=0, pinned="", **fields):
        """Returns its ticket."""
        need = Need(length, new_tokens, list(blocks), migration=fields.pop("migration", False))
        self.router.add(ticket := Ticket(need, {}, pinned, priority, self.now, next(self._names), **fields))
        self.results.update(self.router.serve(self.now))
        return ticket

    def ask(self, *arguments, **options):
        """A Choice or a Miss, or None if it waits."""
        return self.results.get(self.send(*arguments, **options))

    def end(self, *tickets):
        for ticket in tickets or list(self.results):
            if isinstance(choice := self.results.pop(ticket), Choice):
                self.router.end(ticket, choice, self.now, ticket.need.max_new_tokens)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.changes += self.router.tick(self.now)
            self.results.update(self.router.serve(self.now))

    def report(self, name, **fields):
        """A heartbeat that differs from the last in these fields."""
        (changed := Member()).CopyFrom(self.fleet.workers[name].member)
        changed.MergeFrom(Member(**fields))
        self.fleet.update(changed)
