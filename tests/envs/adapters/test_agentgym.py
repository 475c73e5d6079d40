import asyncio
import itertools
import socket
import threading

import pytest

from agentr.envs.adapters.agentgym.env import AgentGym
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault
from tests.envs.adapters.adapter_support import in_pool, play, played, recorded
from tests.envs.adapters.agentgym_servers import Counting, Recording, scripted, serving

WIN = ["get"] * 3


def observations(episode):
    return [turn.observation for turn in episode.turns]


def test_recorded_textcraft():
    server = Recording(recorded("textcraft-wire.jsonl"))
    with serving(server) as url:
        episode = play(
            "agentgym",
            {"url": url},
            "textcraft_0",
            ["get 1  acacia logs.", "craft 4 acacia planks using 1 acacia logs"],
        )
    assert episode.first.endswith("Goal: craft acacia planks.")
    assert observations(episode) == ["Got 1 acacia logs", "Crafted 4 minecraft:acacia_planks"]
    assert (episode.done, episode.outcome, server.unrecorded) == (True, 1, [])


def test_recorded_sciworld():
    exchanges = recorded("sciworld-wire.jsonl")
    del exchanges[2]  # a step before any reset, which this client never sends
    server = Recording(exchanges)
    actions = ["look at wood cup", "1", "look at wood cup", "open door", "open door", "focus on air"]
    with serving(server) as url:
        env = AgentGym(url)
        assert env.reflection_action == "reflect"
        assert env.resolve_task("3161") == env.resolve_task("sciworld_2861") == "find-living-thing:225"
        assert "living room.\nThis room is called the art studio" in env.reset("sciworld_2861", 0)
        steps = [env.step(action) for action in actions]
        assert [step.valid for step in steps] == [True, True, True, False, True, True]
        assert [step.reward for step in steps] == [0, 0, 0, 0, 0.08, -0.08]
        assert steps[-1].done and env.outcome() == 0
        with pytest.raises(EnvironmentFault, match="has finished"):  # sent with HTTP 200
            env.step("look around")
        env.close()
    assert server.unrecorded == []


def test_recorded_webshop():
    exchanges = recorded("webshop/wire.jsonl")
    server = Recording(exchanges)
    with serving(server) as url:
        episode = play("agentgym", {"url": url}, "webshop_5238", ["search[tea tree]", "bad"])
        with pytest.raises(EnvironmentFault, match="HTTP 500"):
            play("agentgym", {"url": url}, "6910", [])
    assert episode.first == exchanges[2]["response"][0]
    assert [turn.valid for turn in episode.turns] == [True, False]
    assert server.unrecorded == []


def test_default_textcraft_test_ids_are_the_authors():
    ids = [row["item_id"] for row in recorded("agent-r-ids/textcraft_test.json")]
    with serving(Counting()) as url:
        env = AgentGym(url)
    assert sorted(env.tasks("test")) == sorted(map(env.resolve_task, ids))


@pytest.mark.parametrize(("dialect", "size"), [("textcraft", 544), ("SciWorld", 4339), ("webshop", 6910)])
def test_default_splits_cover_each_task_once(dialect, size):
    with serving(scripted("hello", {})) as url:
        env = AgentGym(url, dialect)
    tasks = [task for split in ("train", "validation", "test") for task in env.tasks(split)]
    assert len(tasks) == len(set(tasks)) == size


def test_given_splits(tmp_path):
    (tmp_path / "ids.json").write_text('[{"item_id": "textcraft_31"}]', encoding="utf-16")
    with serving(Counting()) as url:
        env = AgentGym(url, train="5-7, textcraft_9,5", test=[1, "2-3"])
        assert (env.tasks("train"), env.tasks("test")) == (["5", "6", "7", "9"], ["1", "2", "3"])
        env = AgentGym(url, test=str(tmp_path / "ids.json"))
        assert (env.tasks("test"), env.tasks("train")[0]) == (["31"], "32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "alfworld"}, "one of textcraft"),
        ({"dialect": "webshop"}, "says 'This is environment TextCraft"),
        ({"handles": 0}, "handles"),
        ({"timeout": "soon"}, "timeout"),
        ({"train": "0-9", "test": "9-12"}, "share 1 task,"),
        ({"train": "9-0"}, "backwards"),
        ({"train": "0-999999999"}, "more than"),
        ({"train": []}, "no task"),
        ({"test": "544"}, "0 to 543"),
        ({"test": "webshop_3"}, "not a task id"),
    ],
)
def test_bad_options(options, message):
    with serving(Counting()) as url, pytest.raises(ValueError, match=message):
        AgentGym(url, **options)


def test_bad_addresses_are_not_repeated():
    with serving(Counting()) as url:
        for bad in (url.replace("//", "//me:secret@"), f"{url}?key=secret", f"{url}secret", "secret://", 8):
            with pytest.raises(ValueError, match="url must") as error:
                AgentGym(bad)
            assert "secret" not in str(error.value)


def test_unknown_and_absent_servers():
    with serving(scripted("hello", {})) as url, pytest.raises(ValueError, match="Set dialect"):
        AgentGym(url)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(EnvironmentFault, match="Check that the AgentGym server runs"):
            AgentGym(f"127.0.0.1:{unused.getsockname()[1]}")


