"""Online RL as a user runs it, with a tiny real model that both samples and learns."""

import json
import re
from collections import Counter
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

from agentr.config import Algorithm
from agentr.samplers.local.sampler import TransformersSampler
from agentr.seeds import derive_seed
from tests.support import agentr, rows_of, sets

HERE = "tests.online_rl.test_rl"
SEEN = []


class Doors:
    """Two turns, of which each should be `take`. Its demonstrations, half right, teach the format."""

    instructions = ""
    blocking = False
    max_turns = 2

    def tasks(self, split):
        return [f"{split}{number}" for number in range(12)]

    def reset(self, task, seed):
        self.task, self.turns = task, 0
        SEEN.append((task, seed))
        return "key"

    def step(self, action):
        self.turns += 1
        return "note", 0.5 if action == "take" else 0.01, self.turns == 2

    def demonstration(self):
        return [("take", "search")[bit] for bit in divmod(int(self.task.removeprefix("train")) % 4, 2)]


class Stumbling(Doors):
    """A slip wastes a turn of the actor's, and none of the game's."""

    max_turns = 4

    def step(self, action):
        return ("note", 0.0, False) if action == "slip" else super().step(action)

    def wrong_actions(self):
        return ["slip"]


class Fading(Doors):
    """Its validation tasks pay for the opposite of what its training tasks do, so every step does harm."""

    def step(self, action):
        if self.task.startswith("validation"):
            action = {"take": "search", "search": "take"}.get(action, action)
        return super().step(action)


class Unsplit(Doors):
    def tasks(self, split):
        return [] if split == "validation" else super().tasks(split)


class Hopeless(Doors):
    def step(self, action):
        return "note", 0.0, True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("learner"), initializer_range=0.5, hidden_size=48)


@pytest.fixture(scope="module")
def warm(model, tmp_path_factory):
    run = tmp_path_factory.mktemp("warm") / "run"
    given = sets(warm_start__demonstrations=12, warm_start__epochs=60, warm_start__batch_rows=12, eval__tasks=1)
    given += sets(train__learning_rate=1e-2, train__gradient_checkpointing="false", sampling__max_tokens=6)
    result = agentr("self-train", "--iters", 0, "--env", f"{HERE}:Doors", "--model", model, "--out", run, *given)
    assert result.exit_code == 0, result.stderr
    return run


@pytest.fixture
def rl(model, warm, tmp_path):
    def run(*more, out="run", env="Doors"):
        given = sets(rl__groups=4, rl__group_size=8, rl__learning_rate=2e-3, rl__validate_every=0, eval__temperature=1)
        given += sets(sampling__max_tokens=6, eval__recovery="false", eval__from_failure="false", engine__cache_gb=0.01)
        given += sets(train__gradient_checkpointing="false", engine__dtype="float32")
        place = ("--env", f"{HERE}:{env}", "--model", model, "--adapter", warm, "--out", tmp_path / out)
        result = agentr("rl", *place, "--json", *given, *more)
        result.steps = [line for line in lines(tmp_path / out) if line["stage"] == "rl"]
        return result

    return run


def lines(run):
    return rows_of(run / "metrics.jsonl") if (run / "metrics.jsonl").exists() else []


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_reward_rises_with_every_algorithm(algorithm, rl):
    result = rl("--algorithm", algorithm, "--steps", 5, *sets(sampling__temperature=0.8))
    assert result.exit_code == 0, result.stderr
    assert result.steps[0]["outcome"] < 0.7 and result.steps[-1]["outcome"] > 0.8
    assert result.json["after"]["score"] > result.json["before"]["score"]
    # A sampler that kept an old adapter would differ from the trainer.
    assert max(step["logprob_gap"] for step in result.steps) < 1e-3


def test_rollouts_share_a_task_and_each_has_its_own_noise(rl):
    SEEN.clear()
    rl("--steps", 1)
    trained = {start for start in SEEN if start[0].startswith("train")}
    assert list(Counter(task for task, _ in trained).values()) == [8] * 4
    assert len({seed for _, seed in trained}) == 32


