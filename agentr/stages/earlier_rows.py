"""Good rows of the warm start and of earlier iterations, trained again beside an iteration's own.

Each iteration trains on from an adapter with a fresh optimiser, whose first steps move every weight by about the
learning rate however few the rows are. Nothing else holds a skill in place that those few rows do not show.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter

from agentr.chat.messages import Message
from agentr.chat.replies import parse_reply
from agentr.chat.turns import conversation
from agentr.revise.samples import Sample
from agentr.seeds import digest
from agentr.stages.values import Samples
from agentr.store.run import Iteration
from agentr.store.samples import read_samples
from agentr.store.trees import load_tree


def earlier_good_rows(samples: Samples, wanted: int, seed: int) -> list[Sample]:
    """Draw up to `wanted` rows. Each goes to the environment that has the fewest rows in the mix so far."""
    folder = samples.folder
    if not wanted or not folder.earlier_samples():
        return []
    in_mix: Counter[str] = Counter()
    taken: set[str] = set()
    blamed = set(_corrected_steps(folder))
    for sample in read_samples(folder.samples):
        in_mix[sample.env] += 1
        if sample.kind == "good":
            taken.add(_name(sample))
        elif sample.cut:
            numbered = zip(sample.steps(), _steps(sample, _without_thought), strict=True)
            blamed.update(step for number, (step, _) in numbered if number in sample.errors)
    drawn: dict[str, list[tuple[str, Sample]]] = defaultdict(list)
    for sample in _still_good(samples, blamed):
        name = _name(sample)
        if name in taken:
            continue
        taken.add(name)
        own = drawn[sample.env]
        own.append((digest(seed, "earlier rows", folder.number, name), sample))
        if len(own) > 2 * wanted:  # a warm start may have thousands
            own[:] = sorted(own, key=itemgetter(0))[:wanted]
    queues = {env: sorted(own, key=itemgetter(0), reverse=True) for env, own in sorted(drawn.items())}
    rows: list[Sample] = []
    while len(rows) < wanted and any(queues.values()):
        env = min((env for env in queues if queues[env]), key=in_mix.__getitem__)
        in_mix[env] += 1
        _, sample = queues[env].pop()
        rows.append(sample)
    return rows


def _corrected_steps(folder: Iteration) -> Iterator[str]:
    """Name the step that each correction blames. Only the tree holds it."""
    load = lru_cache(maxsize=1)(load_tree)  # a task's rows lie together
    for sample in read_samples(folder.samples, "correction"):
        path = folder.tree_path(sample.env, sample.task)
        if sample.blame and sample.bad_node and path.exists():
            tree = load(path)
            error = conversation(tree.opening, tree.nodes[sample.bad_node].turns()[: sample.blame.step])
            yield _steps(replace(sample, conversation=error), _without_thought)[-1][0]


def _still_good(samples: Samples, blamed: set[str]) -> Iterator[Sample]:
    """Yield the earlier good rows that reach this iteration's alpha, and train no step that it blames."""
    for source in samples.folder.earlier_samples():
        for sample in read_samples(source):
            if sample.kind != "good" or (sample.iteration and (sample.good_reward or 0) < samples.alpha):
                continue
            if not any(reply.loss and step in blamed for step, reply in _steps(sample, _without_thought)):
                yield sample


def _name(sample: Sample) -> str:
    return _steps(sample, lambda message: message.content)[-1][0]


def _without_thought(message: Message) -> str:
    """Reduce a reply to its action: an error stays one under another thought, or under none."""
    if message.role != "assistant":
        return message.content
    reply = parse_reply(message.content)
    return message.content if reply.action is None or reply.trimmed else reply.action


def _steps(sample: Sample, text: Callable[[Message], str]) -> list[tuple[str, Message]]:
    """List each reply, with a name for it and all that came before it."""
    name, steps = digest(sample.env, sample.task), []
    for message in sample.conversation.messages:
        name = digest(name, message.role, text(message), message.tool_calls)
        if message.role == "assistant":
            steps.append((name, message))
    return steps
