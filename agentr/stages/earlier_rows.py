"""Good rows of the warm start and of earlier iterations, trained again beside an iteration's own.

Each iteration trains on from an adapter with a fresh optimiser, whose first steps move every weight by about the
learning rate however few the rows are. Nothing else holds a skill in place that those few rows do not show.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import parse_reply
from agentr.config import Settings, scheduled
from agentr.revise.samples import Sample
from agentr.seeds import digest
from agentr.store.run import Iteration
from agentr.store.samples import read_samples


def earlier_good_rows(iteration: Iteration, settings: Settings) -> list[Conversation]:
    """Up to `train.earlier_rows`. Each goes to the environment that has the fewest rows in the mix so far."""
    wanted = settings.train.earlier_rows
    sources = iteration.earlier_samples()
    if not wanted or not sources:
        return []
    in_mix: Counter[str] = Counter()
    taken, blamed = set(), set()
    for sample in read_samples(iteration.samples):
        in_mix[sample.env] += 1
        if sample.kind == "good":
            taken.add(_name(sample))
        elif sample.cut and sample.cut <= len(steps := _steps(sample, _without_thought)):
            blamed.add(steps[sample.cut - 1][0])
    alpha = scheduled(settings.splice.alpha, iteration.number)
    drawn: dict[str, list[tuple[str, Sample]]] = defaultdict(list)
    for source in sources:
        for sample in read_samples(source):
            if sample.kind != "good" or (sample.iteration and (sample.good_reward or 0) < alpha):
                continue
            name = _name(sample)
            if name in taken or any(reply.loss and step in blamed for step, reply in _steps(sample, _without_thought)):
                continue
            taken.add(name)
            own = drawn[sample.env]
            own.append((digest(settings.seed, "earlier rows", iteration.number, name), sample))
            if len(own) > 2 * wanted:  # a warm start may have thousands
                own[:] = sorted(own, key=lambda entry: entry[0])[:wanted]
    queues = {env: sorted(own, key=lambda entry: entry[0], reverse=True) for env, own in sorted(drawn.items())}
    rows: list[Conversation] = []
    while len(rows) < wanted and (offering := [env for env, queue in queues.items() if queue]):
        env = min(offering, key=in_mix.__getitem__)
        in_mix[env] += 1
        _, sample = queues[env].pop()
        rows.append(replace(sample.conversation, group=f"{sample.env}/{sample.task}"))
    return rows


def _name(sample: Sample) -> str:
    return _steps(sample, lambda message: message.content)[-1][0]


def _without_thought(message: Message) -> str:
    """An error stays one under another thought, or under none, as `splice.drop_thoughts` shows it."""
    if message.role != "assistant":
        return message.content
    reply = parse_reply(message.content)
    return message.content if reply.action is None or reply.trimmed else reply.action


def _steps(sample: Sample, text: Callable[[Message], str]) -> list[tuple[str, Message]]:
    """Each reply, with a name for it and all that came before it."""
    name, steps = digest(sample.env, sample.task), []
    for message in sample.conversation.messages:
        name = digest(name, message.role, text(message), message.tool_calls)
        if message.role == "assistant":
            steps.append((name, message))
    return steps
