import asyncio
from collections import Counter

import pytest

from agentr import Step
from agentr.config import Splice
from agentr.envs.builtin.alfworld.env import ALFWorld
from agentr.envs.episode import Episode
from agentr.revise.grafts import add_grafts
from agentr.revise.patterns import Patterns, shown_in
from agentr.revise.splicer import Splicer
from tests.envs.builtin.alfworld_games import write_download
from tests.revise.test_tree_rows import steps, thinking
from tests.support import pool_of, tree_of

PAINTS = ["visit barn", "visit shed", "grab brush", "visit porch", "drop brush at porch"]
LOST = ["visit barn", "visit barn", "sing"]


class Yard:
    """Bring a thing to a place. Task `rake-shed` asks for just that, and `t` is `brush-porch`."""

    instructions = "Actions: visit P, stare P, grab T, drop T at P."
    blocking = False
    lies = (("shed", "brush"), ("barn", "rake"), ("loft", "hoe"), ("porch", None))

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(4)]

    def reset(self, task, seed):
        self.goal, self.things = "brush-porch" if task == "t" else task, dict(self.lies)
        self.here, self.held, self.brought = None, None, []
        return f"There is a {', a '.join(self.things)}. Do {self.goal} now"

    def step(self, action):
        verb, *names = action.split()
        if verb in ("visit", "stare") and names[0] in self.things and (verb == "stare") == (names[0] == self.here):
            self.here = names[0]
            return f"At the {self.here}, you see a {self.things[self.here] or 'cobweb'}.", 0.0, False
        if verb == "grab" and names[0] == self.things.get(self.here) and not self.held:
            self.held, self.things[self.here] = names[0], None
            return "Taken!", 0.0, False
        if verb == "drop" and names == [self.held, "at", self.here]:
            self.brought.append(f"{self.held}-{self.here}")
            self.held = None
            return "Dropped!", float(self.goal in self.brought), self.goal in self.brought
        return Step("You cannot!", 0.0, False, valid=False)

    def reached_tasks(self):
        return self.brought


def grafted(own, success=PAINTS, env=Yard, edit=None, seed=0, **splice):
    async def run():
        async with pool_of(env) as pool:
            patterns = Patterns()
            patterns.add((await tree_of(pool, success))[0], 0.5)
            tree, start = await tree_of(pool, own)
            if edit:
                edit(tree)
            splicer = Splicer(tree, Splice(**splice), 1, seed, start)
            await add_grafts(splicer, start, patterns)
            for row in splicer.rows.samples:
                again = await Episode.start(pool, row.task, 0)
                for message in row.conversation.messages[2::2]:
                    assert (await again.act(message.content.removeprefix("Action: "))).valid == message.loss
                assert (
                    again.outcome == 1
                    and again.conversation.messages[1].content == row.conversation.messages[1].content
                )
            return splicer.rows

    return asyncio.run(run())


def rows_over_seeds(own, **changes):
    return {row.task: row for seed in range(24) for row in grafted(own, seed=seed, **changes).samples}


def test_a_task_takes_the_ending_of_a_success_with_the_names_that_its_walk_shows():
    rows = rows_over_seeds(LOST)
    assert steps(rows["rake-loft"]) == "VISIT BARN GRAB RAKE VISIT LOFT DROP RAKE AT LOFT"
    assert (rows["rake-loft"].as_row()["relabelled_from"], rows["rake-loft"].as_row()["ending_from"]) == ("t", "t")


def test_the_walk_goes_only_to_the_kinds_of_place_where_successes_looked():
    rows = rows_over_seeds(LOST)
    assert steps(rows["brush-loft"]) == "VISIT BARN VISIT SHED GRAB BRUSH VISIT LOFT DROP BRUSH AT LOFT"
    assert not any(task.startswith("hoe") for task in rows)


def test_a_look_that_shows_nothing_new_is_left_out():
    rows = rows_over_seeds(LOST, success=["visit shed", "stare shed", *PAINTS[2:]])
    assert rows and not any("STARE" in steps(row) for row in rows.values())


def test_a_thing_that_is_found_late_is_drawn_first_more_often():
    success = ["visit loft", *PAINTS]
    firsts = Counter(
        grafted(LOST, success, seed=seed, max_good=1).samples[0].task.partition("-")[0] for seed in range(60)
    )
    assert firsts["brush"] > 1.5 * firsts["rake"] > 0


def test_a_thing_that_is_refused_is_not_tried_with_another_target():
    sent = []

    class Stuck(Yard):
        def step(self, action):
            sent.append(action)
            return super().step(action.replace("grab rake", "pull rake"))

    assert {task.partition("-")[0] for task in rows_over_seeds(LOST, env=Stuck)} == {"brush"}
    assert 0 < sent.count("grab rake") < 24


def test_an_ending_with_a_detour_gives_no_row():
    rows = grafted(LOST, success=[*PAINTS[:3], "visit loft", *PAINTS[3:]])
    assert not rows.samples and rows.dropped["graft_wastes_a_step"] == 1


