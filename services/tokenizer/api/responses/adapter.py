"""The routes of the Responses API."""

from functools import partial

from aiohttp import web

from kvbaton.errors import RequestError

from ...admission.budget import Account
from ...frontend import Frontend
from ...protocol.request import invalid
from ..http.adapter import Route
from ..http.encoding import named_event
from ..http.exchange import HttpExchange
from ..http.generate import assign_request_id
from ..http.keep_alive import KeepAlive
from ..openai.adapter import OpenAIAdapter
from .background import BackgroundResponse, EventReader
from .body import ResponseBody, parse_body
from .builder import Response, ResponseBuilder, new_response
from .conversation import Conversation, gather
from .retrieval import PageQuery, RetrieveQuery, page, parse_query
from .store import ResponseStore, Stored


class ResponsesAdapter(OpenAIAdapter):
    """The `ApiAdapter` for OpenAI's Responses API. Keys and error bodies are as in OpenAI's other APIs."""

    def __init__(self, frontend: Frontend, store: ResponseStore) -> None:
        super().__init__(frontend)
        self._store = store

    def routes(self) -> list[Route]:
        all_, one = "/v1/responses", "/v1/responses/{id}"
        return [
            Route("POST", all_, self._create, "Generate a response.", ResponseBody),
            Route(
                "POST", f"{all_}/input_tokens", self._count, "Count a request's input tokens.", ResponseBody
            ),
            Route("GET", one, self._retrieve, "Read a stored response, or resume a background stream."),
            Route("DELETE", one, self._delete, "Delete a stored response."),
            Route("POST", f"{one}/cancel", self._cancel, "Cancel a background response."),
            Route("GET", f"{one}/input_items", self._input_items, "List a stored response's input items."),
        ]

    async def _create(self, exchange: HttpExchange) -> web.StreamResponse:
        frontend, store, account = self._frontend, self._store, exchange.account
        body, conversation = await self._read(exchange)
        if body.background and not store.ttl:
            raise invalid("background", "needs stored responses, and this server has --response-ttl 0")
        response = new_response(body, frontend.model.name, store=body.store and store.ttl > 0)
        builder = await account.step(ResponseBuilder, response, body, conversation.tools)
        if not body.background:
            return await self._generate(conversation, builder, exchange)
        await BackgroundResponse(frontend, store, conversation, builder).start(
            exchange.request.headers, account
        )
        if not body.stream:
            return await exchange.send(response)
        del body, conversation, builder  # their memory is counted only while the response runs
        return await self._follow(await store.find(response["id"]), -1, exchange)

    async def _generate(
        self, conversation: Conversation, builder: ResponseBuilder, exchange: HttpExchange
    ) -> web.StreamResponse:
        account = exchange.account
        keep_alive = KeepAlive(lambda: builder.take_events() or builder.state_event())
        while_held = keep_alive.sender(exchange) if builder.streams else None
        exchange.error_event = partial(self._failure_events, builder)
        async with self._frontend.generate(
            [conversation.request], exchange.request.headers, account, while_held
        ) as outputs:
            async for delta in outputs:
                await account.step(builder.add, delta, account)
                events = builder.take_events()
                if builder.streams and (events := events if outputs.finished else keep_alive.fill(events)):
                    await exchange.send_events(events)
            if builder.response["store"]:
                await self._keep(builder.response, conversation, account)
            if builder.streams:
                return await exchange.end_events(builder.state_event())
            return await exchange.send(builder.response)

    def _failure_events(self, builder: ResponseBuilder, error: RequestError, status: int) -> bytes:
        """SDKs raise on an event with an `error` object, and Codex waits for `response.failed`. So both are sent."""
        builder.fail(error)
        pending = builder.take_events()
        return pending + self._numbered_error(error, status, builder.next_number()) + builder.state_event()

    def _numbered_error(self, error: RequestError, status: int, number: int) -> bytes:
        body = self.error_body(error, status)
        return named_event(body["error"] | body | {"type": "error", "sequence_number": number})

    async def _keep(self, response: Response, conversation: Conversation, account: Account) -> None:
        try:
            await self._store.create(response, conversation.history, conversation.added, account)
        except RequestError as error:
            error.message = (
                f"the response was not stored, and `store: false` would not need that: {error.message}"
            )
            raise

    async def _count(self, exchange: HttpExchange) -> web.StreamResponse:
        _, conversation = await self._read(exchange)
        tokens = await self._frontend.input_processor.tokenize(conversation.request, exchange.account)
        return await exchange.send({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def _retrieve(self, exchange: HttpExchange) -> web.StreamResponse:
        query = parse_query(exchange.request.query, RetrieveQuery)
        stored = await self._store.find(exchange.request.match_info["id"])
        if not query.stream:
            return await exchange.send(await self._store.response(stored, exchange.account))
        if stored.state.blocks is None:
            raise invalid("stream", "needs a response that was made with `background` and `stream`")
        return await self._follow(stored, query.starting_after, exchange)

    async def _follow(self, stored: Stored, last_seen: int, exchange: HttpExchange) -> web.StreamResponse:
        reader, keep_alive = EventReader(self._store, exchange.account), KeepAlive()
        exchange.error_event = lambda error, status: self._numbered_error(error, status, reader.number)
        async for events in reader.after(last_seen, stored):
            if events := keep_alive.fill(events):
                await exchange.send_events(events)
        return await exchange.end_events(b"")

    async def _delete(self, exchange: HttpExchange) -> web.StreamResponse:
        await self._store.delete(response_id := exchange.request.match_info["id"])
        return await exchange.send({"id": response_id, "object": "response", "deleted": True})

    async def _cancel(self, exchange: HttpExchange) -> web.StreamResponse:
        stored = await self._store.cancel(exchange.request.match_info["id"])
        return await exchange.send(await self._store.response(stored, exchange.account))

    async def _input_items(self, exchange: HttpExchange) -> web.StreamResponse:
        query = parse_query(exchange.request.query, PageQuery)
        stored = await self._store.peek(exchange.request.match_info["id"])
        return await exchange.send(page((await self._store.input(stored, exchange.account)).items, query))

    async def _read(self, exchange: HttpExchange) -> tuple[ResponseBody, Conversation]:
        request_id = assign_request_id(exchange, "req")
        body = await exchange.read(parse_body)
        return body, await gather(body, request_id, self._frontend, self._store, exchange.account)
