"""What the report holds, for each kind of folder. test_browser.py opens it."""

import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentr.errors import EnvironmentFault, RequestFault
from agentr.report import charts
from agentr.report.contents import gather
from agentr.report.curves import iteration_charts, rl_alarms, rl_charts
from agentr.stages.audit import current_audit
from tests.report import runs
from tests.store.test_authors_trees import roof
from tests.support import agentr, rows_of


def report(folder, *more):
    result = agentr("report", folder, "--json", *more)
    assert result.exit_code == 0, result.stderr
    result.page = Path(result.json["path"]).read_text()
    result.sections = re.findall(r'<section id="(\w+)"', result.page)
    return result


def contents_of(run, room=10**8):
    return gather(run.folder, current_audit, room)


def stages(contents, number):
    return {
        (group.title, stage.name): (stage.kept, {loss.reason: loss.amount for loss in stage.losses})
        for group in contents.funnels[number]
        for stage in group.stages
    }


def trees_only(folder):
    run = runs.sample_run(folder)
    for path in (run.iteration(1).samples, run.iteration(1).splice_report, run.metrics):
        path.unlink()


def imported(folder):
    folder.with_name("search_results_0.json").write_text(json.dumps(roof()))
    agentr("import", folder.with_name("search_results_0.json"), "--out", folder, "--env", "textcraft")
    agentr("splice", folder, "--judge", "value")


@pytest.mark.parametrize(
    "make, sections",
    [
        (trees_only, "contents funnel settings"),
        (imported, "groups contents funnel audit settings"),
        (runs.old_run, "groups contents curves funnel audit settings"),
        (runs.rl_run, "curves rl settings"),
        (runs.comparison, "comparison groups contents curves funnel audit settings"),
    ],
)
def test_sections_without_data_are_left_out(tmp_path, make, sections):
    make(tmp_path / "run")
    before = set(tmp_path.rglob("*"))
    result = report(tmp_path / "run")
    assert result.sections == sections.split()
    assert set(re.findall(r'<a href="#(\w+)"', result.page)) == set(result.sections) - {"contents"}
    assert result.json["notes"] == [] and set(tmp_path.rglob("*")) - before == {tmp_path / "run/report.html"}


def test_curves_hold_the_stored_measures(tmp_path):
    contents = contents_of(runs.full_run(tmp_path / "run"))
    curves = {
        chart.title: chart for chart in iteration_charts(contents.evaluations, contents.lengths, contents.trained)
    }
    assert curves["Score"].table()[2] == ["2", "0.80 (0.71 to 0.89)"]
    assert [len(line.points) for line in curves["Recovery"].lines] == [3, 2]
    assert [line.points[0].y for line in curves["Loops"].lines] == pytest.approx([2.7, 1.7, 1, 0.9, 0.2])
    assert curves["Revision length"].table()[0] == ["1", "3.67", "2.37"]  # from the audit: splice.json lacks it
    assert {"When it reflects", "Invalid actions", "Score with search at test time", runs.MARKUP} <= curves.keys()


def test_rl_curves_skip_gaps_and_mark_warnings(tmp_path):
    contents = contents_of(runs.rl_run(tmp_path / "run"))
    metrics = contents.metrics
    curves = {chart.title: chart for chart in rl_charts(metrics, contents.validation_lines)}
    assert curves["Input dependence"].places == list(range(5, 41, 5)) and "KL" not in curves
    assert curves["Validation score"].places == [10, 20, 30, 40] and curves["Entropy"].alarms == [37, 38, 39, 40]
    assert rl_alarms(metrics) == [("Entropy fell to 0.054.", [37, 38, 39, 40])]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5), st.booleans())
def test_every_point_is_drawn_inside_its_chart(values, share):
    chart = charts.Chart("", "", "", [charts.series("", ((x, y, None) for x, y in enumerate(values)))], share)
    assert 2 <= len(chart.y_ticks) <= 7 and all(low < high for low, high in pairwise(chart.y_ticks))
    for x, y in enumerate(values):
        assert charts.TOP <= chart.y(y) <= charts.BOTTOM and charts.LEFT <= chart.x(x) <= charts.RIGHT


def test_the_funnel_names_every_loss(tmp_path):
    run = runs.full_run(tmp_path / "run")
    for task, error in (("cake", RequestFault("x")), ("cake", EnvironmentFault("y")), ("gray dye", RequestFault("z"))):
        run.record_error(2, "search", "textcraft", task, error)  # the last was tried again, and has its tree
    run.record_metrics(2, "search", {"trees": 8, "failed_tasks": 2})
    spliced = json.loads(run.iteration(2).splice_report.read_text())
    spliced["dropped"]["a_new_reason"] = spliced["dropped"].pop("over_cap")
    runs.store(run.iteration(2).splice_report, **spliced)
    found = stages(contents_of(run), 2)
    assert found["Trees", "Tasks"] == (10, {})
    assert found["Trees", "Trees"] == (8, {"EnvironmentFault": 1, "not recorded": 1})
    assert found["Trees", "With a good path"] == (4, {"below alpha": 4})
    assert found["Pairs", "Revisions"] == (27, {"same_cut": 9, "a_new_reason": 3, "repeats_the_error": 2})
    assert found["Rows", "Good rows"] == (4, {"good_over_cap": 3})
    assert found["Rows", "Preference pairs"] == (19, {"preference_unclear": 2})
    assert (found["Training", "Rows"], found["Training", "Trained on"]) == ((39, {}), (37, {"too_long": 2}))
    result = report(run.folder)
    assert "failures" in result.sections and "two turns of one role joined" in result.page


