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
            wanted, other = rng.sample(items.split(), 2)
            statuses = (list(VERBS)[index % len(VERBS)], rng.choice(list(VERBS)))
            orders = [
                {"number": str(number), "item": item, "status": status}
                for number, item, status in zip(rng.sample(range(10, 100), 2), (wanted, other), statuses, strict=True)
            ]
            rng.shuffle(orders)
            task = {"customer": rng.choice(customers.split()), "item": wanted, "orders": orders}
            tasks.append({"id": f"{split}-{index}", "split": split, **task})
    return tasks


def demonstration(task: dict) -> dict:
    shop, messages = Shop(task), opening(task)
    order = next(order for order in task["orders"] if order["item"] == task["item"])
    for verb, argument in (
        ("find", task["customer"]),
        ("status", order["number"]),
        (VERBS[order["status"]], order["number"]),
    ):
        command = f"{verb} {argument}"
        messages += [{"role": "assistant", "content": command}, {"role": "user", "content": shop.run(command)}]
    assert shop.taken_back == task["item"]
    return {"messages": messages[:-1]}


if __name__ == "__main__":
    tasks = make_tasks()
    # One demonstration for each status.
    for name, rows in (("tasks", tasks), ("demonstrations", map(demonstration, tasks[: len(VERBS)]))):
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        Path(__file__).with_name(f"returns_{name}.jsonl").write_text(lines)
