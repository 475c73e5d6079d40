"""Writes the example agent's tasks, and the demonstrations of its warm start: python envs/returns_data.py"""

import json
import random
from pathlib import Path

from returns_agent import NEEDS, Shop, opening

# No customer and no item is in two splits.
SPLITS = {
    "train": (
        96,
        "Ada Ben Carl Dana Emma Fred Gina Hugo Ivan Jane Karl Lena Mark Nina Omar Paul",
        "lamp chair book shirt clock phone kettle pillow mirror guitar basket jacket",
    ),
    "validation": (30, "Rosa Sam Tina Victor Wendy Alan", "table radio scarf bottle helmet candle"),
    "test": (60, "Bruno Clara David Elena Frank Grace Henry Irene", "desk camera hat blanket printer rug bowl tent"),
}
VERBS = {status: verb for verb, status in NEEDS.items()}


def make_tasks() -> list[dict]:
    rng, tasks = random.Random(0), []
    for split, (count, customers, items) in SPLITS.items():
        for index in range(count):
            task = {"customer": rng.choice(customers.split()), "item": rng.choice(items.split())}
            task |= {"order": str(rng.randrange(10, 100)), "status": list(VERBS)[index % len(VERBS)]}
            tasks.append({"id": f"{split}-{index}", "split": split, **task})
    return tasks


def demonstration(task: dict) -> dict:
    shop, messages = Shop(task), opening(task)
    for command in (f"find {shop.customer}", f"status {shop.order}", f"{VERBS[shop.status]} {shop.order}"):
        messages += [{"role": "assistant", "content": command}, {"role": "user", "content": shop.run(command)}]
    assert shop.taken_back
    return {"messages": messages[:-1]}


if __name__ == "__main__":
    tasks = make_tasks()
    # One demonstration for each status.
    for name, rows in (("tasks", tasks), ("demonstrations", map(demonstration, tasks[: len(VERBS)]))):
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        Path(__file__).with_name(f"returns_{name}.jsonl").write_text(lines)
