"""The optional members of the contract, as they are read from a plain class."""

import pytest

from agentr.chat.turns import Turn
from agentr.envs import labels
from agentr.envs.contract import Hooks
from agentr.envs.registry import EnvSpec
from agentr.envs.traits import ClassTraits, Traits
from agentr.errors import EnvironmentFault, UsageError
from tests.worlds import Lamp


def lamp_with(**members):
    return type("Own", (Lamp,), members)


def test_a_plain_class_has_every_default():
    assert Traits.of("lamp", Lamp()) == Traits(hooks=frozenset())
    assert ClassTraits.of(Lamp) == ClassTraits(blocking=False)


def test_what_a_class_defines_is_read_and_half_of_a_snapshot_is_not(caplog):
    env = lamp_with(expert=list, snapshot=list, measures="no method", reward_range=[-1, 2], max_turns=3, credit=None)()
    assert Traits.of("own", env) == Traits(frozenset([Hooks.expert]), reward_range=(-1, 2), max_turns=3)
    assert "lacks snapshot() or restore()" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("reward_range", (1, 1)), ("repeatable", "no"), ("max_turns", 0), ("max_instances", "2"), ("credit", 7)],
)
def test_a_bad_attribute_is_named(name, value):
    with pytest.raises(UsageError, match=rf"own\.{name} must be"):
        Traits.of("own", lamp_with(**{name: value})())


def test_any_environment_may_label_its_steps():
    def labelled(label_steps):
        turns = [Turn("", "take", "Taken."), Turn("", "wait", "ok.", reflection=True), Turn("", "look", "Dark.")]
        return labels.step_labeller(EnvSpec("own", lamp_with(label_steps=label_steps), {}))("t", turns)

    verdicts = {("take", "Taken."): "useful", ("look", "Dark."): "useless"}
    assert labelled(lambda self, task, steps: [verdicts[step] for step in steps]) == ["useful", "reflection", "useless"]
    for bad in (["useful"], ["useful", "fine"], None):
        with pytest.raises(EnvironmentFault, match="for each step"):
            labelled(lambda self, task, steps, bad=bad: bad)


def test_a_stored_run_never_imports_a_users_environment(tmp_path):
    (tmp_path / "own.py").write_text("open(__file__ + '.imported', 'w').close()")
    assert labels.built_in_labeller("textcraft", {"use": f"{tmp_path}/own.py:Own"}) is None
    assert not (tmp_path / "own.py.imported").exists()
    assert labels.built_in_labeller("easy", {"use": "textcraft", "level": "easy"}) is not None
    assert labels.built_in_labeller("bandit", {}) is None
