"""Sessions, kept in the metadata store so that they outlive any process and are shared by all API servers."""

import hashlib
import logging
import re
import secrets
import time
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import grpc
import msgspec

from kvbaton.cluster.records_client import Records
from kvbaton.errors import RequestError, brief
from kvbaton.rpc.lifecycle import spawn

from ..protocol.request import Chat, Request, invalid
from ..protocol.resume import cannot_resume
from ..protocol.tenant import EVERYONE, Tenant
from .link import Abort, Edit, SessionLink
from .record import decode_history, encode_addition
from .turns import ROOT, Kind, Tree

log = logging.getLogger(__name__)
_SESSION_ID = re.compile("[0-9a-f]{32}")
_TURN_ID = re.compile("[0-9a-f]{24}")
TURN_ID_BYTES = 12
Admit = Callable[[int], None]  # gets a history's size before it is read, and may raise


def check_session_options(request: Request) -> None:
    """Call it for requests without a session too."""
    options = request.options
    if options.session_id:
        _check_id(options.session_id, request.name("session_id"))
    for name, turn in (("parent_turn", options.parent_turn), ("replace_turn", options.replace_turn)):
        if turn and not options.session_id:
            raise request.invalid(name, f"needs {request.name('session_id')}")
        if turn and not _TURN_ID.fullmatch(turn) and (name, turn) != ("parent_turn", ROOT):
            raise request.invalid(name, f"must be the turn_id of an answer, not {brief(turn)}")
    if options.parent_turn and options.replace_turn:
        raise request.invalid("replace_turn", f"cannot go with {request.name('parent_turn')}")


def _check_id(session_id: str, name: str) -> None:
    if not _SESSION_ID.fullmatch(session_id):
        raise invalid(name, "must be the id that opening a session gave: 32 hexadecimal digits")


class Earlier(NamedTuple):
    """The ids of the turns that a resumed call may have begun or finished before it was cut off."""

    of_request: Sequence[str]  # one for each sample
    of_call: Set[str]


class Turn:
    """A new turn. `messages` or `tokens` is the history before it."""

    def __init__(
        self, session: SessionLink, request: Request, size: int, turn_id: str, earlier: Earlier | None
    ) -> None:
        self.id = turn_id or secrets.token_hex(TURN_ID_BYTES)
        self.messages: list[dict[str, Any]] = []
        self.tokens: list[int] = []
        self._session = session
        self._request = request
        self._size = size
        self._earlier = earlier
        self._writer = secrets.token_hex(4)
        self._abort: Abort | None = None
        self._kind: Kind = "chat" if isinstance(request.prompt, Chat) else "text"
        self._parent = ROOT
        self._replaces = bool(request.options.replace_turn)
        self._written = False  # the record has it as a running turn, or may have

    async def finish(
        self, *, messages: list[dict[str, Any]] | None = None, tokens: list[int] | None = None
    ) -> None:
        """Store the turn's own prompt and output, unless it was removed meanwhile."""
        data = encode_addition(messages or [], tokens or [])

        def store(tree: Tree) -> dict[str, bytes] | None:
            if tree.awaits(self.id, self._writer):
                tree.finish(self.id, len(data))
                return {self.id: data}
            if tree.runs(self.id):
                raise RequestError(grpc.StatusCode.ABORTED, "another call has resumed this turn")
            return None

        self._stop_watching()
        await self._change_unless_closed(store)
        self._written = False

    def drop(self) -> None:
        """Remove the turn in the background, unless it has finished."""
        self._stop_watching()
        if self._written:
            self._written = False
            spawn(self._remove())

    def sibling(self, turn_id: str = "") -> "Turn":
        """A turn for another sample of the same prompt. Begin it after this one."""
        other = Turn(self._session, self._request, self._size, turn_id, self._earlier)
        other.messages, other.tokens, other._parent, other._replaces = (
            self.messages,
            self.tokens,
            self._parent,
            False,
        )
        return other

    async def plan(self, admit: Admit) -> None:
        """Find its parent and read the history up to there. Nothing is changed."""
        name = self._request.name("session_id")
        tree = await self._session.change(lambda _: None, name)
        self._parent = self._place(tree)
        self._add(tree)
        above = tree.above(self.id)
        admit(sum(tree.turns[turn].size for turn in above))
        self.messages, self.tokens = decode_history(await self._session.additions(above, name))

    async def begin(self, abort: Abort) -> None:
        """`abort` is called if the turn is removed while it runs. End the turn with `finish` or `drop`."""

        def add(tree: Tree) -> dict[str, bytes] | None:
            if node := tree.turns.get(self.id):
                if node.writer == self._writer or not self._earlier:
                    return None
                node.seen = time.time()
            elif self._replaces:  # the limits count what will be left
                left = msgspec.structs.replace(tree)
                left.place(self._request)
                self._add(left)
                tree.turns[self.id] = left.turns[self.id]
            else:
                self._add(tree)
            tree.turns[self.id].writer, self._written = self._writer, True
            return {}

        try:
            tree = await self._session.change(add, self._request.name("session_id"))
        except BaseException:
            self.drop()
            raise
        self._abort = abort
        self._session.watch(self.id, abort, tree.ttl)

    async def remove_replaced(self) -> None:
        """Remove the turn that it replaces. Call this once it has output, so that a refused request deletes nothing."""

        def remove(tree: Tree) -> dict[str, bytes] | None:
            if not tree.runs(self.id) or self._request.options.replace_turn not in tree.turns:
                return None
            tree.replace(self._request.options.replace_turn, by=self.id)
            tree.kind = self._kind
            return {}

        if self._replaces:
            await self._change_unless_closed(remove)
            self._replaces = False

    def _place(self, tree: Tree) -> str:
        """A resumed turn follows the turn that it followed before, whatever has finished since."""
        if not self._earlier:
            return tree.place(self._request)
        if not tree.replaced.keys().isdisjoint(self._earlier.of_request):
            raise cannot_resume("its turn has been replaced")
        parents = [tree.turns[turn].parent for turn in self._earlier.of_request if turn in tree.turns]
        if (old := tree.replaced.get(self._request.options.replace_turn)) and old.by == self.id:
            parents.append(old.parent)  # it has replaced that turn, and was dropped when its client left
        for turn in tree.turns.keys() & self._earlier.of_call:
            tree.remove(turn)
        self._replaces = self._request.options.replace_turn in tree.turns
        return parents[0] if parents and not self._replaces else tree.place(self._request)

    def _stop_watching(self) -> None:
        """The call that has resumed the turn may be in this process too."""
        if self._session.running.get(self.id) is self._abort:
            self._session.running.pop(self.id, None)
        self._abort = None

    async def _change_unless_closed(self, edit: Edit) -> None:
        try:
            await self._session.change(edit, self._request.name("session_id"))
        except RequestError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise

    def _add(self, tree: Tree) -> None:
        tree.add(self._request, self.id, self._parent, self._kind, self._size, time.time())

    async def _remove(self) -> None:
        def remove(tree: Tree) -> dict[str, bytes] | None:
            if not (tree.runs(self.id) and tree.awaits(self.id, self._writer)):
                return None
            tree.remove(self.id)
            return {}

        try:
            await self._session.change(remove)
        except grpc.aio.UsageError:  # the process is shutting down; the turn is forgotten as an orphan
            pass
        except RequestError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                log.warning("an unfinished turn stays in its session for now: %s", error.message)


