"""Tell which steps visibly failed. That is a hint, and the measurements decide what it is worth."""

from agentr.chat.failures import hints_at_failure
from agentr.chat.turns import Turn, next_prompt
from agentr.search.tree import Node, Tree


def visibly_failed(tree: Tree, step: Node) -> bool:
    """Tell whether a step was refused, or its result looks like an error."""
    turn = step.turn
    if not turn.valid:
        return True
    if turn.done or turn.reflection:
        return False
    if turn.prompt is None or any(message.role == "assistant" for message in turn.prompt.messages):
        return reads_as_failed(turn)
    return any(map(_line_hints_at_failure, _news(tree, step)))


def reads_as_failed(turn: Turn) -> bool:
    return any(map(hints_at_failure, turn.results or (turn.observation,)))


def leaves_an_error_standing(tree: Tree, step: Node) -> bool:
    """Tell whether a rebuilt prompt shows the same error in the same place after a step. It may have failed alike."""
    if step.turn.prompt is None:
        return False
    before, after = reversed(_lines_before(tree, step)), reversed(step.turn.observation.splitlines())
    standing = (line for was, line in zip(before, after, strict=False) if line == was and _line_hints_at_failure(line))
    return any(all(line not in message.content for message in tree.opening.messages) for line in standing)


def _news(tree: Tree, step: Node) -> list[str]:
    """Return the lines of a rebuilt prompt that come from this step.

    A line that was there before counts only if another reply made it go, since a prompt may also list old errors.
    """
    assert step.parent is not None
    old = set(_lines_before(tree, step))
    for sibling in step.parent.children:
        if sibling.turn.prompt:
            old &= set(sibling.turn.observation.splitlines())
    return [line for line in step.turn.observation.splitlines() if line not in old]


def _lines_before(tree: Tree, step: Node) -> list[str]:
    assert step.parent is not None
    prompt = next_prompt(tree.opening, step.parent.turns())
    return [line for message in prompt.messages for line in message.content.splitlines()]


def _line_hints_at_failure(line: str) -> bool:
    """A rebuilt prompt puts a label before a result, as in `Last result: Error: ...`."""
    return hints_at_failure(line) or hints_at_failure(line.partition(":")[2])
