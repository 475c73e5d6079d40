import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

from agentr.envs.builtin.qa.dataset import load_dataset
from agentr.envs.builtin.qa.env import MultiHopQA
from agentr.envs.builtin.qa.metrics import exact_match, f1, holds_answer, words
from agentr.envs.builtin.qa.rewards import form_of
from agentr.envs.episode import Episode
from agentr.envs.tools.grammar import read_action
from agentr.errors import EnvironmentFault, UsageError
from tests.envs.builtin.qa_questions import as_on_the_hub, hotpot, musique, write_questions
from tests.envs.test_tools import call
from tests.support import ROOT, Scripted, agentr, in_background, pool_of, sets

REAL = ROOT.parent / "shared/data/qa"
MISS, HIT, BAD = call("search", query="Ada Brill"), call("search", query="Arlow town"), call("search")
RIGHT, WRONG = "<answer>Wend</answer>", "<answer>Sarn</answer>"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(write_questions(tmp_path_factory.mktemp("qa")))


def play(data, *replies, **options):
    async def run():
        async with pool_of(MultiHopQA, data=data, **{"passages": 1} | options) as pool:
            episode = await Episode.start(pool, "q0", 0)
            for reply in replies:
                await episode.take(pool.grammar.parse(reply))
            return episode

    return asyncio.run(run())


def demonstrations(split, **options):
    async def run():
        async with pool_of(MultiHopQA, timeout=60, **options) as pool:
            episodes = [await Episode.start(pool, task, 0) for task in await pool.tasks(split)]
            for episode in episodes:
                for action in await episode.solution():
                    await episode.act(action)
            return episodes

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "accepted", "match", "overlap"),
    [
        ("The  Wend.", ["wend"], 1, 1),
        ("river river Wend", ["River Wend", "Ouse"], 0, 0.8),
        ("yes it is", ["yes"], 0, 0),
        ("no", ["no way"], 0, 0),
        ("Saint-Malo", ["Saint Malo"], 0, 0),
        ("", ["Wend"], 0, 0),
    ],
)
def test_the_official_metrics(answer, accepted, match, overlap):
    assert (exact_match(answer, accepted), f1(answer, accepted)) == (match, overlap)


def test_an_answer_is_retrieved_as_whole_words_and_never_as_yes_or_no():
    assert holds_answer("On the WEND, north.", ["Wend"])
    assert not holds_answer("Wendover has no river.", ["Wend", "no", "?"])


@pytest.mark.parametrize(
    ("reward", "replies", "rewards"),
    [
        ("agent-r1", [HIT, RIGHT], [0, 1]),
        ("agent-r1", [HIT, WRONG], [0, 0]),
        ("agent-r1", [RIGHT], [-0.5]),
        ("agent-r1", [BAD, RIGHT], [0, -0.5]),
        ("agent-r1", [HIT, "Wend"], [0, -0.5]),
        ("agent-r1", ["Wend"], [-1]),
        ("mt-grpo", [HIT, RIGHT], [0.7, 1.9]),
        ("mt-grpo", [MISS, "<answer>the Wend</answer>"], [0.2, 0.9]),
        ("mt-grpo", [HIT, HIT, WRONG], [0.7, 0, 0.4]),
        ("mt-grpo", [BAD, HIT, WRONG], [0, 0.6, 0.4]),
        ("mt-grpo", [HIT, "<think>hm"], [0.7, 0.2]),
        ("mt-grpo", [MISS, MISS, HIT], [0.2, 0, 0.4]),  # a search too many ends the episode, and earns no turn reward
        ("mt-ppo", [MISS, HIT, RIGHT], [0, 0.2, 1]),
        ("mt-ppo", [HIT, WRONG], [0.3, 0.2]),
        ("mt-ppo", [BAD, RIGHT], [-0.3, -1]),
        ("mt-ppo", [""], [-1]),
        ("exact-match", [HIT, RIGHT], [0, 1]),
    ],
)
def test_turn_rewards_come_first_and_the_outcome_reward_on_the_last_turn(data, reward, replies, rewards):
    episode = play(data, *replies, reward=reward, searches=2)
    assert [turn.reward for turn in episode.turns] == pytest.approx(rewards)
    assert episode.done and episode.outcome == (replies[-1] == RIGHT or "the Wend" in replies[-1])


