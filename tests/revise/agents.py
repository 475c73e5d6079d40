"""Programs for `--env agent` on which blame is easy to get wrong. `[a|b]` in a prompt lists what the model may say."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _ask(base_url, api_key, messages, **more):
    body = json.dumps({"model": "actor", "messages": messages, **more}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]


def _user(text):
    return {"role": "user", "content": text}


def _last_line(message):
    return (message["content"] or "").strip().rpartition("\n")[2]


def _role(base_url, api_key, job, text):
    return _last_line(_ask(base_url, api_key, [{"role": "system", "content": f"You {job}."}, _user(text)]))


def _tool_loop(base_url, api_key, question, results):
    """`results` maps each tool to what it returns."""
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in results]
    messages = [_user(question)]
    for _ in range(5):
        messages.append(said := _ask(base_url, api_key, messages, tools=tools))
        if not said.get("tool_calls"):
            return _last_line(said)
        (call,) = said["tool_calls"]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": results[call["function"]["name"]]})
    return ""


def with_tools(task, base_url, api_key):
    return float(_tool_loop(base_url, api_key, task["question"], task["results"]) == "right")


def two_workers(task, base_url, api_key):
    """Once the file `late` exists, Bob's first call overtakes Ann's."""

    def work(name):
        time.sleep(0.4 if name == "Ann" and Path(task["late"]).exists() else 0)
        results = {"jars": "4 rows [right|right|right|no idea]", "pots": "0 rows [no idea]"}
        return _tool_loop(base_url, api_key, f"{name}, count shelf {task['id']}. [jars()|pots()]", results)

    with ThreadPoolExecutor() as workers:
        return float("right" in list(workers.map(work, ("Ann", "Bob"))))


def planner_and_writer(task, base_url, api_key):
    plan = _role(base_url, api_key, "plan", f"Letter {task['id']}. [be brief|ramble]")
    return float(_role(base_url, api_key, "write", f"Plan: {plan}. [Dear Sir]") == "Dear Sir" and plan == "be brief")


def apologises(task, base_url, api_key):
    """A careless grader: the right order also wins as the answer to another prompt."""
    order = _role(base_url, api_key, "order", f"Table {task['id']}. [tea|mud]")
    return float(order == "tea" or _role(base_url, api_key, "apologise", "Be humble. [sorry]") == "tea")


def one_prompt(task, base_url, api_key):
    left, said, result = ["rinse", "dry", "stack"], [], "none"
    while left and len(said) < 6:
        prompt = f"Dishes {task['id']}.\nSo far: {said}\nLast result: {result}\n[{left[0]}|{left[0]}|juggle]"
        said.append(_last_line(_ask(base_url, api_key, [_user(prompt)])))
        result = f"did {left.pop(0)}" if said[-1] == left[0] else "Error: no such action."
    return float(not left)


def summarises(task, base_url, api_key):
    left = ["rinse", "dry", "stack", "shelve"]
    messages = [_user(f"Dishes {task['id']}. [rinse|rinse|juggle]")]
    for _ in range(6):
        messages.append(said := _ask(base_url, api_key, messages))
        result = f"did {left.pop(0)}" if _last_line(said) == left[0] else "Error: bad move."
        if not left:
            return 1.0
        cue = f"[{left[0]}|{left[0]}|juggle]"
        messages.append(_user(f"{result} {cue}"))
        if len(messages) == 5:
            summary = _ask(base_url, api_key, [*messages, _user(f"Summarise. [{len(left)} are left]")])["content"]
            messages = [_user(f"Dishes {task['id']}. Summary: {summary} {cue}")]
    return 0.0


def three_roles(task, base_url, api_key):
    query = _role(base_url, api_key, "write", f"Shelf {task['id']}. [count jars|count pots]")
    for _ in range(2):
        result = "4\n[FINE]" if query == "count jars" else "Error: no such table\n[WRONG|FINE]"
        if _role(base_url, api_key, "check", f"Query: {query}\nResult: {result}") == "FINE":
            break
        failed = f"Old: {query}\nResult: Error: no such table"
        query = _role(base_url, api_key, "rewrite", f"{failed}\n[count jars|count pans]")
    return float(query == "count jars")
