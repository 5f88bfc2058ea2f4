"""`truncation: "auto"`: drops the oldest items of a conversation that does not fit the context."""

from collections.abc import Awaitable, Callable

from kvbaton.errors import ContextLengthExceeded

from ...admission.budget import Account
from ...frontend import Frontend
from ...protocol import limits
from ...protocol.request import Chat, Request
from .items import CallOutput, Message
from .prompt import Placed, grouped

_OUTPUT_SHARE = 8  # without max_output_tokens, one part in this many of the context is left for the output


async def fitted(
    items: list[Placed],
    build: Callable[[list[Placed]], Awaitable[Request]],
    frontend: Frontend,
    account: Account,
) -> Request:
    """The request with the fewest items dropped. If nothing fits, the shortest, which the frontend will refuse."""

    async def fits(request: Request) -> bool:
        assert isinstance(request.prompt, Chat)
        if len(request.prompt.messages) > limits.MESSAGES:
            return False
        try:
            tokens = await frontend.input_processor.tokenize(request, account)
        except ContextLengthExceeded:
            return False
        context = frontend.max_length
        output = min(request.options.max_tokens or context // _OUTPUT_SHARE, context // 2)
        return len(tokens) + output <= context

    if await fits(whole := await build(items)):
        return whole
    steps = await account.offload(_steps, items)
    low, high = 0, len(steps) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(await build(_from_step(steps, middle))):
            high = middle
        else:
            low = middle + 1
    return await build(_from_step(steps, low))


def _steps(items: list[Placed]) -> list[list[Placed]]:
    """What is dropped or kept as one: the items of a message, with the results of its calls."""
    steps: list[list[Placed]] = []
    for group in grouped(items):
        if steps and isinstance(group[0].item, CallOutput):
            steps[-1] += group
        else:
            steps.append(group)
    return steps


def _from_step(steps: list[list[Placed]], start: int) -> list[Placed]:
    """Of the earlier steps, instructions stay, and so does the user's message that the first kept step answers."""
    roles = [step[0].item.role if isinstance(step[0].item, Message) else "" for step in steps[: start + 1]]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    return [
        item
        for index, step in enumerate(steps)
        if index >= start or index == question or roles[index] in ("system", "developer")
        for item in step
    ]
