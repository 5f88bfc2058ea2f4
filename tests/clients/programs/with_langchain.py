from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from shop import API, MODEL, RULES, TASK, TOOLS, report

if API == "messages":
    model = ChatAnthropic(model=MODEL, thinking={"type": "adaptive"})
elif API == "responses":
    model = ChatOpenAI(model=MODEL, reasoning={"summary": "auto"})
else:
    model = ChatOpenAI(model=MODEL)
agent = create_agent(model, tools=list(TOOLS.values()), system_prompt=RULES)
thoughts = []
for mode, data in agent.stream({"messages": [("user", TASK)]}, stream_mode=["messages", "values"]):
    if mode == "messages":
        thoughts += [block.get("reasoning", "") for block in data[0].content_blocks]
    else:
        answer = data["messages"][-1].text
report(thoughts, answer)
