"""Model calls, logged one by one, as episodes: each reply is trained on the prompt that it answered."""

import random

from tests.importers.logged import calling, imported, losses, said, saved, trained

ASK = said("user", "Go.")


def request(messages, reply, **more):
    return {"request": {"messages": messages}, "response": {"choices": [{"message": reply}]}, **more}


def requests(messages, **more):
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return [request(messages[:index], messages[index], **more) for index in replies]


def trace(tmp_path, *calls, options=()):
    """Import calls as one Langfuse trace. Each is a prompt and a reply, or an observation's own fields."""
    calls = [call if isinstance(call, dict) else {"input": call[0], "output": call[1]} for call in calls]
    observations = [{"id": str(n), "type": "GENERATION", "startTime": n + 1} | call for n, call in enumerate(calls)]
    log = saved(tmp_path / "trace.json", {"trace": {"id": "t"}, "observations": observations})
    return imported(log, tmp_path, "--reward", 1, *options)


def test_a_gateways_rows_join_into_their_episodes_in_any_order(tmp_path):
    rows = []
    for task in range(4):
        steps = [
            calling("a"),
            said("tool", "Error: no", tool_call_id="c"),
            calling("b"),
            said("tool", "ok", tool_call_id="c"),
        ]
        rows += requests([said("user", f"Task {task // 2}."), *steps, said("assistant", f"Done {task}.")])
        rows[-1]["reward"] = task % 2
    for number, row in enumerate(rows):
        row["session_id"] = f"made up for request {number}"
    random.Random(0).shuffle(rows)
    result = imported(saved(tmp_path / "log.jsonl", *rows), tmp_path)
    assert [result.json[key] for key in ("format", "episodes", "tasks")] == ["gateway", 4, 2]
    assert sorted((trained(row)[-1], losses(row)) for row in result.rows) == [
        ("Done 1.", [0, 1, 1]),
        ("Done 3.", [0, 1, 1]),
    ]


def test_a_session_holds_calls_that_do_not_extend_each_other(tmp_path):
    rows = [request([said("user", text)], said("assistant", f"{text}!"), session_id="s") for text in "ab"]
    result = imported(saved(tmp_path / "log.jsonl", rows[0], rows[1] | {"reward": 1}), tmp_path)
    assert (result.json["episodes"], list(map(trained, result.rows))) == (1, [["a!"], ["b!"]])


def test_anthropics_and_the_responses_apis_rows_are_joined(tmp_path):
    use = said("assistant", [{"type": "tool_use", "id": "u", "name": "a", "input": {}}])
    failed = said("user", [{"type": "tool_result", "tool_use_id": "u", "content": "no", "is_error": True}])
    call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "Error: no"}
    done = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    rows = [
        ({"system": "Be brief.", "messages": [ASK]}, use),
        (
            {"system": "Be brief.", "messages": [ASK, use, failed]},
            said("assistant", [{"type": "text", "text": "Done."}]),
        ),
        ({"instructions": "Be kind.", "input": "Go."}, {"object": "response", "id": "r1", "output": [call]}),
        (
            {"instructions": "Be kind.", "previous_response_id": "r1", "input": [output]},
            {"object": "response", "output": [done]},
        ),
        ({"previous_response_id": "absent", "input": "More."}, {"object": "response", "output": [done]}),
    ]
    log = saved(tmp_path / "log.jsonl", *({"request": asked, "response": answer} for asked, answer in rows))
    result = imported(log, tmp_path, "--reward", 1)
    assert [[message["role"][0] for message in row["messages"]] for row in result.rows] == [list("suata")] * 2
    assert list(map(losses, result.rows)) == [[0, 1]] * 2 and sum(result.json["dropped"].values()) == 1


def test_agents_that_take_turns_are_each_trained_on_their_own_prompts(tmp_path):
    boss, worker = [said("system", "Boss."), ASK], [said("system", "Worker."), said("user", "Dig.")]
    later = [*boss, calling("delegate"), said("tool", "Dug.", tool_call_id="c")]
    result = trace(tmp_path, (boss, calling("delegate")), (worker, "Dug."), (later, "Done."))
    assert [(row["messages"][0]["content"], trained(row)) for row in result.rows] == [
        ("Boss.", ["", "Done."]),
        ("Worker.", ["Dug."]),
    ]


def test_a_failure_is_seen_in_a_prompt_that_was_trimmed_or_rebuilt(tmp_path):
    trimmed = [said("user", "Summary."), calling("a"), said("tool", "Error: no", tool_call_id="c")]
    assert list(map(losses, trace(tmp_path, ([ASK], calling("a")), (trimmed, "Done.")).rows)) == [[0, 1]]
    prompts = ["Go.", "Go.\nfly\nDENIED", "Go.\nfly\nDENIED\nwalk\nThere."]
    result = trace(tmp_path, *zip(prompts, ("fly", "walk", "stop"), strict=True), options=("--errors", "^DENIED"))
    assert [[message["content"] for message in row["messages"]] for row in result.rows] == [
        [prompts[1], "walk"],
        [prompts[2], "stop"],
    ]


def test_a_discarded_reply_a_failed_call_and_a_grader_are_not_trained(tmp_path):
    grader = {"type": "EVALUATOR", "id": "grader"}, {"parentObservationId": "grader", "input": "GOLD", "output": "1"}
    failed = {"input": [ASK], "level": "ERROR"}
    result = trace(tmp_path, failed, ([ASK], "Not JSON."), ([ASK], '{"a": 1}'), ([ASK], '{"a": 1}'), *grader)
    assert list(map(trained, result.rows)) == [['{"a": 1}']] and "GOLD" not in result.text
    assert len(result.episodes[0].turns) == 2


def test_a_call_that_cannot_be_read_costs_only_itself_and_the_call_that_it_may_have_answered(tmp_path):
    others = ({"query": "x"}, "y"), ([said("narrator", "x")], "y")
    result = trace(tmp_path, ([ASK], "Own."), ([said("user", "Look.")], calling("a")), *others)
    assert list(map(trained, result.rows)) == [["Own."]]
    assert sum(count for reason, count in result.json["changed"].items() if "left out" in reason) == 2
