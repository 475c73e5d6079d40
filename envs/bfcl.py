"""BFCL's multi-turn tasks as a tool environment.

    pip install --no-deps bfcl-eval==2026.3.23
    agentr play --env envs/bfcl.py:BFCL

The package gives the tasks and the simulated APIs. Its executor is not used, since that hands a model's text to
`eval()` and keeps each episode in a global.

`envs.bfcl.categories` chooses among `base`, `miss_func`, `miss_param` and `long_context`. They are variants of the same
200 scenarios, so the splits go by scenario: 560 training, 80 validation and 160 test tasks. A model that was trained
here has seen most of the leaderboard's tasks, so report its score on the test split alone.

A reply without a call ends the user's turn. The outcome is 1 if, in every turn that has gold calls, the model called
something, the APIs' state equals that after the gold calls, and the gold results are among the model's. The first turn
that fails ends the episode, and so do more than 20 replies with calls in one turn. The measure `turns_passed` gives the
share of turns before that. The gold calls are the demonstrations for a warm start.

It differs from BFCL's own harness in three ways:

- Calls go straight to the APIs' methods. No text is given to `eval()`.
- A tool that `miss_func` withholds is later described in the user's message, and is not added to `tools`.
- A `precision`, `exponent` or `decimal_places` above 1,000 is an error.

The test suite plays all 800 gold answers, which pass, and compares answers that lack one call with the package's own
checker. No model has been trained or scored on these tasks.
"""

import ast
import decimal
import importlib
import inspect
import json
from collections import Counter
from copy import deepcopy
from functools import cache, partial
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import mpmath

from agentr import Step
from agentr.envs.tools import Tool, ToolCall, ToolEnv

CATEGORIES = ("base", "miss_func", "miss_param", "long_context")
MAX_STEPS = 20  # replies with calls in one of the user's turns
BOUNDED = ("precision", "exponent", "decimal_places")  # a huge value of these would compute for hours
MAX_BOUNDED = 1000
JSON_TYPES = {"dict": "object", "float": "number"}


def data(*path: str) -> list[dict[str, Any]]:
    text = files("bfcl_eval").joinpath("data", *path).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines() if line.strip()]


@cache
def tasks_of(category: str) -> dict[str, dict[str, Any]]:
    """By id, each with its gold calls."""
    name = f"BFCL_v4_multi_turn_{category}.json"
    gold = {answer["id"]: answer["ground_truth"] for answer in data("possible_answer", name)}
    return {task["id"]: task | {"gold": gold[task["id"]]} for task in data(name)}


def split_of(task: str) -> str:
    """By the id's last number, because the four categories are variants of the same scenarios."""
    number = int(task.rpartition("_")[2])
    if number % 5 == 0:
        return "test"
    return "validation" if number % 10 == 1 else "train"


def backend() -> Any:
    return importlib.import_module("bfcl_eval.constants.executable_backend_config")


@cache
def schemas_of(api: str) -> list[dict[str, Any]]:
    tools = data("multi_turn_func_doc", backend().MULTI_TURN_FUNC_DOC_FILE_MAPPING[api])
    return [{key: in_json_types(tool[key]) for key in ("name", "description", "parameters")} for tool in tools]