def test_reasoning_is_part_of_the_form_when_it_is_asked_for(data):
    assert form_of(f"<think>a</think>{RIGHT}", "answer", reasoning=True) == (True, 1, 1)
    for unreasoned in (f"a</think>{RIGHT}", f"</think>{RIGHT}", "<answer>a </think> b</answer>"):
        assert not form_of(unreasoned, "answer", reasoning=True).right
        assert form_of(unreasoned, "answer", reasoning=True).layout <= form_of(RIGHT, "answer", reasoning=True).layout
    assert form_of(RIGHT, "answer", reasoning=True) == (False, pytest.approx(0.6), 1)
    assert form_of(f"So <answer>{RIGHT}", "answer", reasoning=False) == (False, pytest.approx(0.8), 0.5)
    assert form_of('{"name": "search"}', "tool_call", reasoning=False) == (True, 1, 1)
    assert play(data, HIT, RIGHT, reasoning=True).turns[-1].reward == -1
    assert {e.turns[-1].reward for e in demonstrations("test", data=data, reasoning=True)} == {1}


def test_measures(data):
    assert play(data).measures == dict.fromkeys(("tool_execution", "answer_retrieved", "exact_match", "f1"), 0)
    measures = play(data, BAD, HIT, "<answer>river Wend</answer>").measures
    assert measures == {"tool_execution": 0.5, "answer_retrieved": 1, "exact_match": 0, "f1": pytest.approx(2 / 3)}


def test_the_short_options(data):
    episode = play(data, "<search>Arlow town</search>", protocol="tags", terse=True, passage_characters=12)
    assert episode.turns[0].observation == "Arlow: Arlow is a ..." and not episode.turns[0].from_tool
    assert len(episode.opening.messages[0].content) < 100 and episode.pool.grammar.stop == ("</search>", "</answer>")
    assert [play(data, call("search", query=query)).turns[0].valid for query in ("zzz the", " ")] == [True, False]


def test_the_baselines_in_eval(data, monkeypatch):
    sampler = Scripted(lambda request: "Tave")
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *arguments, **options: sampler)

    def score(baseline):
        server = ("--backend", "openai", "--server", "http://127.0.0.1:9/v1", "--model", "m")  # never asked
        options = sets(envs__qa__data=data, envs__qa__baseline=baseline, eval__recovery="false")
        sampler.requests.clear()
        result = agentr("eval", "--env", "qa", *server, *options, "--json").json
        shown = " ".join(message.content for message in sampler.requests[0].messages)
        assert result["invalid_share"] == (baseline == "none")  # a reply that is scored as an answer is not invalid
        return result["score"], "painter" in shown, bool(sampler.requests[0].tools)

    assert score("naive-rag") == (0.5, True, False)
    assert score("Base-Tool-Call") == (0.5, False, True)
    assert score("none") == (0, False, True)


@pytest.mark.parametrize("make", [hotpot, musique])
def test_a_demonstration_follows_the_hops_in_the_order_that_they_become_known(make, tmp_path):
    episode = demonstrations("train", data=str(write_questions(tmp_path, make)), passages=1)[0]
    assert [read_action(turn.action)[1][0].arguments["query"] for turn in episode.turns[:-1]] == ["Ada Brill", "Arlow"]
    assert episode.measures == dict.fromkeys(episode.measures, 1)


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real questions")
def test_real_demonstrations_use_only_words_that_were_shown():
    episodes = demonstrations("train", data=str(REAL))
    assert len(episodes) == 200 and all(episode.turns[-1].reward == 1 for episode in episodes)
    assert sum(episode.measures["answer_retrieved"] for episode in episodes) > 130
    for episode in episodes:
        shown = set(words(episode.first))
        for turn in episode.turns[:-1]:
            assert shown.issuperset(words(read_action(turn.action)[1][0].arguments["query"]))
            shown.update(words(turn.observation))


def loaded(path, rows, test=()):
    path.write_text(json.dumps(rows))
    return load_dataset((str(path),), tuple(map(str, test)))


def test_every_layout_gives_the_same_questions(tmp_path):
    rows = [hotpot(n) for n in range(8)]
    clean = loaded(tmp_path / "a.json", rows)
    assert (len(clean.splits["train"]), len(clean.splits["test"]), len(clean.passages)) == (6, 2, 16)
    pq.write_table(pa.Table.from_pylist([as_on_the_hub(row) for row in rows]), tmp_path / "b.parquet")
    lines = "\r\n\r\n".join(json.dumps({key.upper(): value for key, value in row.items()}) for row in rows[::-1])
    (tmp_path / "c.txt").write_bytes(lines.encode("utf-16"))
    assert load_dataset((str(tmp_path / "b.parquet"),), ()) == load_dataset((str(tmp_path / "c.txt"),), ()) == clean
    other = loaded(tmp_path / "d.json", [musique(n) for n in range(8)])
    assert other.passages == clean.passages and other.questions["q0"].answers == ("Wend", "River Wend")


def test_the_hub(tmp_path, monkeypatch):
    files = {"distractor/train-0.parquet": range(5), "distractor/validation-0.parquet": [5], "fullwiki/test.json": []}

    def download(repo, name, **options):
        pq.write_table(
            pa.Table.from_pylist([as_on_the_hub(hotpot(n)) for n in files[name]]), tmp_path / Path(name).name
        )
        return tmp_path / Path(name).name

    info = SimpleNamespace(sha="0", siblings=[SimpleNamespace(rfilename=name) for name in files])
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda self, repo, timeout: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_dataset(("HotpotQA",), ()).splits == {"train": [f"q{n}" for n in range(5)], "test": ["q5"]}