def test_tree_grpo_samples_fewer_turns_than_it_trains(rl, monkeypatch):
    asked, sample = [], TransformersSampler.sample
    monkeypatch.setattr(TransformersSampler, "sample", lambda self, r: asked.append(r.logprobs) or sample(self, r))
    (step,) = rl("--algorithm", "tree-grpo", "--steps", 1, *sets(rl__branch_rounds=2)).steps
    assert (step["rollouts"], step["turns"]) == (32, 2) and 8 * 2 + 24 < sum(asked) < 32 * 2


def test_a_resumed_run_has_the_optimiser_and_the_critic_of_an_unbroken_one(rl, tmp_path):
    given = ("--algorithm", "ppo", *sets(rl__kl=0.01, rl__minibatches=2, rl__epochs=2, rl__validate_every=2))
    whole = rl(*given, "--steps", 4, out="whole")
    assert rl(*given, "--steps", 3).json["steps"] == 3
    damaged = tmp_path / "run/rl/step-000003/state.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:100])
    resumed = rl(*given, "--steps", 4)
    assert "taken again" in resumed.stderr and "after step 2" in resumed.stderr
    assert [step["reward"] for step in resumed.steps] == [step["reward"] for step in whole.steps]
    for name in ("rl/step-000004/state.safetensors", "iter-01/adapter/adapter_model.safetensors"):
        ours, theirs = (load_file(tmp_path / out / name) for out in ("run", "whole"))
        assert all(torch.allclose(ours[key], theirs[key], atol=1e-6) for key in theirs)
    assert load_file(tmp_path / "run/rl/step-000004/state.safetensors")["critic.weight:exp_avg"].any()
    assert resumed.json["best"]["step"] == whole.json["best"]["step"] and whole.steps[-1]["kl"] > 0
    refused = rl(*given, "--steps", 5, *sets(rl__learning_rate=1))
    assert refused.exit_code == 2 and "rl.learning_rate" in refused.stderr
    assert "past step 2" in rl(*given, "--steps", 2).stderr


def test_the_critic_has_its_own_learning_rate(rl, tmp_path):
    rl("--algorithm", "ppo", "--steps", 1, *sets(rl__value_learning_rate=0.125, rl__group_size=2))
    critic = load_file(tmp_path / "run/rl/step-000001/state.safetensors")["critic.weight"]
    assert critic.abs().max().item() == pytest.approx(0.125, rel=0.01)  # it starts at 0, and Adam moves by the rate


def test_clip_low_holds_back_the_tokens_that_fell(rl):
    given = sets(rl__epochs=2, rl__warmup_steps=0, rl__groups=2, rl__clip_high=100, rl__max_logprob_gap=100)
    tight, loose = (rl("--steps", 1, *given, *sets(rl__clip_low=low), out=str(low)).steps[0] for low in (0.001, 0.999))
    assert tight["clipped_share"] > 0 == loose["clipped_share"]


def test_reasoning_is_probed_as_often_as_asked(rl, monkeypatch):
    monkeypatch.setattr("agentr.online_rl.learner.probe_reasoning", lambda *_: {"input_dependence": 1.0})
    steps = rl("--steps", 3, *sets(rl__probe_every=2, rl__groups=1, rl__group_size=2)).steps
    assert ["input_dependence" in step for step in steps] == [True, False, True]


def test_a_best_step_that_kept_only_its_means_is_validated_again_to_be_paired(rl, tmp_path):
    given = sets(rl__validate_every=3, rl__learning_rate=6e-3)
    rl("--steps", 1, *given, env="Fading")
    stored = {path: path.read_text() for path in tmp_path.glob("run/rl/validation-*.json")}
    for path in stored:
        path.unlink()
    resumed = rl("--steps", 3, *given, env="Fading").json
    assert resumed["best"]["score"] == max(each["score"] for each in resumed["validations"])
    (again,) = (path for path in stored if path.exists())
    assert json.loads(again.read_text())["episodes"] == json.loads(stored[again])["episodes"]