class Sessions:
    """Opens and closes sessions, and plans their new turns."""

    def __init__(self, records: Records, scope: str, ttl: float) -> None:
        self._records = records
        self._scope = scope
        self._ttl = ttl
        self._in_use: weakref.WeakValueDictionary[str, SessionLink] = weakref.WeakValueDictionary()

    async def open(self, ttl: float | None, tenant: Tenant = EVERYONE) -> tuple[str, float]:
        ttl = self._ttl if ttl is None else ttl
        if not 0 < ttl <= self._ttl:
            raise invalid("ttl_seconds", f"must be above 0 and at most {self._ttl:g}, not {brief(ttl)}")
        session_id = secrets.token_hex(16)
        await self._session(session_id, tenant).create(ttl)
        return session_id, ttl

    async def close(self, session_id: str, tenant: Tenant = EVERYONE) -> None:
        _check_id(session_id, "session_id")
        await self._session(session_id, tenant).delete()

    async def plan(
        self,
        request: Request,
        admit: Admit = lambda size: None,
        turn_id: str = "",
        earlier: Earlier | None = None,
        tenant: Tenant = EVERYONE,
    ) -> Turn:
        """The turn's id is random unless it is given. `earlier` is for a resumed call."""
        check_session_options(request)
        prompt = request.prompt
        if not isinstance(prompt, Chat | str | list):
            raise request.invalid("session_id", "applies only to chat messages, texts and token ids")
        size = len(encode_addition(prompt.messages, []) if isinstance(prompt, Chat) else prompt)
        turn = Turn(self._session(request.options.session_id, tenant), request, size, turn_id, earlier)
        await turn.plan(admit)
        return turn

    def _session(self, session_id: str, tenant: Tenant) -> SessionLink:
        # Hashed, so that a key in a log or a listing is not enough to use the session.
        digest = hashlib.sha256(f"{self._scope}\n{session_id}".encode()).hexdigest()
        key = tenant.record_key(f"session:{digest}")
        return self._in_use.setdefault(key, SessionLink(self._records, key))
