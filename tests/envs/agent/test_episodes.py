"""A program scores what it scores alone: its usage, its overflows, its exceptions, and how it is replayed."""

import asyncio

import pytest

from agentr.envs.plays import Diverged
from agentr.errors import ContextOverflow, EnvironmentFault
from agentr.rollout import play_out
from agentr.samplers.base import Completion
from agentr.store.transcripts import read_transcripts
from agentr.types import Ending
from tests.envs.agent.programs import TOOLS
from tests.envs.agent.support import SEARCH, flags_for, options_for, playing
from tests.envs.agent.test_endpoint import HELLO, play
from tests.envs.agent.test_programs import KINDS
from tests.samplers.fake_server import FakeServer, chat
from tests.support import Scripted, actor_of, agentr, in_background, rows_of, sets

WINDOW = 700


def with_a_window(request):
    tokens = sum(len(message.content) for message in request.messages) // 3
    if tokens > WINDOW:
        raise ContextOverflow(f"The prompt has {tokens} tokens.")
    return Completion("next", prompt_tokens=tokens, completion_tokens=4)


def walker(request):
    return ("left", "right")[request.seed % 2]


@pytest.mark.parametrize("trims", ["on usage", "on error"])
def test_an_agent_that_trims_its_history_is_scored_replayed_and_trained(trims, scripted, tmp_path):
    scripted.policy = with_a_window
    options = options_for(tmp_path, "reads_a_ledger", trims=trims)
    given = (*flags_for(options), "--model", "m", "--json")
    assert agentr("eval", *given, "--out", tmp_path / "eval").json["score"] == 1
    (episode,) = read_transcripts(tmp_path / "eval/transcripts.jsonl")
    assert episode.reason == "All six pages were read."
    first_play = rows_of(tmp_path / "notes.jsonl")
    assert first_play[0] == [0, len("Read the ledger.") // 3, 4]

    async def replay():
        async with playing(options) as start:
            await start.replay(episode.turns, use_recorded=False)
            return start.outcome

    assert asyncio.run(replay()) == 1 and rows_of(tmp_path / "notes.jsonl") == first_play * 2
    assert agentr("build-trees", *given, "--out", tmp_path / "run", *SEARCH, *sets(search__depth=9)).exit_code == 0
    assert agentr("splice", tmp_path / "run").exit_code == 0
    samples = tmp_path / "run/iter-01/samples.jsonl"
    trained = [message["content"] for row in rows_of(samples) for message in row["messages"] if message["loss"]]
    assert trained == ["next"] * 6 and "were read" not in samples.read_text()


def test_an_agent_that_dies_of_an_overflow_ends_as_context(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "reads_a_ledger", trims="never")) as episode:
            actor = actor_of(Scripted(with_a_window))
            return await play_out(actor, episode, 20, 0), episode, actor

    ending, episode, actor = asyncio.run(run())
    assert ending is Ending.CONTEXT and actor.counts["context_overflows"] == 1
    assert {turn.reply for turn in episode.turns} == {"next"}


@KINDS
@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ({"error": "MaxTurnsExceeded"}, {}),
        ({"error": "MaxTurnsExceeded", "grouped": True}, {}),
        ({"error": "JSONDecodeError"}, {}),
        ({"error": "StepLimit"}, {"lose_on": ["programs.StepLimit"]}),
    ],
)
def test_an_exception_that_is_the_models_fault_scores_zero(kind, task, setting, tmp_path):
    episode = play(options_for(tmp_path, "raises", kind, **task) | setting, "knock")
    assert episode.done and episode.outcome == 0 and task["error"] in episode.turns[-1].reason
    assert episode.counts["episodes_lost_on_exception"] == 1 and not episode.pool.counts["env_retries"]


@KINDS
@pytest.mark.parametrize(
    ("error", "reply", "setting"),
    [("StepLimit", "knock", {}), ("StepLimit", "knock", {"lose_on": "KeyError"}), ("JSONDecodeError", "{}", {})],
)
def test_any_other_exception_is_a_fault_that_names_lose_on(kind, error, reply, setting, tmp_path):
    with pytest.raises(EnvironmentFault, match=f"list {error} in envs.agent.lose_on"):
        play(options_for(tmp_path, "raises", kind, error=error) | setting, reply)


def test_a_task_that_hits_the_turn_limit_counts_in_the_score_and_keeps_its_tree(scripted, tmp_path):
    scripted.policy = lambda request: "knock" if "-0" in request.messages[0].content else "open"
    options = options_for(tmp_path, "raises", tasks=4, error="StepLimit") | {"lose_on": "StepLimit"}
    given = (*flags_for(options), "--model", "m", "--json")
    scored = agentr("eval", *given)
    assert (scored.exit_code, scored.json["score"], scored.json["tasks"]) == (0, 0.75, 4)
    assert agentr("build-trees", *given, "--out", tmp_path / "run").json["trees"] == 4


def test_a_second_model_name_is_refused_unless_it_is_listed(tmp_path):
    options = options_for(tmp_path, "asks", requests=[HELLO, HELLO | {"model": "gpt-4o"}], reward=0)
    with pytest.raises(EnvironmentFault, match=r"'gpt-4o'.*envs\.agent\.actor.*envs\.agent\.others"):
        play(options, "Hi.")
    assert play(options | {"actor": ["actor", "gpt-4o"]}, "Hi.", "Hi.").done
    assert len(play(options | {"actor": "gpt-4o"}, "Hi.").turns) == 1


@KINDS
def test_a_refused_call_is_named_without_a_traceback(kind, tmp_path):
    with pytest.raises(EnvironmentFault, match=r"envs\.agent\.actor") as raised:
        play(options_for(tmp_path, "votes", kind) | {"actor": "another"})
    assert "Traceback" not in str(raised.value)


