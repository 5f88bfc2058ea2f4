"""The routes of the Responses API."""

from collections.abc import Awaitable, Callable
from functools import partial

import grpc
from aiohttp import web

from kvbaton.errors import RequestError

from ...admission.budget import Account
from ...frontend import Frontend
from ...protocol.request import invalid
from ...protocol.resume import CallIdentity
from ...protocol.tenant import Tenant
from ..http.adapter import ApiAdapter, Endpoint, Route
from ..http.encoding import named_event
from ..http.event_ids import HEADER, EventIds, unknown_id
from ..http.exchange import HttpExchange
from ..http.generate import assign_request_id
from ..http.keep_alive import COMMENT_AFTER_IDS, KeepAlive
from ..openai.adapter import OpenAIAdapter
from .background import BackgroundResponses
from .body import ResponseBody, parse_body
from .builder import Response, ResponseBuilder, new_response
from .conversation import Conversation, gather
from .journal import EventReader, parse_event_id
from .retrieval import PageQuery, RetrieveQuery, page, parse_query
from .store import Job, ResponseStore, Stored


class ResponsesAdapter(OpenAIAdapter):
    """The `ApiAdapter` for OpenAI's Responses API. Keys and error bodies are as in OpenAI's other APIs."""

    def __init__(self, frontend: Frontend, store_of: Callable[[Tenant], ResponseStore]) -> None:
        super().__init__(frontend)
        self._store_of = store_of

    def routes(self) -> list[Route]:
        all_, one, bound = "/v1/responses", "/v1/responses/{id}", self._for_tenant
        return [
            Route("POST", all_, bound(_Endpoints.create), "Generate a response.", ResponseBody),
            Route(
                "POST",
                f"{all_}/input_tokens",
                bound(_Endpoints.count),
                "Count a request's input tokens.",
                ResponseBody,
            ),
            Route(
                "GET",
                one,
                bound(_Endpoints.retrieve),
                "Read a stored response, or resume a background stream.",
            ),
            Route("DELETE", one, bound(_Endpoints.delete), "Delete a stored response."),
            Route("POST", f"{one}/cancel", bound(_Endpoints.cancel), "Cancel a background response."),
            Route(
                "GET",
                f"{one}/input_items",
                bound(_Endpoints.input_items),
                "List a stored response's input items.",
            ),
        ]

    def _for_tenant(
        self, method: Callable[["_Endpoints", HttpExchange], Awaitable[web.StreamResponse]]
    ) -> Endpoint:
        return lambda exchange: method(
            _Endpoints(self, self._frontend, self._store_of(exchange.account.tenant)), exchange
        )


