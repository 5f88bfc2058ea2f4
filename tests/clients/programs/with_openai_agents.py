import asyncio

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from shop import API, MODEL, RULES, TASK, TOOLS, report

THOUGHTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")


async def main():
    set_tracing_disabled(True)
    if API == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(
        name="Clerk", instructions=RULES, model=MODEL, tools=list(map(function_tool, TOOLS.values()))
    )
    result = Runner.run_streamed(agent, TASK)
    events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    report([event.delta for event in events if event.type in THOUGHTS], result.final_output)


asyncio.run(main())