def in_json_types(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {
        key: JSON_TYPES.get(value, value) if key == "type" and isinstance(value, str) else in_json_types(value)
        for key, value in schema.items()
    }


class World:
    """A task's simulated APIs. An episode has two: the model's, and one in which the gold calls are made."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.apis = {}
        for name in task["involved_classes"]:
            api = getattr(importlib.import_module(backend().CLASS_FILE_PATH_MAPPING[name]), name)()
            if name not in backend().STATELESS_CLASSES:
                scenario = deepcopy(task["initial_config"].get(name, {}))
                api._load_scenario(scenario, long_context="long_context" in task["id"])
            self.apis[name] = deepcopy(api)  # a long scenario holds objects that all instances share
        self.methods = {
            tool["name"]: getattr(api, tool["name"]) for name, api in self.apis.items() for tool in schemas_of(name)
        }

    def call(self, name: str, /, **arguments: Any) -> str:
        """The result, in the text that BFCL compares."""
        try:
            bound = inspect.signature(self.methods[name]).bind(**arguments)
            bound.apply_defaults()  # and copied below, since some methods change their default lists
            for key in BOUNDED:
                if key in arguments and abs(float(arguments[key])) > MAX_BOUNDED:
                    raise ValueError(f"{key} may be at most {MAX_BOUNDED}")
            with decimal.localcontext(), mpmath.workdps(15):  # the maths API sets the whole process's precision
                return as_text(self.methods[name](**deepcopy(bound.arguments)))
        except Exception as error:
            return f"Error during execution: {error}"

    def read(self, source: str) -> tuple[str, dict[str, Any]]:
        """A gold call, such as `sort('a.txt')`, as its name and its keyword arguments."""
        call = ast.parse(source, mode="eval").body
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        signature = inspect.signature(self.methods[call.func.id])
        return call.func.id, dict(zip(signature.parameters, map(ast.literal_eval, call.args), strict=False)) | named

    def state(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in vars(api).items() if key[0] != "_"} for api in self.apis.values()]


def as_text(result: Any) -> str:
    try:
        return json.dumps(result) if isinstance(result, dict) else str(result)
    except TypeError:
        return str(result)


class Unchecked(Tool):
    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """BFCL hands arguments to an API as they are, without comparing them with its schema."""
        return arguments


class BFCL(ToolEnv):
    """The outcome is 1 if every turn of the user passes BFCL's checks. The first that fails ends the episode."""

    instructions = "Do what the user asks by calling tools. When it is done, or you lack a tool or a detail, say so."
    credit = "The Berkeley Function Calling Leaderboard's multi-turn tasks, from bfcl-eval (Apache-2.0)."
    blocking = False
    max_turns = 150
    max_result_characters = 100_000

    def __init__(self, categories: str | list[str] = CATEGORIES) -> None:
        if find_spec("bfcl_eval") is None:
            raise ValueError("its tasks are not installed. Run: pip install --no-deps bfcl-eval==2026.3.23")
        categories = [categories] if isinstance(categories, str) else categories
        if not categories or not set(categories) <= set(CATEGORIES):
            raise ValueError(f"categories must be some of {', '.join(CATEGORIES)}, not {categories}.")
        self.all_tasks = {id: task for category in categories for id, task in tasks_of(category).items()}

    def tasks(self, split: str) -> list[str]:
        return [task for task in self.all_tasks if split_of(task) == split]

    def reset(self, task: str, seed: int) -> str:
        self.task = self.all_tasks[task]
        self.world, self.gold_world = World(self.task), World(self.task)
        self.all_tools = {
            schema["name"]: Unchecked(partial(self.world.call, schema["name"]), schema=schema)
            for api in self.task["involved_classes"]
            for schema in schemas_of(api)
        }
        self.withheld = {name for names in self.task.get("missed_function", {}).values() for name in names}
        self.tools = [tool for name, tool in self.all_tools.items() if name not in self.withheld]
        self.results: Counter[str] = Counter()
        self.passed = 0
        return self.next_turn()

    def next_turn(self) -> str:
        """Make the turn's gold calls, and return what the user says."""
        self.steps = self.calls = 0
        gold = map(self.gold_world.read, self.task["gold"][self.passed])
        self.gold_results = Counter(self.gold_world.call(name, **arguments) for name, arguments in gold)
        added = [self.all_tools[name] for name in self.task.get("missed_function", {}).get(str(self.passed), ())]
        if not added:
            return "\n\n".join(message["content"] for message in self.task["question"][self.passed])
        # A conversation's list of tools is fixed, so these are given in the message, as for BFCL's prompted models.
        self.withheld -= {tool.name for tool in added}
        prompts = importlib.import_module("bfcl_eval.constants.default_prompts")
        listed = json.dumps([tool.schema["function"] for tool in added])
        return prompts.DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_PROMPTING.format(functions=listed)

    def step_reply(self, action: str, reply: str, recorded: str) -> Any:
        self.steps += 1
        # BFCL runs a withheld tool whose name is guessed, and one gold answer relies on that. No error lists it.
        hidden = {name for name in self.withheld if f'"{name}"' not in action}
        self.tools = [tool for name, tool in self.all_tools.items() if name not in hidden]
        return super().step_reply(action, reply, recorded)

    def on_call(self, call: ToolCall) -> Step:
        self.calls += 1
        self.results[call.result] += 1
        failed = call.result.startswith(("Error", '{"error"')) and call.result not in self.gold_results
        return Step(call.result, 0.0, self.steps > MAX_STEPS, valid=not failed)

    def on_answer(self, answer: str) -> Step:
        """A turn without gold calls is not checked, as in BFCL."""
        same = self.world.state() == self.gold_world.state()
        if self.gold_results and not (self.calls and same and self.gold_results <= self.results):
            return Step("That is not what I asked for.", 0.0, True)
        self.passed += 1
        if self.passed == len(self.task["gold"]):
            return Step("That is all.", 1.0, True)
        return Step(self.next_turn(), 0.0, False)

    def measures(self) -> dict[str, float]:
        return {"turns_passed": self.passed / len(self.task["gold"])}

    def demonstration(self) -> list[str]:
        actions = []
        for turn in self.task["gold"]:
            actions += (self.all_tools[name].action(**arguments) for name, arguments in map(self.world.read, turn))
            actions.append("Done." if turn else "I lack a tool or a detail that this needs.")
        return actions
