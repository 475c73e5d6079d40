"""A task that an actor crashes never raises its score, or wins it a comparison."""

import pytest

from tests.support import agentr, sets


class Brittle:
    instructions = ""
    blocking = False
    max_turns = 1

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(2 if split == "train" else 32)]

    def reset(self, task, seed):
        return task

    def step(self, action):
        if action == "crash":
            raise ValueError("the model's broken JSON")
        return "end", 1.0, True


GIVEN = ("--env", f"{__file__}:Brittle", "--json", *sets(eval__recovery="false", eval__from_failure="false"))


def crashing_eight(request):
    split, number = request.messages[-1].content.split("-")
    return "Action: crash" if split != "train" and int(number) < 8 else "Action: win"


def test_eval_counts_a_crash_as_a_loss(tmp_path, scripted):
    scripted.policy = lambda _: "Action: win"
    agentr("eval", *GIVEN, "--model", "sound", "--out", tmp_path)
    scripted.policy = crashing_eight
    result = agentr("eval", *GIVEN, "--model", "crashing", "--against", tmp_path).json
    assert (result["score"], result["envs"]["brittle"]["score"], result["failed_tasks"]) == (0.75, 0.75, 8)
    assert (result["difference"], result["paired_tasks"], len(result["lost"])) == (pytest.approx(-0.25), 32, 8)


def test_an_adapter_that_crashes_tasks_which_the_start_solved_is_not_the_best(tmp_path, scripted, tiny_model):
    scripted.policy = lambda request: crashing_eight(request) if scripted.adapter else "Action: win"
    small = sets(search__simulations=1, search__rollouts=1, train__epochs=1, train__rank=2)
    result = agentr("self-train", *GIVEN, "--model", tiny_model, "--iters", 1, "--out", tmp_path, *small).json
    assert result["best"] == 0 and [row["validation"]["score"] for row in result["iterations"]] == [1, 0.75]
    assert "score 0.75, against score 1.00" in result["iterations"][1]["harm"]