class _Endpoints:
    """Made for each call. It has only the caller's store, so it cannot reach another tenant's responses."""

    def __init__(self, api: ApiAdapter, frontend: Frontend, store: ResponseStore) -> None:
        self._api, self._frontend, self._store = api, frontend, store
        self._background = BackgroundResponses(frontend, store)

    async def create(self, exchange: HttpExchange) -> web.StreamResponse:
        frontend, store, account = self._frontend, self._store, exchange.account
        if last_event := parse_event_id(exchange.request.headers.get(HEADER, "")):
            return await self._follow(await self._background.find(last_event[0]), last_event[1], exchange)
        ids = EventIds(exchange)
        request_id = assign_request_id(exchange, "req", ids.request_key)
        data, identity, body = await exchange.read(lambda data: (data, ids.identify(data), parse_body(data)))
        conversation = await gather(body, request_id, frontend, store, account)
        if body.background and not store.ttl:
            raise invalid("background", "needs stored responses, and this server has --response-ttl 0")
        response = new_response(body, frontend.model.name, identity, store=body.store and store.ttl > 0)
        builder = await account.step(ResponseBuilder, response, body, conversation.tools, ids.first_number)
        if not body.background:
            del data
            identity = ids.admit(identity, [conversation.request], stream=body.stream)
            return await self._generate(conversation, builder, identity, ids, exchange)
        if ids.resumed:
            raise unknown_id()
        job = Job(data, request_id, identity.key, identity.started)
        await self._background.start(job, conversation, builder, exchange.request.headers, account)
        if not body.stream:
            return await exchange.send(response)
        del data, job, body, conversation, builder  # their memory is counted only while the response runs
        return await self._follow(await store.peek(response["id"]), -1, exchange)

    async def _generate(
        self,
        conversation: Conversation,
        builder: ResponseBuilder,
        identity: CallIdentity,
        ids: EventIds,
        exchange: HttpExchange,
    ) -> web.StreamResponse:
        account, requests = exchange.account, [conversation.request]
        keep_alive = KeepAlive(lambda: ids.added_to(builder.take_events() or builder.state_event()))
        # Until a resumed stream is back where it was, an event of its own would take another's number.
        while_held = (KeepAlive() if ids.resumed else keep_alive).sender(exchange)
        exchange.error_event = partial(self._failure_events, builder)
        async with self._frontend.generate(
            requests,
            exchange.request.headers,
            account,
            while_held if builder.streams else None,
            identity=identity,
        ) as outputs:
            async for delta in outputs:
                await account.step(builder.add, delta, account)
                if delta.replayed:
                    await while_held()
                elif builder.streams:
                    events = ids.added_to(builder.take_events(), delta)
                    if events := events if outputs.finished else keep_alive.fill(events):
                        await exchange.send_events(events)
            if builder.response["store"]:
                await self._keep(builder.response, conversation, account, identity)
            if builder.streams:
                return await exchange.end_events(ids.added_to(builder.state_event(), final=True))
            return await exchange.send(builder.response)

    def _failure_events(self, builder: ResponseBuilder, error: RequestError, status: int) -> bytes:
        """SDKs raise on an event with an `error` object, and Codex waits for `response.failed`. So both are sent."""
        builder.fail(error)
        pending = builder.take_events()
        return pending + self._numbered_error(error, status, builder.next_number()) + builder.state_event()

    def _numbered_error(self, error: RequestError, status: int, number: int) -> bytes:
        body = self._api.error_body(error, status)
        return named_event(body["error"] | body | {"type": "error", "sequence_number": number})

    async def _keep(
        self, response: Response, conversation: Conversation, account: Account, identity: CallIdentity
    ) -> None:
        resumed = identity.resumed
        try:
            if resumed and (stored := await self._stored_before(response["id"])):
                await self._store.update(stored, response)
            elif not (resumed and await self._store.was_deleted(response["id"])):
                await self._store.create(
                    response, conversation.history, conversation.added, account, resumable=identity.recallable
                )
        except RequestError as error:
            error.message = (
                f"the response was not stored, and `store: false` would not need that: {error.message}"
            )
            raise

    async def _stored_before(self, response_id: str) -> Stored | None:
        """The server that began a stream may have come to its end, which the client never received."""
        try:
            return await self._store.peek(response_id)
        except RequestError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise
            return None

    async def count(self, exchange: HttpExchange) -> web.StreamResponse:
        request_id, body = assign_request_id(exchange, "req"), await exchange.read(parse_body)
        conversation = await gather(body, request_id, self._frontend, self._store, exchange.account)
        tokens = await self._frontend.input_processor.tokenize(conversation.request, exchange.account)
        return await exchange.send({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def retrieve(self, exchange: HttpExchange) -> web.StreamResponse:
        query = parse_query(exchange.request.query, RetrieveQuery)
        stored = await self._background.find(exchange.request.match_info["id"])
        if not query.stream:
            return await exchange.send(await self._store.response(stored, exchange.account))
        last_seen = query.starting_after
        if given := exchange.request.headers.get(HEADER):  # a browser adds it to the URL that it first opened
            if not (last_event := parse_event_id(given)) or last_event[0] != stored.id:
                raise invalid(HEADER, "is not the id of an event of this response")
            last_seen = last_event[1]
        return await self._follow(stored, last_seen, exchange)

    async def _follow(self, stored: Stored, last_seen: int, exchange: HttpExchange) -> web.StreamResponse:
        if stored.state.blocks is None:
            raise invalid("stream", "needs a response that was made with `background` and `stream`")
        reader = EventReader(
            self._store, self._background.find, exchange.account, with_ids=exchange.event_ids
        )
        keep_alive = KeepAlive(lambda: COMMENT_AFTER_IDS)
        exchange.error_event = lambda error, status: self._numbered_error(error, status, reader.number)
        async for events in reader.after(last_seen, stored):
            if events := keep_alive.fill(events):
                await exchange.send_events(events)
        return await exchange.end_events(b"")

    async def delete(self, exchange: HttpExchange) -> web.StreamResponse:
        await self._store.delete(response_id := exchange.request.match_info["id"])
        return await exchange.send({"id": response_id, "object": "response", "deleted": True})

    async def cancel(self, exchange: HttpExchange) -> web.StreamResponse:
        stored = await self._store.cancel(exchange.request.match_info["id"])
        return await exchange.send(await self._store.response(stored, exchange.account))

    async def input_items(self, exchange: HttpExchange) -> web.StreamResponse:
        query = parse_query(exchange.request.query, PageQuery)
        stored = await self._store.peek(exchange.request.match_info["id"])
        return await exchange.send(page((await self._store.input(stored, exchange.account)).items, query))
