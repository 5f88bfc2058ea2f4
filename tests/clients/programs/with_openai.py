import openai
from shop import API, MODEL, PARAMETERS, RULES, TASK, TOOLS, report

client, thoughts = openai.OpenAI(), []
tools = [openai.pydantic_function_tool(model, name=name) for name, model in PARAMETERS.items()]


def chat():
    messages = [{"role": "developer", "content": RULES}, {"role": "user", "content": TASK}]
    while True:
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        thoughts.append(message.reasoning_content)
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**dict(call.function.parsed_arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(store):
    items, previous = [{"role": "user", "content": TASK}], openai.omit
    while True:
        with client.responses.stream(
            model=MODEL,
            instructions=RULES,
            input=items,
            tools=tools,
            store=store,
            previous_response_id=previous,
        ) as stream:
            thoughts.extend(event.delta for event in stream if event.type == "response.reasoning_text.delta")
            response = stream.get_final_response()
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items, previous = ([], response.id) if store else (items + response.output, previous)
        for call in calls:
            result = TOOLS[call.name](**dict(call.parsed_arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


report(thoughts, chat() if API == "chat" else responses(store=API == "stored-responses"))