def test_a_reply_that_ignored_tool_choice_is_named(tmp_path):
    requests = [HELLO | {"tools": TOOLS, "tool_choice": "required"}]
    with pytest.raises(EnvironmentFault, match="ignored the call's `tool_choice`"):
        play(options_for(tmp_path, "asks", requests=requests, reward="none"), "No.")


def test_a_result_that_matches_errors_is_a_refused_step(tmp_path):
    episode = play(options_for(tmp_path, "walks") | {"errors": "^Blocked"}, "left", "right", "right")
    assert [turn.valid for turn in episode.turns] == [False, True, True]
    prompts = ("Log:", "Log:\nBlocked", "Log:\nBlocked\nMoved", "Log:\nBlocked\nMoved\nBlocked")
    rebuilt = [{"messages": [{"role": "user", "content": f"{text}\nGo."}]} for text in prompts]
    episode = play(options_for(tmp_path, "asks", requests=rebuilt) | {"errors": "^Blocked"}, "a", "b", "c")
    assert [turn.valid for turn in episode.turns] == [False, True, False]


def test_the_value_of_a_listed_variable_is_masked_in_prompts_and_reasons(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", "hunter2-hunter2")
    scripted.policy = lambda request: "Hi."
    given = flags_for(options_for(tmp_path, "blabs") | {"variables": ["SHOP_LOGIN"]})
    assert agentr("eval", *given, "--model", "m", "--out", tmp_path / "eval", "--json").json["score"] == 1
    assert "Log in with <not stored>" in scripted.requests[0].messages[0].content
    assert not any("hunter2" in path.read_text() for path in tmp_path.glob("eval/*.json*"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"errors": "("}, "errors is not a regular expression"),
        ({"lose_on": [1]}, "lose_on must be a name"),
        ({"variables": ["NOT_SET"]}, "is not set"),
        ({"actor": "user", "others.user": "http://127.0.0.1:1/v1"}, "both actor and others"),
    ],
)
def test_a_bad_option_is_named_before_any_model_is_asked(change, named, scripted, tmp_path):
    result = agentr("eval", *flags_for(options_for(tmp_path, "plain") | change), "--model", "m")
    assert result.exit_code == 2 and named in result.stderr and not scripted.requests


def test_tokens_of_other_models_count_against_the_budget(scripted, tmp_path):
    scripted.policy = lambda request: "yes"
    with in_background(
        FakeServer(chat("Hello.") | {"usage": {"prompt_tokens": 900, "completion_tokens": 100}})
    ) as user:
        given = [*flags_for(options_for(tmp_path, "converses")), "--set", f"envs.agent.others.user-1.0={user.url}"]
        result = agentr("eval", *given, "--model", "m", *sets(budget__tokens=1500))
    assert result.exit_code == 1 and "after 2,005 tokens" in result.stderr


def test_a_program_starts_once_for_each_episode(scripted, tmp_path):
    scripted.policy = walker
    given = (*flags_for(options_for(tmp_path, "walks", tasks=6)), "--model", "m", "--json")
    assert agentr("eval", *given, *sets(pool__max_instances=2, eval__from_failure="false")).exit_code == 0
    assert len(rows_of(tmp_path / "notes.jsonl")) == 6
    starts = []
    for size in (4, 512):
        (tmp_path / "notes.jsonl").unlink()
        search = sets(pool__max_instances=size, search__width=2, search__rollouts=2, search__simulations=2)
        assert agentr("build-trees", *given, "--out", tmp_path / str(size), *search).exit_code == 0
        starts.append(len(rows_of(tmp_path / "notes.jsonl")))
    assert starts[0] == starts[1]


def test_prompts_that_hold_the_time_and_an_id_are_searched_and_spliced(scripted, tmp_path):
    scripted.policy = walker
    given = (*flags_for(options_for(tmp_path, "walks")), "--model", "m", "--json", *SEARCH)
    built = agentr("build-trees", *given, "--out", tmp_path / "run").json
    assert built["solved_tasks"] == 1 and "rollouts_diverged" not in built
    assert agentr("splice", tmp_path / "run", "--json").json["good"]


def test_a_replay_that_cannot_follow_shows_the_first_difference(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "forgets")) as episode:
            await episode.act("a")
            await episode.act("b")
            await episode.at(episode.turns).act("c")

    with pytest.raises(Diverged, match=r"step 1 gave .*is open.* and on replay .*is shut"):
        asyncio.run(run())


def test_a_replay_waits_for_the_call_that_was_answered_however_late_it_comes(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "staggers")) as first:
            await asyncio.sleep(0.3)  # as a model would take
            await play_out(actor_of(Scripted(lambda request: request.messages[0].content[-1])), first, 2, 0)
            again = first.at(first.turns[:1])
            await again.take(first.turns[1].as_reply())
            return first, again

    first, again = asyncio.run(run())
    assert first.outcome == again.outcome == 1


def test_recovery_is_measured_on_the_agents_own_stored_failures(scripted, tmp_path):
    scripted.policy = lambda request: "left"
    given = (*flags_for(options_for(tmp_path, "walks", tasks=3)), "--model", "m", "--json")
    start = agentr("eval", *given, "--out", tmp_path / "start")
    assert (start.json["recovery"], start.json["recovery_tasks"]) == (0, 3) and "planted" not in start.stderr
    scripted.policy = lambda request: "right"
    better = agentr(
        "eval", *given, "--out", tmp_path / "better", *sets(eval__failures=tmp_path / "start/failures.json")
    )
    assert (better.json["recovery"], better.json["recovery_tasks"]) == (1, 3)
    replies = {turn.reply for each in read_transcripts(tmp_path / "better/transcripts.jsonl") for turn in each.turns}
    assert replies == {"left", "right"}