def test_a_finished_run_loads_no_model_and_reports(rl, tmp_path, monkeypatch):
    first = rl("--steps", 1)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *_: pytest.fail("a sampler was made"))
    assert rl("--steps", 1).json == first.json
    assert agentr("report", tmp_path / "run").exit_code == 0


def test_a_stale_sampler_stops_the_run(rl, warm, monkeypatch):
    use = TransformersSampler.use
    monkeypatch.setattr(TransformersSampler, "use", lambda self, _: use(self, warm / "iter-00/adapter"))
    result = rl("--steps", 8, *sets(rl__max_logprob_gap=0.02))
    assert result.exit_code == 1 and "not the same policy" in result.stderr and 0 < len(result.steps) < 8


def test_a_collapse_warns_once_and_on_request_stops_with_the_best_adapter(rl, tmp_path):
    given = sets(rl__keep_top_p=0.9, rl__validate_every=2, rl__validation_tasks=1)
    result = rl("--steps", 9, *given, *sets(rl__stop_on_collapse="true"), env="Hopeless")
    assert result.json["steps"] == 5 and "differed" in result.json["stopped"]
    assert result.json["dropped"] == {"filtered": 5 * 32} and result.json["best"]["step"] == 4
    assert json.loads((tmp_path / "run/iter-01/train.json").read_text())["step"] == 4
    went_on = rl("--steps", 7, *given, env="Hopeless")
    assert went_on.json["steps"] == 7 and sum("differed" in text for text in went_on.json["warnings"]) == 1


def test_the_best_adapter_is_reported_beside_the_last_and_may_be_the_start(rl, warm, tmp_path):
    result = rl("--steps", 5, *sets(rl__validate_every=3, rl__learning_rate=6e-3), env="Fading")
    first, *later = result.json["validations"]
    assert [each["step"] for each in later] == [3, 5] and all(each["score"] < first["score"] for each in later)
    assert result.json["best"] == first | {"adapter": str(tmp_path / "run/rl/best-000000")}
    assert "worse than the one that RL started from" in result.json["warnings"][-1]
    best, start, last = (
        load_file(f"{folder}/adapter_model.safetensors")
        for folder in (result.json["best"]["adapter"], warm / "iter-00/adapter", result.json["last_adapter"])
    )
    assert all(torch.equal(best[key], start[key]) and not torch.equal(last[key], start[key]) for key in start)
    run, to = tmp_path / "run", tmp_path / "export"
    assert agentr("export", run, "--format", "adapter", "--iteration", "best", "--to", to).exit_code == 0
    exported = load_file(to / "adapter_model.safetensors")
    assert all(torch.equal(exported[key], start[key]) for key in start)
    card = (to / "README.md").read_text()
    assert "from RL step 0" in card and "\n| 0 |" in card and "\n| 1 |" not in card  # that score is the last adapter's
    of_best, of_last = (agentr("eval", "--adapter", run, "--json", *more) for more in ([], ["--iteration", "last"]))
    assert (of_best.json["score"], of_last.json["score"]) == tuple(result.json[k]["score"] for k in ("before", "after"))
    assert "RL step 0 of" in of_best.stderr and result.json["adapter"] == result.json["best"]["adapter"]


def test_validation_tasks_are_never_trained_on_even_if_a_task_file_or_the_warm_start_would(rl, tmp_path):
    (tmp_path / "tasks.txt").write_text("\n".join(Unsplit().tasks("train")))
    SEEN.clear()
    given = sets(rl__validate_every=9, rl__groups=12, rl__group_size=2, warm_start__demonstrations=12)
    result = rl("--steps", 1, "--tasks", tmp_path / "tasks.txt", *given, env="Unsplit")
    assert result.exit_code == 0, result.stderr
    validated = {task for task, seed in SEEN if seed == derive_seed("evaluation", "unsplit", task) and "train" in task}
    others = {task for task, seed in SEEN if seed != derive_seed("evaluation", "unsplit", task) and "train" in task}
    assert len(validated) == 1 and len(others) == 11 and validated.isdisjoint(others)


