"""A session's tree of turns, and the rules for changing it. No I/O and no clock."""

from typing import Literal

import grpc
import msgspec

from kvbaton.errors import RequestError

from ..protocol.request import Request

FORMAT = 1
ROOT = "root"
TURNS = 1024
REMEMBERED_TURNS = 128  # that were replaced
SESSION_BYTES = 32 * 2**20
ORPHAN_SECONDS = 600.0  # after which a running turn that no API server has renewed is taken to be dead

Kind = Literal["chat", "text"]


def refusal(code: grpc.StatusCode, name: str, problem: str) -> RequestError:
    return RequestError(code, f"{name} {problem}", field=name)


class Node(msgspec.Struct, array_like=True):
    """One turn in a session's tree."""

    parent: str
    seen: float  # while it runs: when its API server last renewed it
    finished: int = 0  # its place in the order of finishing; 0 while it runs
    size: int = 0
    # Random, and held by the call that will store the turn. A call that resumes the turn replaces it, which shuts out
    # an API server that was only frozen. Earlier releases ignore this field, and drop it when they write.
    writer: str = ""


class Replaced(msgspec.Struct, array_like=True):
    """A turn that `replace_turn` has removed, by itself or with an ancestor."""

    parent: str
    by: str  # the new turn


class Tree(msgspec.Struct):
    """A session's turns. Their content is stored separately, so that a write is small."""

    format: int
    ttl: float
    kind: Kind = "chat"
    turns: dict[str, Node] = {}  # a parent comes before its children
    # The latest ones, for calls that are resumed. Earlier releases ignore this field, and drop it when they write.
    replaced: dict[str, Replaced] = {}

    def place(self, request: Request) -> str:
        """The parent of the request's turn. A turn that it replaces is removed."""
        options = request.options
        if options.replace_turn:
            parent = self._named(request, "replace_turn").parent
            self.remove(options.replace_turn)
            return parent
        if not options.parent_turn:
            finished = [turn for turn, node in self.turns.items() if node.finished]
            return max(finished, key=lambda turn: self.turns[turn].finished, default=ROOT)
        if options.parent_turn != ROOT and not self._named(request, "parent_turn").finished:
            problem = f"{options.parent_turn!r} is still running"
            raise refusal(grpc.StatusCode.FAILED_PRECONDITION, request.name("parent_turn"), problem)
        return options.parent_turn

    def add(self, request: Request, turn: str, parent: str, kind: Kind, size: int, now: float) -> None:
        """`size` is that of the prompt alone, since the output is not known yet."""
        if self.turns and kind != self.kind:
            held = "chat messages" if self.kind == "chat" else "texts or token ids"
            raise request.invalid("session_id", f"names a session of {held}, and all its turns must be such")
        total = size + sum(node.size for node in self.turns.values())
        problem = ""
        if parent != ROOT and parent not in self.turns:
            problem = "no longer has the turn that this one follows"
        elif len(self.turns) >= TURNS:
            problem = f"has {len(self.turns)} turns, which is the limit"
        elif total > SESSION_BYTES:
            problem = f"would hold {total} bytes; the limit is {SESSION_BYTES}"
        if problem:
            name = request.name("session_id")
            raise refusal(grpc.StatusCode.FAILED_PRECONDITION, name, f"names a session that {problem}")
        self.kind = kind
        self.turns[turn] = Node(parent, now)

    def runs(self, turn: str) -> bool:
        return turn in self.turns and not self.turns[turn].finished

    def awaits(self, turn: str, writer: str) -> bool:
        """Whether the turn is this writer's to store."""
        node = self.turns.get(turn)
        return node is not None and (node.writer == writer or not (node.writer or node.finished))

    def finish(self, turn: str, size: int) -> None:
        """A turn that is stored again keeps its place."""
        node, last = self.turns[turn], max(node.finished for node in self.turns.values())
        self.turns[turn] = Node(node.parent, 0, node.finished or last + 1, size)

    def remove(self, turn: str) -> None:
        """Remove a turn and its descendants."""
        gone = {turn}
        for other, node in self.turns.items():
            if node.parent in gone:
                gone.add(other)
        self.turns = {other: node for other, node in self.turns.items() if other not in gone}

    def replace(self, turn: str, by: str) -> None:
        before = self.turns
        self.remove(turn)
        gone = [(old, Replaced(node.parent, by)) for old, node in before.items() if old not in self.turns]
        self.replaced = dict([*self.replaced.items(), *reversed(gone)][-REMEMBERED_TURNS:])

    def forget_orphans(self, now: float) -> None:
        self.turns = {
            turn: node
            for turn, node in self.turns.items()
            if node.finished or now - node.seen < ORPHAN_SECONDS
        }

    def above(self, turn: str) -> list[str]:
        """Its ancestors, the oldest first."""
        path = []
        while (turn := self.turns[turn].parent) != ROOT:
            path.append(turn)
        return path[::-1]

    def _named(self, request: Request, option: str) -> Node:
        turn = getattr(request.options, option)
        if turn not in self.turns:
            raise refusal(
                grpc.StatusCode.NOT_FOUND, request.name(option), f"{turn!r} is not a turn of this session"
            )
        return self.turns[turn]
