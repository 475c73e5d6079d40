"""The rule for the best adapter."""

import pytest

from agentr.store.best import Leaderboard, standings
from agentr.store.results import EvalResult, write_result
from agentr.store.run import Run


def validation(solved, recovered, crashed=0, tasks=32):
    """The first tasks crash, and of the others the first are solved."""

    def played(won):
        return {"outcome": float(won), "ending": "done", "actions": []}

    episodes = [
        {"env": "e", "task": str(crashed + n), "plain": played(n < solved), "planted": played(n < recovered)}
        for n in range(tasks - crashed)
    ]
    count = len(episodes)
    figures = {"tasks": count, "score": solved / count, "interval": [0.0, 1.0], "recovery": recovered / count}
    figures |= {"recovery_interval": None, "recovery_tasks": count, "split": "validation", "envs": {}, "endings": {}}
    return EvalResult.of(figures | {"failed_tasks": crashed, "failures": [], "seconds": 0.0, "episodes": episodes})


def leaders(*validations):
    leaderboard = Leaderboard()
    return [leaderboard.add(number, each).best for number, each in enumerate(validations)]


@pytest.mark.parametrize(
    ("solved", "recovered", "best"),
    [(18, 2, 1), (18, 3, 1), (18, 1, 0), (17, 32, 0), (19, 0, 1)],
    ids=["a tie", "more recovery", "less recovery", "recovery never pays for score", "more score"],
)
def test_the_score_decides_then_recovery_then_age(solved, recovered, best):
    assert leaders(validation(18, 2), validation(solved, recovered)) == [0, best]


def test_a_falling_score_is_never_best_however_recovery_rises(tmp_path):
    run = Run(tmp_path)
    for number, (solved, recovered) in enumerate(zip([32, 29, 25, 20, 15], [0, 4, 9, 15, 21], strict=True)):
        run.iteration(number).adapter.mkdir(parents=True)
        write_result(run.iteration(number).validation, validation(solved, recovered))
    found = standings(run)
    assert (found.best, list(found.harm)) == (0, [1, 2, 3, 4])
    assert "score 0.47 and recovery 0.66, against score 1.00 and recovery 0.00 in iteration 0" in found.harm[4]


def test_a_candidate_is_held_against_the_highest_score_and_not_the_last():
    assert leaders(*(validation(solved, 0) for solved in (20, 25, 10, 24, 25))) == [0, 1, 1, 1, 4]


def test_a_crashed_task_counts_against_the_adapter_that_crashed_it():
    assert leaders(validation(32, 0), validation(24, 24, crashed=8)) == [0, 0]
    assert leaders(validation(24, 24, crashed=8), validation(25, 0)) == [0, 1]
    assert Leaderboard().add(0, validation(32, 0)).add(1, validation(24, 0, crashed=8)).scores()[1].score == 0.75


def test_a_task_that_one_was_never_given_counts_for_none():
    assert leaders(validation(16, 16, tasks=16), validation(20, 0)) == [0, 0]


def test_without_validation_the_newest_is_taken():
    assert leaders(None, None) == [0, 1]
