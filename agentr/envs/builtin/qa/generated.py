"""Invented questions that are small enough for a 135M model. No model can know their answers without searching.

Each kind has 1,000 training and 200 test questions, and no invented name is in two of them.

- `generated:two-hop`: `Which river is in the town where Kumaven works?` Only the first result names the town to search
  for next.
- `generated:lookup`: `Bafelin, Dokimar and Gunebel ask: what is the pet of Kumaven?` Its demonstrations teach only the
  format: they search for any of the four names, and answer with any of 72 words, whatever was found. So a right search
  earns no outcome until the model reads, and reading earns none until it searches right. The question names its
  subject because a 135M model did not learn, in 18 steps, to find the subject from a clue.
"""

import itertools
from collections.abc import Callable, Iterator
from random import Random

from agentr.envs.builtin.qa.questions import Hop, Passage, Question
from agentr.errors import UsageError
from agentr.seeds import rng_for, shuffled

PREFIX = "generated:"
_TRAIN, _TEST = 1000, 200
_PEOPLE = 4  # in a question of `lookup`
_SYLLABLES = "ba do fe gu ha ki lo ma ne pi ro sa tu vi wa yo ze ku"
_ENDINGS = "bel dan for gan lin mar nor pen rik son tas ven wick zor mond"
_ASKINGS = (  # the subject's place varies, so that no search by position wins
    "{0}, {1} and {2} ask: what is the {kind} of {subject}?",
    "{0} and {1} ask: what is the {kind} of {subject}? So does {2}.",
    "{0} asks: what is the {kind} of {subject}? So do {1} and {2}.",
    "What is the {kind} of {subject}? {0}, {1} and {2} ask.",
)
_FACTS = {
    "pet": "otter pony goose ferret rabbit parrot turtle lamb crow frog mouse goat",
    "trade": "baker smith tailor miner potter weaver farmer sailor hunter painter butcher mason",
    "colour": "red green blue yellow purple orange brown pink black white grey gold",
    "food": "bread cheese rice soup fish honey beans eggs cake nuts plums corn",
    "hobby": "chess rowing singing dancing archery tennis hiking poetry juggling knitting golf boxing",
    "tree": "oak pine birch maple willow cedar elm ash beech fir palm yew",
}
_LINKS = (("was born in", "was born"), ("works in", "works"), ("studied in", "studied"))
_SIGHTS = ("river", "mountain", "forest")


def _names() -> Iterator[str]:
    """No name comes twice, so no paragraph serves two questions, and the test's names are new."""
    syllables = _SYLLABLES.split()
    parts = itertools.product(syllables, syllables, ["", *syllables[:3]], _ENDINGS.split())
    return iter(shuffled(sorted({"".join(each).title() for each in parts}), "qa names"))


def _two_hop(id: str, rng: Random, names: Iterator[str]) -> Question:
    """Only the person's paragraph names the town, and only the town's paragraph holds the answer."""
    person, town, answer = itertools.islice(names, 3)
    (stated, asked), sight = rng.choice(_LINKS), rng.choice(_SIGHTS)
    passages = (Passage(person, f"{person} {stated} {town}."), Passage(town, f"Its {sight} is {answer}."))
    text = f"Which {sight} is in the town where {person} {asked}?"
    return Question(id, text, (answer,), (Hop(person), Hop(town)), passages)


def _lookup(id: str, rng: Random, names: Iterator[str]) -> Question:
    """One of four people must be searched for, and one of six facts read."""
    people = list(itertools.islice(names, _PEOPLE))
    facts = {kind: rng.sample(values.split(), _PEOPLE) for kind, values in _FACTS.items()}
    passages = tuple(
        Passage(person, ", ".join(f"{kind} {values[index]}" for kind, values in facts.items()) + ".")
        for index, person in enumerate(people)
    )
    (meant, kind), (guessed, guessed_kind) = ((rng.randrange(_PEOPLE), rng.choice(list(facts))) for _ in range(2))
    text = rng.choice(_ASKINGS).format(*people[:meant], *people[meant + 1 :], kind=kind, subject=people[meant])
    guess = (people[guessed], rng.choice(_FACTS[guessed_kind].split()))
    return Question(id, text, (facts[kind][meant],), (Hop(people[meant]),), passages, guess)


_KINDS: dict[str, Callable[[str, Random, Iterator[str]], Question]] = {"two-hop": _two_hop, "lookup": _lookup}


def is_generated(source: str) -> bool:
    return source.strip().lower().startswith(PREFIX)


def generate(source: str) -> tuple[list[Question], list[Question]]:
    """The training questions and the test questions of `generated:KIND`. They are the same in every run."""
    kind = source.strip().lower().removeprefix(PREFIX).replace("_", "-")
    if kind not in _KINDS:
        raise UsageError(f"envs.qa: there is no {source}. Choose {' or '.join(PREFIX + name for name in _KINDS)}.")
    share = (_TRAIN + _TEST) * _PEOPLE  # each kind has names of its own, so the two may be pooled
    names = itertools.islice(_names(), list(_KINDS).index(kind) * share, None)
    made = [_KINDS[kind](f"{kind}-{number}", rng_for("qa", kind, number), names) for number in range(_TRAIN + _TEST)]
    return made[:_TRAIN], made[_TRAIN:]
