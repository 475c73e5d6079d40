"""Agents as users write them. Each function is one, and the file is also a command that runs the task's `agent`."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PRICE = {"name": "price", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": PRICE}]
QUESTION = "What does tea cost?"


def price(item):
    return "3" if item == "tea" else "Error: no such item."


def post(base_url, api_key, route="/chat/completions", headers=None, **body):
    request = Request(base_url + route, json.dumps({"model": "actor"} | body).encode(), headers or {})
    request.add_header("Authorization", f"Bearer {api_key}")
    try:
        with urlopen(request) as response:
            return json.load(response)
    except HTTPError as error:
        return {"status": error.code} | json.load(error)


def say(base_url, api_key, *texts, **options):
    """The texts are the user's and the assistant's by turns."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return post(base_url, api_key, messages=messages, **options)["choices"][0]["message"]["content"]


def note(task, value):
    with Path(task["notes"]).open("a") as notes:
        notes.write(json.dumps(value) + "\n")


def plain(task, base_url, api_key, seed):
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(3):
        reply = post(base_url, api_key, messages=messages, tools=TOOLS)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return float(reply["content"].endswith("3") and '"content": "3' in json.dumps(messages))
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = f"{price(**json.loads(call['function']['arguments']))} (request {uuid.uuid4()})"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"reward": 0}


def streamed_chat(task, base_url, api_key):
    from openai import OpenAI

    messages = [{"role": "developer", "content": [{"type": "text", "text": text} for text in ("Be", "brief.")]}]
    messages.append({"role": "user", "content": QUESTION})
    while True:
        options = {"model": "actor", "messages": messages, "tools": TOOLS, "stream_options": {"include_usage": True}}
        with OpenAI(base_url=base_url, api_key=api_key).chat.completions.stream(**options) as stream:
            reply = stream.get_final_completion().choices[0].message
        if not reply.tool_calls:
            return reply.content == "3"
        messages.append(reply)
        for call in reply.tool_calls:
            result = price(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def streamed_responses(task, base_url, api_key):
    from openai import AsyncOpenAI

    options = {"model": "actor", "instructions": "Be\nbrief.", "tools": [{"type": "function", **PRICE}]}
    news = {"input": QUESTION}
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            async with client.responses.stream(**options, **news) as stream:
                response = await stream.get_final_response()
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text == "3"
            outputs = [(call.call_id, price(**json.loads(call.arguments))) for call in calls]
            results = [{"type": "function_call_output", "call_id": id, "output": output} for id, output in outputs]
            news = {"input": results, "previous_response_id": response.id}


def on_anthropic(task, base_url, api_key):
    from anthropic import Anthropic

    client, messages = Anthropic(base_url=base_url, api_key=api_key), [{"role": "user", "content": QUESTION}]
    tools = [{"name": "price", "input_schema": PRICE["parameters"]}]
    options = {"model": "claude", "system": [{"type": "text", "text": "Be\nbrief."}], "tools": tools}
    options |= task.get("options", {})
    while True:
        counted = client.messages.count_tokens(messages=messages, **options).input_tokens
        if task["stream"]:
            with client.messages.stream(messages=messages, max_tokens=2000, **options) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(messages=messages, max_tokens=2000, **options)
        note(task, {"counted": counted, "reply": reply.to_dict(mode="json")})
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text == "3"
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": price(**use.input)}
            | {"is_error": use.input["item"] != "tea"}
            for use in reply.content
            if use.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def on_azure(task, base_url, api_key):
    from openai import AzureOpenAI

    client = AzureOpenAI(azure_endpoint=base_url.removesuffix("/v1"), api_key=api_key, api_version="2024-10-21")
    reply = client.chat.completions.create(model="garden", messages=[{"role": "user", "content": QUESTION}])
    return reply.choices[0].message.content == client.responses.create(model="garden", input=QUESTION).output_text


def reads_a_ledger(task, base_url, api_key):
    """Six pages, which together pass the window. It drops the old ones on the task's cue."""
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages, page = [{"role": "user", "content": "Read the ledger."}], 0
    while page < 6:
        try:
            answer = client.chat.completions.create(model="actor", messages=messages)
        except openai.BadRequestError as error:
            if task["trims"] != "on error" or error.code != "context_length_exceeded":
                raise
            messages = [messages[0], *messages[-2:]]
            continue
        note(task, [page, answer.usage.prompt_tokens, answer.usage.completion_tokens])
        page += 1
        said = {"role": "assistant", "content": answer.choices[0].message.content}
        messages += [said, {"role": "user", "content": f"Page {page}: " + "flour 2, salt 1; " * 40}]
        if task["trims"] == "on usage" and answer.usage.prompt_tokens > 300:
            messages = [messages[0], *messages[-2:]]
    return {"reward": 1, "reason": "All six pages were read."}


class MaxTurnsExceeded(Exception):
    pass


class StepLimit(Exception):
    pass


def raises(task, base_url, api_key):
    reply = say(base_url, api_key, f"Knock at {task['id']}.")
    if reply == "open":
        return 1
    if task["error"] == "JSONDecodeError":
        json.loads(reply + "}")
    try:
        raise KeyError("an earlier error")
    except KeyError as cause:
        error = globals()[task["error"]]("3 steps were taken\nValueError: not the exception")
        raise ExceptionGroup("tasks", [error]) if task.get("grouped") else error from cause


def walks(task, base_url, api_key):
    """Three steps, each prompt under a new time and a new id."""
    note(task, "started")
    texts = [f"It is {time.time()}, in session {uuid.uuid4()}. Walk."]
    for _ in range(3):
        texts.append(say(base_url, api_key, *texts))
        texts.append(f"{'Blocked' if texts[-1].endswith('left') else 'Moved'} at {time.time()}.")
    return texts[-2].endswith("right")


def staggers(task, base_url, api_key):
    """Two calls at once, which differ only in a number. One comes late, and in each run it is the other one."""
    note(task, "started")
    late = len(Path(task["notes"]).read_text().splitlines()) % 2

    def ask(number):
        time.sleep(0.3 * (number == late))
        return say(base_url, api_key, f"At {time.time()}, repeat {number}")

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(ask, (0, 1))) == ["0", "1"]