def sciworld(*steps, name="boil"):
    start = {"task_name": name, "var_num": 0, "task_description": "Boil.", "observation": "A room."}
    replies = [{"observation": text, "score": score, "done": done} for text, score, done in steps]
    return scripted("This is environment ScienceWorld.", {"/create": [{"id": 0}], "/reset": [start], "/step": replies})


def test_a_running_score_is_not_summed_and_done_is_not_success():
    with serving(sciworld(("a", 0, False), ("b", 25, False), ("c", 25, True))) as url:
        episode = play("agentgym", {"url": url}, "boil:0", ["wait"] * 3)
    assert ([turn.reward for turn in episode.turns], episode.outcome, episode.done) == ([0, 0.25, 0], 0.25, True)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (sciworld(("java.lang.NullPointerException", 0, False)), "as its observation"),
        (sciworld(("a", 101, False)), "score 101"),
        (sciworld((None, 0, False)), "no str at 'observation'"),
        (sciworld(("a", 0, False), name="melt"), "numbers its tasks in another way"),
    ],
)
def test_sciworld_faults(server, message):
    with serving(server) as url, pytest.raises(EnvironmentFault, match=message):
        play("agentgym", {"url": url}, "boil:0", ["wait"])


def test_webshop_marks_silent_refusals_and_hides_the_score():
    page = {"state": "Item", "reward": 0.0, "done": False}
    last = {"state": "Thank you for shopping with us! [SEP] Your score [SEP] 0.75", "reward": 0.75, "done": True}
    replies = {
        "/create": [77],
        "/reset": [["Item", None]],
        "/step": [page] * 4 + [last],
        "/available_actions": [{"clickables": ["search", "red", "buy now"]}],
    }
    with serving(scripted("ok", replies)) as url:
        assert AgentGym(url).max_instances == 1
        actions = ["click[Red]", "click[blue]", "click[search]", "Click[red]", "click[Buy Now]"]
        episode = play("agentgym", {"url": url}, "3", actions)
    assert [turn.valid for turn in episode.turns] == [True, False, False, False, True]
    assert (episode.turns[-1].observation, episode.outcome) == ("Thank you for shopping with us!", 0.75)


def test_webshop_keeps_its_handle_through_a_failed_reset():
    replies = {"/create": [77, 78, 79], "/reset": [500, ["Start", None]], "/list_envs": [[77]]}
    with serving(scripted("ok", replies)) as url:
        assert play("agentgym", {"url": url}, "3", []).first == "Start"
    assert replies["/create"] == [78, 79]


@pytest.mark.parametrize("trouble", [None, (500, "Internal Server Error"), (200, {"error": "boom"}), (200, "?")])
def test_a_step_whose_reply_is_lost_is_replayed_and_never_resent(trouble):
    server, steps = Counting(), itertools.count(1)
    server.trouble = lambda path, body: trouble if path == "/step" and next(steps) == 2 else False
    with serving(server) as url:
        assert observations(play("agentgym", {"url": url}, "1", WIN)) == ["Got 1", "Got 2", "Got 3"]
    assert server.created == server.closed == 2


def test_two_hundred_episodes_with_faults_and_a_hang_leak_no_handle():
    server, finished, failed = Counting(), threading.Event(), set()

    def trouble(path, body):
        task = body["data_idx"] if path == "/reset" else None
        if task is None or task in failed or (task % 7 and task != 100):
            return False
        failed.add(task)
        if task == 100:
            finished.wait(30)
        return 200, {"error": "boom"}

    async def scenario(pool):
        return await asyncio.gather(*(played(pool, str(task), ["dance"]) for task in range(200)))

    server.trouble = trouble
    with serving(server) as url:
        episodes = in_pool("agentgym", {"url": url, "handles": 3, "timeout": 1}, scenario)
        finished.set()
    assert {(*observations(e), e.turns[0].valid) for e in episodes} == {("Could not execute dance", False)}
    assert len(failed) == 30 and server.most_open <= 3
    assert server.created == server.closed <= 3 + len(failed)


def test_handles_that_cannot_be_closed_are_reused_unless_one_timed_out():
    server, finished = Counting(can_close=False), threading.Event()
    with serving(server) as url:
        assert [play("agentgym", {"url": url}, "1", WIN).outcome for _ in range(3)] == [1, 1, 1]
        assert server.created == 1
        server.trouble = lambda path, body: path == "/step" and body["id"] == 0 and finished.wait(30) and None
        assert play("agentgym", {"url": url, "timeout": 1}, "1", WIN).outcome == 1
        finished.set()
    assert server.created == 2


def test_episodes_never_share_a_handle_after_the_server_restarts():
    server = Counting()

    async def scenario(pool):
        first, second = [await Episode.start(pool, task, 0) for task in ("1", "2")]
        await first.act("get")
        server.restart()
        for episode in (second, second, first, second, first):
            await episode.act("get")
        return first, second

    with serving(server) as url:
        for episode in in_pool("agentgym", {"url": url}, scenario):
            assert observations(episode) == ["Got 1", "Got 2", "Got 3"]