def test_a_folder_gives_all_its_held_out_files_and_names_those_it_leaves(tmp_path, caplog):
    for n, name in enumerate(("a_train.json", "a_dev.json", "b-validation.json", "a_test.json")):
        (tmp_path / name).write_text(json.dumps([hotpot(n)]))
    assert load_dataset((str(tmp_path),), ()).splits == {"train": ["q0"], "test": ["q2", "q1"]}
    assert "another config or split (1)" in caplog.text


def test_what_is_left_out_is_counted_and_no_test_question_is_trained_on(tmp_path, caplog):
    (tmp_path / "held.json").write_text(json.dumps([hotpot(0)]))
    rows = [hotpot(0) | {"_id": "other"}, hotpot(1), hotpot(1), hotpot(2) | {"answer": ""}]
    rows.append(musique(3) | {"answerable": False})
    assert loaded(tmp_path / "a.json", rows, [tmp_path / "held.json"]).splits == {"train": ["q1"], "test": ["q0"]}
    for note in ("also in test (1)", "a repeat (1)", "no answer (1)", "unanswerable (1)"):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{"text": "x"}], "line 1: expected question and answer"),
        ([hotpot(0) | {"context": [["a"]]}], "must be a pair"),
        ([hotpot(0) | {"answer": {}}], "an answer must be text"),
        ([hotpot(0), hotpot(1) | {"_id": "q0"}], "two different questions"),
        ([{"question": "Why?", "answer": "So."}], "without paragraphs"),
        ([], "holds no question"),
    ],
)
def test_a_bad_file_is_refused(rows, said, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(rows))
    with pytest.raises(UsageError, match=said):
        play(str(tmp_path / "a.json"))


@pytest.mark.parametrize(
    "option", [{"reward": "best"}, {"searches": 0}, {"url": "here"}, {"url": "http://me:key@127.0.0.1/retrieve"}]
)
def test_a_bad_option_is_named(data, option):
    with pytest.raises(UsageError, match=f"{next(iter(option))}") as raised:
        play(data, **option)
    assert "me:key" not in str(raised.value)


@asynccontextmanager
async def retrieving(answer, seen):
    async def retrieve(request):
        seen.append((await request.json(), request.headers.get("Authorization")))
        return answer()

    app = web.Application()
    app.router.add_post("/retrieve", retrieve)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/retrieve"
    finally:
        await runner.cleanup()


def test_a_retrieval_server_is_asked_once_and_its_result_recorded(data):
    hits = [{"document": {"contents": '"Arlow"\nOn the Wend.'}, "score": 1}, {"title": "Holt", "text": "A town."}]

    async def run(url):
        async with pool_of(MultiHopQA, data=data, url=url, api_key="k") as pool:
            episode = await Episode.start(pool, "q0", 0)
            turn, again = await episode.act(HIT), episode.at(episode.turns)
            await again.act(RIGHT)
            return turn.observation, again.measures["answer_retrieved"]

    with in_background(retrieving(lambda: web.json_response({"result": [hits]}), seen := [])) as url:
        assert asyncio.run(run(url)) == ("Arlow: On the Wend.\nHolt: A town.", 1)
    assert seen == [({"queries": ["Arlow town"], "topk": 3, "return_scores": True}, "Bearer k")]


@pytest.mark.parametrize(
    "answer", [{"status": 500}, {"text": "<html>"}, {"text": '{"result": [[1]]}'}, {"text": '{"result": [{}]}'}]
)
def test_a_failing_server_is_a_fault_and_never_a_reward(data, answer):
    with (
        in_background(retrieving(lambda: web.Response(**answer), [])) as url,
        pytest.raises(EnvironmentFault, match="retrieval server"),
    ):
        play(data, HIT, url=url)


@pytest.mark.parametrize("reward", ["agent-r1", "mt-grpo", "mt-ppo"])
@pytest.mark.parametrize("searches", [[], [f"<think>Look.</think>{HIT}"]])
def test_stalling_until_the_cap_earns_what_giving_no_answer_earns(data, reward, searches):
    async def stalled():
        async with pool_of(MultiHopQA, data=data, passages=1, reward=reward, reasoning=True) as pool:
            episode = await Episode.start(pool, "q0", 0)
            for reply in [*searches, call("wait")]:
                await episode.take(pool.grammar.parse(reply))
            assert episode.turns[-1].reflection
            return await episode.out_of_turns()

    assert asyncio.run(stalled()) == play(data, *searches, "Hm.", reward=reward, reasoning=True).turns[-1].reward
