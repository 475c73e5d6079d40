"""One episode with two calls in a turn, as each trainer and provider writes it."""

import json

ASK, ANSWER, THOUGHT = "Count the rope and call the lift.", "Seven coils; it is coming.", "Both can be done at once."
FUNCTIONS = [
    {"name": name, "description": text, "parameters": {"type": "object", "properties": {key: {"type": kind}}}}
    for name, text, key, kind in (("stock", "Count.", "item", "string"), ("lift", "Move.", "floor", "integer"))
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [{"name": "stock", "arguments": {"item": "rope"}}, {"name": "lift", "arguments": {"floor": 3}}]
RESULTS = ['{"count": 7}', "moving"]
STEPS = list(zip("ab", CALLS, RESULTS, strict=True))
TAGGED = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS)
WRAPPED = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in RESULTS)


def said(role, content, **extra):
    return {"role": role, "content": content, **extra}


def episode(*middle):
    return [said("user", ASK), *middle, said("assistant", ANSWER)]


def sharegpt(*middle):
    return [{"from": who, "value": text} for who, text in (("human", ASK), *middle, ("gpt", ANSWER))]


def calling(encode=lambda arguments: arguments, ids="ab", **extra):
    functions = ({"name": call["name"], "arguments": encode(call["arguments"])} for call in CALLS)
    calls = [{"id": id, "type": "function", "function": each} for id, each in zip(ids, functions, strict=True)]
    return {"role": "assistant", "tool_calls": calls, **extra}


ANSWERED = [said("tool", result, tool_call_id=id) for id, _, result in STEPS]
UNNAMED = [said("tool", result) for result in RESULTS]
# As a chat template takes it.
REFERENCE = episode(calling(content=""), *ANSWERED)

_LANGCHAIN = [
    ("human", {"content": ASK}),
    (
        "ai",
        {"content": "", "tool_calls": [{"name": c["name"], "args": c["arguments"], "id": id} for id, c, _ in STEPS]},
    ),
    *(("tool", {"content": result, "tool_call_id": id}) for id, _, result in STEPS),
    ("ai", {"content": ANSWER, "additional_kwargs": {"refusal": None}, "tool_calls": []}),
]
_USES = [{"type": "tool_use", "id": id, "name": call["name"], "input": call["arguments"]} for id, call, _ in STEPS]
_BLOCKS = [
    {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}]} for id, _, text in STEPS
]
_ITEMS = [
    *(
        {"type": "function_call", "id": "fc", "call_id": id, "name": c["name"], "arguments": json.dumps(c["arguments"])}
        for id, c, _ in STEPS
    ),
    *({"type": "function_call_output", "call_id": id, "output": result} for id, _, result in STEPS),
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]
_XML = (
    "<tool_call>\n<function=stock>\n<parameter=item>\nrope\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=lift>\n<parameter=floor>\n3\n</parameter>\n</function>\n</tool_call>"
)
_PARTS = [{"type": "tool_call", "value": json.dumps(call)} for call in CALLS]

DIALECTS = {
    "openai": {"messages": episode(calling(json.dumps, content=None), *ANSWERED), "tools": TOOLS},
    "arguments as objects": {"messages": episode(calling(), *ANSWERED), "tools": json.dumps(TOOLS)},
    "arguments encoded twice": {
        "messages": episode(calling(lambda arguments: json.dumps(json.dumps(arguments))), *ANSWERED),
        "functions": FUNCTIONS,
    },
    "results out of order": {"messages": episode(calling(), *ANSWERED[::-1]), "tools": TOOLS},
    "results by name": {
        "messages": episode(calling(), *(said("function", text, name=c["name"]) for _, c, text in STEPS[::-1])),
        "tools": TOOLS,
    },
    "one id for both calls": {
        "traj": episode(calling(ids="aa"), *(result | {"tool_call_id": "a"} for result in ANSWERED)),
        "tools": TOOLS,
        "reward": 1.0,
    },
    "object result": {"messages": episode(calling(), said("tool", {"count": 7}), UNNAMED[1]), "tools": TOOLS},
    "messages as text": {"messages": json.dumps(REFERENCE), "tool_defs": json.dumps(FUNCTIONS)},
    "as pandas prints it": {"messages": repr(REFERENCE), "tools": repr(TOOLS)},
    "prompt and completion": {"prompt": REFERENCE[:1], "completion": REFERENCE[1:], "tools": TOOLS},
    "logged response": {
        "messages": REFERENCE[:-1],
        "response": {"choices": [{"message": REFERENCE[-1]}]},
        "tools": TOOLS,
    },
    "responses": {
        "input": [said("user", [{"type": "input_text", "text": ASK}])],
        "output": _ITEMS,
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
    },
    "anthropic": {
        "messages": episode(said("assistant", _USES), said("user", _BLOCKS)),
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS
        ],
    },
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": ASK}]},
            {"role": "model", "parts": [{"functionCall": {"name": c["name"], "args": c["arguments"]}} for c in CALLS]},
            {"role": "user", "parts": [{"functionResponse": {"name": c["name"], "response": r}} for _, c, r in STEPS]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
        "tools": [{"functionDeclarations": FUNCTIONS}],
    },
    "langchain": {"messages": [{"type": kind, "data": data} for kind, data in _LANGCHAIN], "tools": TOOLS},
    "langchain dumps": {
        "messages": [
            {"lc": 1, "type": "constructor", "id": ["langchain", f"{kind.title()}Message"], "kwargs": data}
            for kind, data in _LANGCHAIN
        ],
        "tools": TOOLS,
    },
    "llamafactory": {
        "conversations": sharegpt(("function_call", json.dumps(CALLS)), *(("observation", text) for text in RESULTS)),
        "tools": json.dumps(FUNCTIONS),
    },
    "llamafactory with tags": {
        "conversations": sharegpt(("function_call", TAGGED), *(("observation", text) for text in RESULTS)),
        "tools": json.dumps(FUNCTIONS),
    },
    "typed parts": {"messages": episode(said("assistant", _PARTS), *UNNAMED), "tools": TOOLS},
    "swift": {
        "messages": episode(
            *(said("tool_call", json.dumps(call)) for call in CALLS), *(said("tool_response", text) for text in RESULTS)
        ),
        "tools": json.dumps(TOOLS),
    },
    "tagged calls": {"messages": episode(said("assistant", TAGGED), *UNNAMED), "tools": TOOLS},
    "a tag for each argument": {"messages": episode(said("assistant", _XML), *UNNAMED), "tools": TOOLS},
    "hermes": {"conversations": sharegpt(("gpt", TAGGED), ("tool", WRAPPED)), "tools": json.dumps(TOOLS)},
    "hermes with Python's quotes": {
        "conversations": sharegpt(("gpt", TAGGED.replace('"', "'")), ("human", WRAPPED)),
        "tools": TOOLS,
    },
    "all in one reply": {"prompt": ASK, "completion": f"{TAGGED}\n{WRAPPED}\n{ANSWER}", "tools": TOOLS},
}

REASONING = {
    **{key: [said("assistant", ANSWER, **{key: THOUGHT})] for key in ("reasoning_content", "reasoning", "thinking")},
    "typed part": [said("assistant", [{"type": "reasoning", "value": THOUGHT}, {"type": "text", "value": ANSWER}])],
    "block": [said("assistant", [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}])],
    "item": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}, said("assistant", ANSWER)],
    "field and tags": [said("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}", reasoning_content=THOUGHT)],
}
