"""Responses that outlive their HTTP request, and their API server. Their record is all that connects them to either."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import grpc

from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import spawn

from ...admission.budget import Account
from ...frontend import Frontend
from ...outputs.merge import CallOutputs
from ...protocol.resume import CallIdentity, ResumePoint
from ..http import json_body
from ..refusals import as_request_error
from .body import parse_body
from .builder import ResponseBuilder, failed, new_response
from .conversation import Conversation, gather
from .journal import JournalWriter
from .store import Job, ResponseStore, Stored

MOST_TAKEOVERS = 5  # in a row without a new token; the response itself may be what kills its servers
_LOST = "the server that ran the response has stopped, and no other could go on with it"


class BackgroundResponses:
    """Runs each in a task and an account of its own."""

    def __init__(self, frontend: Frontend, store: ResponseStore) -> None:
        self._frontend, self._store = frontend, store

    async def start(
        self,
        job: Job,
        conversation: Conversation,
        builder: ResponseBuilder,
        headers: Mapping[str, str],
        caller: Account,
    ) -> None:
        """Returns once it is stored as in progress, and raises if it is refused. It takes over `caller`'s memory."""
        run = _Run(self._frontend, self._store)
        task = spawn(run.new(job, conversation, builder, headers, caller))
        try:
            await run.started
        except asyncio.CancelledError:  # nobody will learn its id
            task.cancel()
            raise

    async def find(self, response_id: str) -> Stored:
        """Raises NOT_FOUND. If the response's server has fallen silent, this one takes it over."""
        store, stored = self._store, await self._store.peek(response_id)
        if stored.state.orphaned:
            if stored.state.takeovers >= MOST_TAKEOVERS or not stored.state.runner:
                await store.update(stored, failed(await store.head(stored), _LOST))
            elif self._frontend.ready and await store.claim(stored):
                own = Stored(stored.id, stored.state, stored.version)
                spawn(_Run(self._frontend, store).orphan(own))
        return stored


class _Run:
    """One server's share of one response."""

    def __init__(self, frontend: Frontend, store: ResponseStore) -> None:
        self.started = asyncio.get_running_loop().create_future()
        self._frontend, self._store = frontend, store
        self._account = frontend.budget.account(store.tenant)
        self._builder: ResponseBuilder | None = None  # once the response runs here
        self._writing: asyncio.Task[None] | None = None

    async def new(
        self,
        job: Job,
        conversation: Conversation,
        builder: ResponseBuilder,
        headers: Mapping[str, str],
        caller: Account,
    ) -> None:
        account, identity, self._builder = self._account, CallIdentity(job.key, job.started), builder
        try:
            async with account:
                account.input_bytes, used = caller.input_bytes, caller.used
                caller.grow(-used)
                account.take(used)
                requests = [conversation.request]
                async with self._frontend.generate(
                    requests, headers, account, patient=True, identity=identity
                ) as outputs:
                    history, added = conversation.history, conversation.added
                    stored = await self._store.create(
                        builder.response, history, added, account, job, streams=builder.streams
                    )
                    self._open(stored)
                    self.started.set_result(None)
                    await self._generate(builder, outputs)
        except Exception as error:
            if not self.started.done():
                self.started.set_exception(error)
            elif not self.started.cancelled():
                await self._fail(as_request_error(error))
        finally:
            self._stop_writing()

    async def orphan(self, stored: Stored) -> None:
        account = self._account
        self._open(stored)  # its signs of life begin at once, since workers may have to start first
        try:
            async with account:
                conversation, builder, identity = await self._restore(stored)
                requests = [conversation.request]
                async with self._frontend.generate(
                    requests, {}, account, patient=True, identity=identity
                ) as outputs:
                    self._builder = builder
                    await self._generate(builder, outputs)
        except grpc.aio.UsageError:  # the process is shutting down
            pass
        except Exception as error:
            failure = as_request_error(error)
            # After a refusal that may pass, it becomes an orphan again, and the next reader tries.
            if self._builder or failure.retry_after is None:
                await self._fail(failure)
        finally:
            self._stop_writing()

    async def _restore(self, stored: Stored) -> tuple[Conversation, ResponseBuilder, CallIdentity]:
        frontend, account, progress = self._frontend, self._account, stored.state.progress
        job, token_ids = await self._store.job(stored, account)
        data, parsed_bytes = await account.offload(json_body.measure, job.body)
        account.take(parsed_bytes)
        body = await account.offload(parse_body, data)
        conversation = await gather(body, job.request_id, frontend, self._store, account)
        points = (
            {(0, 0): ResumePoint(progress.mark, token_ids, progress.fingerprint)} if progress.mark else {}
        )
        identity = CallIdentity(job.key, job.started, points=points)
        response = new_response(body, frontend.model.name, identity, store=True)
        return conversation, ResponseBuilder(response, body, conversation.tools, progress.events), identity

    def _open(self, stored: Stored) -> None:
        self._stored, self._journal = stored, JournalWriter(self._store, stored, self._account)
        self._writing = spawn(self._journal.run())

    def _stop_writing(self) -> None:
        if self._writing:
            self._writing.cancel()

    async def _generate(self, builder: ResponseBuilder, outputs: CallOutputs) -> None:
        """It stores the end too, so that a server that drains waits for that."""
        self._journal.add(builder)
        assert self._writing
        self._writing.add_done_callback(lambda _: outputs.processors[0].abort())
        try:
            async for delta in outputs:
                await self._account.step(builder.add, delta, self._account)
                self._journal.add(builder, delta)
        except RequestError as error:
            if error.resumable:  # it is left to another server
                return
            builder.fail(error)
        finally:
            self._stop_writing()
        await self._journal.end(builder.response)

    async def _fail(self, error: RequestError) -> None:
        self._stop_writing()
        if self._builder:
            self._builder.fail(error)
            await self._journal.end(self._builder.response)
            return
        with suppress(RequestError, grpc.aio.UsageError):
            await self._journal.end(failed(await self._store.head(self._stored), f"{_LOST}: {error.message}"))
