import asyncio

import pytest

from agentr import Step
from agentr.config import load_settings
from agentr.errors import EnvironmentFault
from agentr.revise.judges import EndJudge
from agentr.revise.like_steps import LikeSteps
from agentr.revise.measured import MeasuredJudge
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from tests.revise.test_tree_rows import steps, thinking
from tests.support import pool_of, tree_of


class Gifts:
    """Pick a gift up, and wrap it. A task that ends in a gift's name asks for that one, and any other for gold."""

    instructions = "Actions: look, north, south, hat, cup, box, wrap."
    blocking = False

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(4)] + ["box"] * (split == "test")

    def reset(self, task, seed):
        self.wanted, self.held, self.wrapped = task if task in ("hat", "cup", "box") else "gold", None, []
        return f"Wrap the {self.wanted}."

    def step(self, action):
        if action in ("hat", "cup", "box"):
            self.held = action
        elif action == "wrap" and self.held:
            self.wrapped.append(self.held)
            return f"The {self.held} is wrapped.", float(self.held == self.wanted), self.held == self.wanted
        elif action not in ("look", "north", "south"):
            return Step("You cannot.", 0.0, False, valid=False)
        return "Done.", 0.0, False

    def reached_tasks(self):
        return self.wrapped


class Boasts(Gifts):
    def reached_tasks(self):
        return ["cup"]


class Garbles(Gifts):
    def reached_tasks(self):
        return "cup"


def relabelled(*episodes, env=Gifts, edit=None, measured=True, **splice):
    settings = load_settings(overrides={"splice": splice})

    async def run():
        async with pool_of(env) as pool:
            tree, start = await tree_of(pool, *episodes)
            if edit:
                edit(tree)
            judge = MeasuredJudge(tree, LikeSteps(), 0.5) if measured else EndJudge()
            return await tree_rows(Splicer(tree, settings.splice, 1, 0, start), judge)

    return asyncio.run(run())


def test_a_failure_is_trained_as_the_task_that_it_solved_on_the_steps_that_this_needs():
    rows = relabelled(["dance", "north", "south", "north", "cup", "hat", "look", "wrap", "south"])
    (row,) = rows.samples
    assert steps(row) == "north cup HAT look WRAP"
    assert row.conversation.messages[1].content == "Wrap the hat."
    assert (row.kind, row.task, row.good_reward, rows.counts["hindsight"]) == ("good", "hat", 1, 1)
    assert row.as_row()["relabelled_from"] == "t"


def test_each_goal_gives_one_row_up_to_the_cap():
    episodes = (["hat", "wrap", "cup", "wrap"], ["look", "hat", "wrap"])
    assert sorted(row.task for row in relabelled(*episodes).samples) == ["cup", "hat"]
    capped = relabelled(*episodes, max_good=1)
    assert len(capped.samples) == 1 and capped.dropped["hindsight_over_cap"] == 1
    assert not relabelled(*episodes, max_good=0).samples


@pytest.mark.parametrize(
    ("episode", "changes", "reason"),
    [
        (["box", "wrap"], {}, "held_out"),
        (["hat", "wrap"], {"env": Boasts}, "replay_failed"),
        (["hat", "wrap"], {"edit": thinking}, "has_thoughts"),
    ],
)
def test_what_cannot_be_relabelled_is_counted(episode, changes, reason):
    rows = relabelled(episode, **changes)
    assert not rows.samples and rows.dropped[f"hindsight_{reason}"] == 1


def test_the_papers_method_and_the_baselines_relabel_nothing():
    assert not relabelled(["hat", "wrap"], measured=False, judge="end").samples


def test_an_answer_that_is_no_list_of_ids_is_a_fault():
    with pytest.raises(EnvironmentFault, match="list of task ids"):
        relabelled(["hat", "wrap"], env=Garbles)