def typed(task, base_url, api_key):
    options = {"response_format": task["format"], "chat_template_kwargs": {"enable_thinking": False}}
    return json.loads(say(base_url, api_key, QUESTION, **options))["coins"] == 3


def blabs(task, base_url, api_key):
    say(base_url, api_key, f"Log in with {os.environ['SHOP_LOGIN']}")
    return {"reward": 1, "reason": f"{os.environ['SHOP_LOGIN']} worked."}


def forgets(task, base_url, api_key):
    """Only its first run finds the door open, and goes on."""
    door = "shut" if Path(task["notes"]).exists() else "open"
    note(task, door)
    texts = ["Go.", say(base_url, api_key, "Go."), f"{'A long hall. ' * 20}The door is {door}."]
    texts += [say(base_url, api_key, *texts), "Inside."]
    return door == "open" and bool(say(base_url, api_key, *texts))


def impatient(task, base_url, api_key):
    from openai import OpenAI

    timeout = 60 if Path(task["notes"]).exists() else 0.2  # only its first run gives up, however busy the machine
    client = OpenAI(base_url=base_url, api_key=api_key, timeout=timeout, max_retries=task["retries"])
    try:
        answer = client.chat.completions.create(model="actor", messages=[{"role": "user", "content": QUESTION}])
    except Exception:
        return 0
    finally:
        note(task, "over")
    return answer.choices[0].message.content == "3"


def votes(task, base_url, api_key):
    first = say(base_url, api_key, "Vote.")
    retried = say(base_url, api_key, "Vote.", headers={"X-Stainless-Retry-Count": "1"})
    return [first, retried, say(base_url, api_key, "Vote.")] == ["yes", "yes", "no"]


def asks(task, base_url, api_key):
    """Sends the task's requests, and notes the answers."""
    for request in task["requests"]:
        note(task, post(base_url, request.pop("key", api_key), **request))
    return task.get("reward", 1)


def delegates(task, base_url, api_key):
    plan = say(base_url, api_key, "Plan.")
    found = say(base_url, api_key, f"You are a helper. {plan}")
    return say(base_url, api_key, "Plan.", plan, f"The helper says {found}") == "3"


def fans_out(task, base_url, api_key):
    topics = sorted("abc", key=lambda _: uuid.uuid4())
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda topic: say(base_url, api_key, topic), topics))
    return answers == [topic.upper() for topic in topics]


def converses(task, base_url, api_key):
    texts = [say(base_url, api_key, "Open the talk.", model="user-1.0")]
    for _ in range(2):
        texts.append(say(base_url, api_key, *texts))
        texts.append(say(base_url, api_key, f"Answer {texts}", model="user-1.0"))
    return texts[-2].endswith("yes")


def fails(task, base_url, api_key):
    say(base_url, api_key, "Hello.")
    print("the last words", file=sys.stderr, flush=True)
    if task["how"] == "hang":
        time.sleep(600)
    if task["how"] == "exit":
        os._exit(3)
    if task["how"] == "raise":
        raise asyncio.CancelledError("the last words")
    return task["how"]


def spawns(task, base_url, api_key):
    """Leaves a process behind, outside its own group."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    note(task, {"pids": [child.pid, os.getpid()], "variables": dict(os.environ)})
    os.chdir("/")
    return plain(task, base_url, api_key, 0)


if __name__ == "__main__":
    task = json.loads(os.environ["AGENTR_TASK"])
    given = (task, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    print("Starting.")
    print(json.dumps(plain(*given, 0) if task["agent"] == "plain" else globals()[task["agent"]](*given)))