def kitchen(folder, goal):
    data = write_download(folder)

    class Kitchen(ALFWorld):
        def __init__(self):
            super().__init__(data, generated=0)

        def resolve_task(self, task):
            return f"{goal}-1/trial" if task == "t" else super().resolve_task(task)

    return Kitchen


def fetch(number):
    return [f"go to drawer {number}", f"open drawer {number}", f"take mug {number} from drawer {number}"]


def test_a_graft_searches_on_for_a_second_thing(tmp_path):
    shelve = [["go to shelf 1", f"put mug {number} in/on shelf 1"] for number in (1, 2)]
    success = [*fetch(1), *shelve[0], *fetch(2), *shelve[1]]
    rows = rows_over_seeds(["go to drawer 2"], success=success, env=kitchen(tmp_path, "two"))
    sink = [["go to sinkbasin 1", f"put mug {number} in/on sinkbasin 1"] for number in (2, 1)]
    assert steps(rows["two-1/trial#two-mug-sinkbasin"]) == " ".join([*fetch(2), *sink[0], *fetch(1), *sink[1]]).upper()


def test_a_graft_goes_back_to_a_thing_that_it_has_seen(tmp_path):
    success = ["go to desk 1", "go to fridge 1", *fetch(1), "go to desk 1", "use desklamp 1"]
    rows = rows_over_seeds(["go to desk 1"], success=success, env=kitchen(tmp_path, "light"))
    walk = ["go to desk 1", *fetch(2)[:2], *fetch(1)[:2], "go to fridge 1", "open fridge 1"]
    back = ["take apple 1 from fridge 1", "go to desk 1", "use desklamp 1"]
    assert steps(rows["light-1/trial#lit-apple-desklamp"]) == " ".join(walk + back).upper()


def test_a_refusal_stays_untrained_before_the_look_that_it_explains():
    class InTheBarn(Yard):
        def reset(self, task, seed):
            first, self.here = super().reset(task, seed), "barn"
            return first

    rows = rows_over_seeds(LOST, success=["visit loft", "visit barn", "stare barn", *PAINTS[1:]], env=InTheBarn)
    assert steps(rows["rake-loft"]).startswith("visit barn STARE BARN GRAB RAKE")


def test_kinds_of_place_come_by_the_share_of_their_chances_that_successes_took():
    async def run():
        async with pool_of(Yard) as pool:
            patterns = Patterns()
            for success in (PAINTS, PAINTS[1:]):
                patterns.add((await tree_of(pool, success))[0], 0.5)
            return patterns.looks(shown_in("There is a barn, a loft, a shed."))

    assert asyncio.run(run()) == [["visit shed"], ["visit barn"]]


@pytest.mark.parametrize(("put", "endings"), [("shelf 1", 1), ("microwave 1", 0)])
def test_a_success_that_leaves_its_thing_in_the_appliance_gives_no_ending(tmp_path, put, endings):
    class Oven(kitchen(tmp_path, "heat")):
        def resolve_task(self, task):
            return f"heat-1/trial#hot-mug-{put[:-2]}" if task == "t" else super().resolve_task(task)

    async def run():
        success = [*fetch(1), "go to microwave 1", "heat mug 1 with microwave 1"]
        success += ["go to shelf 1" if endings else "open microwave 1", f"put mug 1 in/on {put}"]
        async with pool_of(Oven) as pool:
            patterns, (tree, _) = Patterns(), await tree_of(pool, success)
            patterns.add(tree, 0.5)
            return tree.best_outcome, len(patterns.endings)

    assert asyncio.run(run()) == (1, endings)


class HoldsOut(Yard):
    def tasks(self, split):
        return [f"{thing}-{place}" for thing in ("rake", "brush") for place, _ in self.lies] if split == "test" else []


class Boasts(Yard):
    def reached_tasks(self):
        return ["hoe-porch"]


class IsShort(Yard):
    max_turns = 3


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"env": HoldsOut}, "no_new_task"),
        ({"env": Boasts}, "no_new_task"),
        ({"env": IsShort}, "too_many_turns"),
        ({"edit": thinking}, "has_thoughts"),
    ],
)
def test_what_cannot_be_kept_is_counted(changes, reason):
    tries = [grafted(LOST, seed=seed, **changes) for seed in range(4)]
    assert not any(rows.samples for rows in tries) and any(rows.dropped[f"graft_{reason}"] for rows in tries)


def test_the_caps_bound_rows_and_tries():
    assert not any(grafted(LOST, seed=seed, max_good=0).samples for seed in range(4))
    dropped = grafted(LOST, env=Boasts, max_candidates=1).dropped
    assert dropped.pop("graft_over_cap") == 1 and dropped.total() == 1


def test_an_environment_that_may_not_repeat_itself_gets_no_made_up_action():
    class Fickle(Yard):
        repeatable = False

    rows = grafted(LOST, env=Fickle)
    assert not rows.samples and rows.dropped == {"graft_not_repeatable": 1}


def test_names_end_a_clause_and_keep_their_number():
    assert list(shown_in("On the desk 1, you see a mug 12 and a pen. Take care")) == ["desk 1", "mug 12", "pen", "care"]
