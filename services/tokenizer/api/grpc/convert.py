"""The messages of kvbaton.v1.Inference, to and from requests and deltas."""

from collections.abc import Iterator
from typing import Any

import msgspec
from google.protobuf.struct_pb2 import ListValue, Struct
from google.protobuf.unknown_fields import UnknownFieldSet

from kvbaton.v1 import inference_pb2 as pb
from kvbaton.v1.worker_pb2 import PositionLogprobs

from ...admission.shape import Shape
from ...inputs import validation
from ...outputs.delta import Delta
from ...outputs.logprobs import LogprobFormatter
from ...protocol import limits
from ...protocol.logprobs import hidden_state_of
from ...protocol.request import Chat, Embeddings, Options, Request, chat_message, chat_tool_call, invalid

_PROMPTS = ("text", "messages", "token_ids", "prompt_embeddings")


def requests_of(batch: pb.GenerateBatchRequest, shape: Shape) -> list[Request]:
    refuse_unknown_fields(batch, "request")
    validation.check_batch_size(len(batch.requests), "requests")
    return [request_of(message, shape, f"requests[{index}].") for index, message in enumerate(batch.requests)]


def request_of(message: pb.GenerateRequest | pb.TokenizeRequest, shape: Shape, path: str = "") -> Request:
    refuse_unknown_fields(message, path.rstrip(".") or "request")
    fields = {field.name: value for field, value in message.ListFields() if field.name != "resume"}
    given = [name for name in _PROMPTS if name in fields] or ["text"]
    if len(given) > 1:
        raise invalid(path + given[1], f"cannot go with {given[0]}; set one of {', '.join(_PROMPTS)}")
    field_names = {"prompt": given[0]}
    for name, value in list(fields.items()):
        match name:
            case "messages":
                validation.check_chat_length(len(value), path + name)
                fields[name] = Chat(
                    [_message(each, f"{path}messages[{at}]") for at, each in enumerate(value)]
                )
            case "prompt_embeddings":
                fields[name] = Embeddings(value)
            case "chat_template_kwargs" | "mm_processor_kwargs" | "logit_processor_params":
                fields[name] = _plain(value, path + name)
            case "logit_bias":
                fields[name] = {str(token): bias for token, bias in value.items()}
            case "tools":
                fields[name] = [_tool(each, shape, f"{path}tools[{at}]") for at, each in enumerate(value)]
            case "tool_name":
                if "tool_choice" in fields:
                    raise invalid(path + name, "cannot go with tool_choice")
                fields["tool_choice"] = {"type": "function", "function": {"name": fields.pop(name)}}
                field_names["tool_choice"] = name
            case _ if message.DESCRIPTOR.fields_by_name[name].is_repeated:
                fields[name] = list(value)
    prompt, request_id = fields.pop(given[0], ""), fields.pop("request_id", "")
    return Request(prompt, Options(**fields), request_id, path, field_names, owns_id=True)


def inputs_of(message: pb.EmbedRequest) -> dict[str, str | list[int]]:
    refuse_unknown_fields(message, "request")
    validation.check_batch_size(len(message.inputs), "inputs")
    inputs: dict[str, str | list[int]] = {}
    for index, item in enumerate(message.inputs):
        refuse_unknown_fields(item, name := f"inputs[{index}]")
        if item.text and item.token_ids:
            raise invalid(name, "must have text or token_ids, and not both")
        inputs[name] = item.text or list(item.token_ids)
    return inputs


def response_of(delta: Delta, resume_token: bytes = b"") -> pb.GenerateResponse:
    """Without its logprobs and hidden states."""
    sequence = delta.sequence
    response = pb.GenerateResponse(
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        request_id=sequence.request_id,
        index=sequence.index,
        sample=sequence.sample,
        prompt_tokens=len(sequence.prompt),
        completion_tokens=delta.completion_tokens,
        cached_tokens=sequence.cached_tokens,
        retractions=sequence.retractions,
        seed=sequence.seed,
        weight_version=sequence.weight_version,
        reasoning_content=delta.reasoning,
        reasoning_tokens=sequence.reasoning_tokens,
        stop_string=sequence.stop_string if delta.finish_reason else "",
        resume_token=resume_token,
    )
    if sequence.turn_id:
        response.turn_id = sequence.turn_id
    for call in delta.tool_calls:
        response.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    return response


