"""An agent on which no default was tuned. It answers a question by following up to three links in a staff directory.

This writes its 500 tasks and 36 demonstrations, and prints the command that trains it under the default settings:
python scripts/benchmarks/directory_agent.py DIR
"""

import json
import random
import sys
from pathlib import Path

from openai import OpenAI

MAX_TURNS = 8
DEMONSTRATIONS = 36
INSTRUCTIONS = """Answer from the staff directory. End each reply with one command:
project NAME
person NAME
answer VALUE"""
PEOPLE = ["Ada", "Ben", "Carl", "Dana", "Emma", "Fred", "Gina", "Hugo", "Ivan", "Jane", "Karl", "Lena", "Mark", "Nina"]
PROJECTS = ["Falcon", "Amber", "Comet", "Delta", "Harbor", "Juniper", "Lotus", "Maple", "Orbit", "Quartz", "Summit"]
CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Paris", "Tokyo", "Dublin", "Nairobi", "Madrid", "Boston"]
ROLES, LINKS = ("lead", "sponsor"), ("manager", "deputy")
QUESTIONS = {
    "city": ("In which city does {} work?", "Where is {} based?"),
    "room": ("Which room does {} have?", "I need the room of {}."),
    "phone": ("What is the phone number of {}?", "How do I call {}?"),
}


def make_task(number: int) -> dict:
    """Each task has a directory of its own, so no answer can be learned by heart."""
    rng = random.Random(number)
    people, name = rng.sample(PEOPLE, 8), rng.choice(PROJECTS)
    records = {f"project {name}": dict(zip(ROLES, rng.sample(people, 2), strict=True))}
    for person in people:
        links = dict(zip(LINKS, rng.sample([each for each in people if each != person], 2), strict=True))
        facts = {"city": rng.choice(CITIES), "room": rng.randrange(10, 100), "phone": rng.randrange(1000, 10000)}
        records[f"person {person}"] = links | facts
    subject, commands = name, [f"project {name}"]
    for link in (rng.choice(ROLES), *rng.choices(LINKS, k=rng.randrange(3))):
        subject = f"{subject}'s {link}"
        commands.append(f"person {records[commands[-1]][link]}")
    fact = rng.choice(list(QUESTIONS))
    commands.append(f"answer {records[commands[-1]][fact]}")
    question = rng.choice(QUESTIONS[fact]).format(f"project {subject}")
    return {"id": str(number), "question": question, "records": records, "solution": commands}


def opening(task: dict) -> list[dict]:
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["question"]}]


def look_up(task: dict, command: str) -> str:
    if command not in task["records"]:
        return "Error: not found."
    return ", ".join(f"{key}: {value}" for key, value in task["records"][command].items())


def run(task: dict, base_url: str, api_key: str) -> float:
    messages = opening(task)
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            answer = client.chat.completions.create(model="actor", messages=messages, max_tokens=48)
            reply = answer.choices[0].message.content or ""
            command = reply.strip().rpartition("\n")[2].strip()
            if command.startswith("answer "):
                return float(command == task["solution"][-1])
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": look_up(task, command)}]
    return 0.0


def demonstration(task: dict) -> dict:
    messages = opening(task)
    for command in task["solution"]:
        messages += [{"role": "assistant", "content": command}, {"role": "user", "content": look_up(task, command)}]
    return {"messages": messages[:-1]}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    shown = [demonstration(make_task(number)) for number in range(1000, 1000 + DEMONSTRATIONS)]
    for file, rows in (("tasks.jsonl", map(make_task, range(500))), ("demonstrations.jsonl", shown)):
        (folder / file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    print(
        "agentr self-train --env agent --model HuggingFaceTB/SmolLM2-135M-Instruct --minutes 40 "
        f"--set envs.agent.function={__file__}:run --set envs.agent.tasks={folder}/tasks.jsonl "
        f"--set warm_start.data={folder}/demonstrations.jsonl"
    )
