"""Small run folders for export tests. The word ZEBRA is only ever in a bad step."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

from agentr.chat.messages import Call, Conversation, Message, PreferencePair
from agentr.chat.turns import Turn, conversation
from agentr.commands.export import export
from agentr.config import load_settings
from agentr.envs.tools.grammar import call_action
from agentr.export.request import Request
from agentr.files import json_line, write_json
from agentr.revise.reflections import Reflection
from agentr.revise.rows import Revision, revision_rows, training_rows
from agentr.revise.samples import Preference, Sample
from agentr.search.tree import Tree
from agentr.store.record import Record, write_record
from agentr.store.run import Run
from agentr.store.trees import save_tree
from agentr.types import Ending

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFLECTION = "Thought: Wrong way.\nAction: wait"
TOOLS = tuple(
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": keys}},
    }
    for name, keys in {"stock": {"item": {"type": "string"}}, "buy": {"amount": {"type": "number"}}}.items()
)


def roof(task, env="roof", iteration=1, cellar="A cellar."):
    """A tree, its good row, its revision and its pair."""
    opening = Conversation((Message("system", "One action a turn."), Message("user", f"Reach roof {task}.")))
    tree = Tree(env, task, 7, opening)
    hall = tree.add(tree.root, Turn("Action: look", "look", "A hall."))
    down = tree.add(hall, Turn("Action: ride ZEBRA down", "ride ZEBRA down", cellar))
    stuck = tree.add(down, Turn("Action: dig", "dig", "Stuck.", done=True))
    up = tree.add(hall, Turn("Action: go up", "go up", "Stairs."))
    top = tree.add(up, Turn("Action: climb", "climb", "The roof.", 1.0, True, outcome=1.0))
    stuck.ending = top.ending = Ending.DONE

    (row,) = training_rows(opening, top.turns(), [True] * 3)
    good = Sample("good", env, task, 7, iteration, row, good_reward=1.0, good_node=top.id)
    reflection = Reflection("Wrong way.", Turn(REFLECTION, "wait", "ok.", reflection=True))
    (row,) = revision_rows(Revision(opening, down.turns(), reflection, [up.turn, top.turn]))
    revision = replace(good, kind="revision", conversation=row, fork=1, cut=2, cut_found=True, bad_reward=0.0)
    revision = replace(revision, judge="actor", replay="verified", bad_node=stuck.id)
    replies = (Message("assistant", node.turn.reply) for node in (up, down))
    pair = PreferencePair(conversation(opening, hall.turns()), *replies)
    return tree, good, revision, Preference(env, task, 7, iteration, pair, 1, 1.0, 0.0)


def shop(task, env="shop", iteration=1, note="Nothing.", amount=2):
    """The same four for a tool agent, which reasons, and once calls twice in a turn."""

    def calling(*calls, results, text="", reasoning=""):
        several = results if len(calls) > 1 else ()
        fields = {"reasoning": reasoning, "calls": calls, "results": several}
        return Turn(text, call_action(*calls), "\n".join(results), **fields)

    opening = Conversation((Message("system", "Mind the shop."), Message("user", f"Order {task}.")), TOOLS)
    tree = Tree(env, task, 7, opening, tool_protocol="native")
    wrong = tree.add(tree.root, calling(Call("stock", {"item": "ZEBRA"}), results=(note,)))
    lost = tree.add(wrong, Turn("None left.", "<answer>None left.</answer>", "Answer received.", done=True))
    both = (Call("stock", {"item": "rope"}), Call("stock", {"item": "nails"}))
    asked = tree.add(tree.root, calling(*both, results=("3", "40"), reasoning="Both matter."))
    bought = tree.add(asked, calling(Call("buy", {"amount": amount}), results=("Bought.",), text="Buying now."))
    done = tree.add(bought, Turn("Done.", "<answer>Done.</answer>", "Answer received.", 1.0, True, outcome=1.0))
    lost.ending = done.ending = Ending.DONE

    (row,) = training_rows(opening, done.turns(), [True] * 3)
    good = Sample("good", env, task, 7, iteration, row, good_reward=1.0, good_node=done.id)
    reflection = Reflection("Wrong way.", Turn(REFLECTION, "wait", "ok.", reflection=True))
    (row,) = revision_rows(Revision(opening, wrong.turns(), reflection, done.turns()))
    revision = replace(good, kind="revision", conversation=row, fork=0, cut=1, cut_found=True, bad_reward=0.0)
    revision = replace(revision, judge="actor", replay="verified", bad_node=lost.id)
    replies = (conversation(opening, node.turns()).messages[2] for node in (asked, wrong))
    return tree, good, revision, Preference(env, task, 7, iteration, PreferencePair(opening, *replies), 0, 1.0, 0.0)


def make_shop(folder, settings=None, protocol="native", **options):
    run = make_run(folder, 0, "shop", settings=settings)
    tree, good, revision, pair = shop("t0", **options)
    tree.tool_protocol, stored = protocol, run.iteration(1)
    save_tree(tree, stored.tree_path("shop", "t0"))
    append(stored.samples, [good, revision])
    append(stored.preferences, [pair])
    return run


def append(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        stream.writelines(json_line(row.as_row()) for row in rows)


def make_run(folder, tasks=3, env="roof", iteration=1, cellar="A cellar.", settings=None, credit="Roof is ours (MIT)."):
    run = Run(folder)
    write_record(run, Record(load_settings(overrides={"model": TOKENIZER} | (settings or {})), credits={env: credit}))
    stored = run.iteration(iteration)
    for number in range(tasks):
        tree, good, revision, pair = roof(f"t{number}", env, iteration, cellar)
        path = stored.tree_path(env, tree.task)
        save_tree(tree, path)
        verdicts = {"2": {"label": "bad", "reason": "It leads away."}}
        write_json(stored.verdicts / path.name, {"format": 1, "judge": "key", "verdicts": verdicts})
        append(stored.samples, [good, revision])
        append(stored.preferences, [pair])
    replay = {env: {"possible": 3, "repaired": 0, "dropped": 1}}
    write_json(stored.splice_report, {"format": 1, "settings": {"judge": "actor", "beta": 0.25}, "replay": replay})
    return run


def exported(runs, to, format="messages", **options):
    runs = runs if isinstance(runs, list) else [runs]
    return export(Request(tuple(run.folder for run in runs), format, to, **options)).result


def load(folder, config=None, **options):
    import datasets

    return datasets.load_dataset(str(folder), config, cache_dir=str(folder.parent / "datasets-cache"), **options)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def card_commands(folder):
    """The words of each shell command in an export's card."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (folder / "README.md").read_text(), re.DOTALL)
    return [shlex.split(block.replace("\\\n", " ")) for block in blocks]