def response_parts(delta: Delta, resume_token: bytes = b"") -> Iterator[bytes]:
    """The whole response, serialized a position at a time. Joined, the parts parse as one message."""
    sequence = delta.sequence
    yield response_of(delta, resume_token).SerializeToString()
    if formatter := sequence.formatter:
        start = sequence.request.options.prompt_logprobs_from or 0
        for at, data in enumerate(delta.prompt_logprobs, start):
            position = _token_logprobs(formatter, sequence.prompt[at], data)
            yield pb.GenerateResponse(prompt_logprobs=[position]).SerializeToString()
        for token, data in zip(delta.token_ids, delta.logprobs, strict=True):
            yield pb.GenerateResponse(logprobs=[_token_logprobs(formatter, token, data)]).SerializeToString()
    for data in delta.hidden_states:
        yield pb.GenerateResponse(
            hidden_states=[pb.Vector(values=hidden_state_of(data).tolist())]
        ).SerializeToString()


def _token_logprobs(formatter: LogprobFormatter, token: int, data: bytes) -> pb.TokenLogprobs:
    def entry(token: int, logprob: float | None) -> pb.Logprob:
        return pb.Logprob(
            token_id=token, logprob=logprob, text=formatter.text(token) if formatter.with_text else ""
        )

    if not data:
        return pb.TokenLogprobs(token=entry(token, None))
    position = PositionLogprobs.FromString(data)
    return pb.TokenLogprobs(
        token=entry(token, position.logprob),
        top=map(entry, position.top_ids, position.top_logprobs),
        chosen=map(entry, formatter.chosen, position.chosen_logprobs),
    )


def refuse_unknown_fields(message: Any, name: str) -> None:
    """A newer client's option must not be ignored."""
    if len(unknown := UnknownFieldSet(message)):
        raise invalid(name, f"has field number {unknown[0].field_number}, which this server does not know")


def _message(message: pb.ChatMessage, name: str) -> dict[str, Any]:
    refuse_unknown_fields(message, name)
    if message.content and message.parts:
        raise invalid(name, "must have content or parts, and not both")
    return chat_message(
        message.role,
        [_part(part, f"{name}.parts[{index}]") for index, part in enumerate(message.parts)]
        or message.content,
        name=message.name,
        tool_calls=[chat_tool_call(call.id, call.name, call.arguments) for call in message.tool_calls],
        tool_call_id=message.tool_call_id,
        reasoning_content=message.reasoning_content,
    )


def _part(part: pb.ContentPart, name: str) -> dict[str, Any]:
    refuse_unknown_fields(part, name)
    if (kind := part.WhichOneof("kind")) is None:
        raise invalid(name, "must have text, image, image_url or audio")
    name = "image" if kind == "image_url" else kind
    return {"type": name, name: getattr(part, kind)}


def _tool(tool: pb.Tool, shape: Shape, name: str) -> dict[str, Any]:
    refuse_unknown_fields(tool, name)
    function: dict[str, Any] = {"name": tool.name} | (
        {"description": tool.description} if tool.description else {}
    )
    if tool.parameters:
        shape.add_json(tool.parameters.encode())
        try:
            function["parameters"] = msgspec.json.decode(tool.parameters)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{name}.parameters", f"is not valid JSON: {error}") from None
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _plain(value: Any, name: str, depth: int = 1) -> Any:
    """A Struct as JSON would give it. It holds only doubles, and a template should print 3 and not 3.0."""
    if isinstance(value, Struct | ListValue) and depth >= limits.JSON_DEPTH:
        raise invalid(name, f"is nested too deeply; the limit is {limits.JSON_DEPTH} levels")
    try:
        if isinstance(value, Struct):
            return {key: _plain(item, name, depth + 1) for key, item in value.items()}
        if isinstance(value, ListValue):
            return [_plain(item, name, depth + 1) for item in value.items()]
    except ValueError:
        raise invalid(name, "has a Value with no kind set") from None
    return int(value) if isinstance(value, float) and value.is_integer() else value