def test_rows_that_a_guide_wrote_are_told_from_the_actors(tmp_path):
    run = runs.sample_run(tmp_path / "run")
    iteration = run.iteration(1)
    rows = [row | {"guide": "expert"} if row["kind"] == "revision" else row for row in rows_of(iteration.samples)]
    iteration.samples.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    runs.store(iteration.splice_report, **json.loads(iteration.splice_report.read_text()) | {"guided_revision": 27})
    contents = contents_of(run)
    found = stages(contents, 1)
    assert (found["Rows", "The actor's own revisions"][0], found["Rows", "Rows that a guide wrote"][0]) == (0, 27)
    assert contents.catalog.values("row", "author") == {"the expert": 27}
    assert "The expert wrote the replies" in agentr("show", run.folder).stdout


def test_damage_to_a_tree_a_verdict_or_a_line_is_reported_and_stops_nothing(tmp_path):
    run = runs.sample_run(tmp_path / "run")
    iteration, whole = run.iteration(1), report(run.folder).json
    tree = iteration.tree_path("textcraft", "blackstone stairs")
    tree.write_text(tree.read_text()[:99])
    iteration.verdicts.mkdir(exist_ok=True)
    (iteration.verdicts / iteration.tree_path("textcraft", "spruce button").name).write_text("[")
    result = report(run.folder)
    assert (result.json["trees"], result.json["rows"]) == (whole["trees"] - 1, whole["rows"])
    assert any(f"{tree} is damaged" in note for note in result.json["notes"]) and tree.name in result.page
    shutil.rmtree(iteration.verdicts)
    assert "audit" in report(run.folder).sections
    iteration.preferences.write_text(iteration.preferences.read_text()[:-9])
    assert report(run.folder).json["rows"] == whole["rows"] - 1


def test_trees_that_do_not_fit_are_owned_up_to(tmp_path):
    run = runs.full_run(tmp_path / "run")
    whole, part = contents_of(run), contents_of(run, room=12_000)
    kept = [tree for tree in part.trees if tree.on_page]
    assert 0 < len(kept) == part.catalog.total("tree") < 16 and part.funnels == whole.funnels
    assert part.catalog.values("tree", "iteration").keys() == {"1", "2"} and kept[0].revisions
    assert f"leaves out {16 - len(kept)} of 16 trees" in part.notes[0]
    assert part.catalog.total("row") == whole.catalog.total("row")
    result = report(run.folder, "--max-megabytes", 0)
    assert (result.json["trees"], result.json["trees_left_out"]) == (0, 16)
    assert "leaves out 16 of 16 trees" in result.stderr and "leaves out 16 of 16 trees" in result.page


def test_logs_may_be_resaved_and_a_torn_line_is_reported(tmp_path):
    run = runs.rl_run(tmp_path / "run")
    clean = report(run.folder).page
    run.metrics.write_bytes(b"\xef\xbb\xbf" + run.metrics.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert report(run.folder).page == clean
    run.metrics.write_bytes(run.metrics.read_bytes() + b'{"format": 1, "itera')
    assert "metrics.jsonl" in report(run.folder).json["notes"][0]


def test_a_comparison_stands_without_its_runs_and_stays_in_its_folder(tmp_path):
    folder = runs.comparison(tmp_path / "compare")
    assert "agent-r, seed 0" in report(folder).page
    assert "Name one arm's run" in agentr("audit", folder).stderr
    shutil.rmtree(folder / "seed-0")
    result = report(folder)
    assert result.sections == ["comparison"] and "only the comparison" in result.stderr
    result = agentr("report", runs.comparison(tmp_path / "other", run="../compare"))
    assert result.exit_code == 2 and "outside its folder" in result.stderr


def test_bad_input_is_named(tmp_path):
    run = runs.old_run(tmp_path / "run")
    config = run.config.read_bytes()
    for arguments, words in (([tmp_path], "not a run"), ([run.folder, "--to", run.config], "ends in .html")):
        result = agentr("report", *arguments)
        assert result.exit_code == 2 and words in result.stderr
    runs.store(run.iteration(1).evaluation, **runs.evaluation(0.5) | {"score": "high"})
    result = agentr("report", run.folder)
    assert result.exit_code == 2 and "eval.json is damaged: bad score" in result.stderr
    assert run.config.read_bytes() == config and not (run.folder / "report.html").exists()


def test_a_report_needs_no_torch(tmp_path):
    arguments = ["report", str(runs.sample_run(tmp_path / "run").folder), "--to", str(tmp_path / "new/page.html")]
    code = (
        f"import sys\nfrom agentr.cli.main import main\nmain({arguments}, standalone_mode=False)\nprint(*sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert (tmp_path / "new/page.html").exists() and not {"torch", "transformers"} & set(output.split())
