import json
import os

import litellm
from shop import API, MODEL, PARAMETERS, RULES, TASK, TOOLS, report

if API == "chat":
    options = {"model": f"hosted_vllm/{MODEL}", "api_base": os.environ["OPENAI_BASE_URL"]}
    options["api_key"] = os.environ["OPENAI_API_KEY"]
else:
    options = {"model": f"anthropic/{MODEL}", "thinking": {"type": "enabled", "budget_tokens": 1024}}
    options["allowed_openai_params"] = ["thinking"]
tools = [
    {"type": "function", "function": {"name": name, "parameters": model.model_json_schema()}}
    for name, model in PARAMETERS.items()
]
messages, thoughts = [{"role": "system", "content": RULES}, {"role": "user", "content": TASK}], []
while True:
    chunks = list(litellm.completion(messages=messages, tools=tools, stream=True, **options))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    thoughts.append(message.reasoning_content)
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        result = TOOLS[call.function.name](**json.loads(call.function.arguments))
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result}
        )
report(thoughts, message.content)