def test_a_share_of_the_groups_starts_after_a_mistake_and_recovery_is_validated(rl, tmp_path):
    given = sets(rl__groups=2, rl__validate_every=9, eval__recovery="true")
    result = rl("--steps", 4, *given, env="Stumbling")
    assert [step["starts"] for step in result.steps] == [{"plain": 2}, {"plain": 1, "planted": 1}] * 2
    assert [step["recovery"] is None for step in result.steps] == [True, False] * 2
    assert result.json["starts"] == {"plain": 6, "planted": 2}
    # Four steps teach little recovery, so which of the two validations shows some is down to chance.
    before, after = (line["recovery"] for line in lines(tmp_path / "run") if line["stage"] == "validation")
    assert max(before, after) > 0 and result.json["best"]["recovery"] == after
    assert max(step["logprob_gap"] for step in result.steps) < 1e-3 and not result.json["warnings"]


def test_a_turn_cap_without_room_to_recover_is_named(rl):
    result = rl("--steps", 1, *sets(rl__max_turns=3), env="Stumbling")
    (warning,) = result.json["warnings"]
    assert "ends after 3 turns" in warning and "take 4 or more" in warning and "rl.max_turns" in result.stderr


def test_metrics_are_appended_and_a_step_that_was_cut_off_has_one_line(rl, tmp_path, monkeypatch):
    files, use, metrics = [], TransformersSampler.use, tmp_path / "run/metrics.jsonl"

    def noting(self, adapter):
        if adapter.name.startswith("step-"):
            files.append(metrics.open("rb"))  # held open, so that a file written anew cannot take its number
        return use(self, adapter)

    monkeypatch.setattr(TransformersSampler, "use", noting)
    whole = rl("--steps", 4)
    assert len(files) == 3 and {file.read().count(b'"stage":"rl"') for file in files} == {4}
    (tmp_path / "run/rl/step-000004/state.safetensors").unlink()
    assert [step["reward"] for step in rl("--steps", 4).steps] == [step["reward"] for step in whole.steps]
    for file in files:
        file.close()


def test_a_run_keeps_the_rl_settings_that_a_later_command_leaves_out(rl, tmp_path):
    rl("--steps", 1, *sets(rl__warmup_steps=0, rl__after_mistake=0), env="Stumbling")
    config = json.loads((tmp_path / "run/config.json").read_text())
    del config["earlier_defaults"], config["settings"]["rl"]["after_mistake"]  # as in a run from before that setting
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    assert rl("--steps", 2, env="Stumbling").json["starts"] == {"plain": 8}
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["rl"]["warmup_steps"] == 0


def test_rollouts_without_an_outcome_are_counted_and_never_trained(rl):
    result = rl("--steps", 1, *sets(train__max_length=8))
    assert result.exit_code == 1 and "32 too_long" in result.stderr
    result = rl("--steps", 1, *sets(sampling__context=24), out="short")
    assert result.exit_code == 1 and re.search(r"32 context_overflow", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--backend", "openai", "--server", "http://127.0.0.1:1/v1"], "cannot do RL"),
        (["--algorithm", "sarsa"], "rl.algorithm"),
        (["--set", "sampling.top_p=0.9"], "top_p"),
        (["--set", "rl.group_size=1"], "rl.group_size"),
        (["--set", "rl.estimator=ppo"], "rl.estimator"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, named, tmp_path):
    result = agentr("rl", "--env", "bandit", "--model", "m", "--out", tmp_path / "run", *arguments)
    assert result.exit_code == 2 and named in result.stderr and not (tmp_path / "run").exists()
