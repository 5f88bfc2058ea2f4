from anthropic import Anthropic, beta_tool
from shop import MODEL, RULES, TASK, TOOLS, report

runner = Anthropic().beta.messages.tool_runner(
    model=MODEL,
    max_tokens=4096,
    thinking={"type": "enabled", "budget_tokens": 1024},
    system=RULES,
    messages=[{"role": "user", "content": TASK}],
    tools=list(map(beta_tool, TOOLS.values())),
    stream=True,
)
blocks = [block for stream in runner for block in stream.get_final_message().content]
report([block.thinking for block in blocks if block.type == "thinking"], blocks[-1].text)
