"""What an action asks for, whatever the inventory holds. The messages are the original game's, byte for byte."""

import re
from functools import lru_cache
from typing import NamedTuple

from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook, Stack
from agentr.types import Step

_COUNTED = re.compile(r"([0-9]{1,1000}) (.*)")  # int() refuses much longer numbers
_GET = re.compile(f"get {_COUNTED.pattern}")
_CRAFT = re.compile(r"craft (.*) using (.*)")


class Get(NamedTuple):
    item: str
    amount: int
    found: Step
    missing: Step


class Craft(NamedTuple):
    pieces: tuple[Stack, ...]
    recipe: Recipe | None
    lacking: Step  # the answer if a piece is not held
    result: Step


@lru_cache(maxsize=16384)  # search replays the same few actions over and over
def parse(rules: RecipeBook, action: str) -> Get | Craft | Step | None:
    """Read an action. A `Step` is a refusal, and None asks for the inventory."""
    if found := _GET.match(action):
        count, typed = int(found[1]), found[2]
        got = Step(f"Got {count} {typed}", 0.0, False)
        return Get(typed.replace("_", " "), count, got, _refusal(f"Could not find {typed}"))
    if found := _CRAFT.match(action):
        return _craft(rules, found[1], found[2])
    if action.startswith("inventory"):
        return None
    return _refusal(f"Could not execute {action}")


def _craft(rules: RecipeBook, target: str, ingredients: str) -> Craft | Step:
    pieces = []
    for piece in map(str.strip, ingredients.split(",")):
        if (stack := _stack(piece)) is None:
            return _refusal(f"Wrong item format: {piece}")
        pieces.append(stack)
    output, count = _stack(target) or (target.replace("_", " "), 1)
    identifier = "minecraft:" + output.replace(" ", "_")
    tag, item = (identifier, None) if output in rules.members else (None, identifier)
    if recipe := rules.match(output, pieces):
        result = Step(f"Crafted {recipe.amount} {identifier}", 0.0, False)
    else:
        wanted = f"ItemTagWithCount(item_tag=ItemTag(tag={tag!r}, item_id={item!r}), count={count})"
        result = _refusal(f"Could not find a valid recipe for {wanted}")
    return Craft(tuple(pieces), recipe, _refusal(f"Could not find enough items to craft {item}"), result)


def _stack(text: str) -> Stack | None:
    found = _COUNTED.match(text)
    return (found[2].replace("_", " "), int(found[1])) if found else None


def _refusal(message: str) -> Step:
    return Step(message, 0.0, False, valid=False)
