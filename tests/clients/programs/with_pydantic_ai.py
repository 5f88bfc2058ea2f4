import asyncio

from pydantic_ai import Agent, ThinkingPart
from shop import API, MODEL, RULES, TASK, TOOLS, report

provider, settings = {
    "chat": ("openai-chat", {}),
    "responses": ("openai-responses", {}),
    "messages": ("anthropic", {"anthropic_thinking": {"type": "adaptive"}}),
}[API]
agent = Agent(f"{provider}:{MODEL}", instructions=RULES, tools=list(TOOLS.values()), model_settings=settings)


async def main():
    async with agent.run_stream_events(TASK) as stream:
        result = [event async for event in stream][-1].result
    parts = [part for message in result.all_messages() for part in message.parts]
    thoughts = [
        # Over Responses, a thought that is no summary is kept apart.
        part.content or "".join(part.provider_details["raw_content"])
        for part in parts
        if isinstance(part, ThinkingPart)
    ]
    report(thoughts, result.output)


asyncio.run(main())
