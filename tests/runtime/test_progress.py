import re

from tests.support import VAULT, agentr, sets


def test_a_log_gets_whole_lines_that_move_before_any_task_ends(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("agentr.runtime.progress.SECONDS_BETWEEN_LINES", 0.0)
    server = ("--backend", "openai", "--server", "http://127.0.0.1:9/v1", "--model", "m")  # never asked
    search = sets(search__simulations=3, search__rollouts=1, search__depth=6, search__adaptive="false")
    log = agentr("build-trees", "--env", VAULT, *server, "--tasks", 2, "--out", tmp_path, *search).stderr
    lines = re.findall(r"^search 1: +(\d+)% of 2 tasks, (\d) done, .* tokens/s \[.* left\]$", log, re.MULTILINE)
    shares = [int(share) for share, _ in lines]
    assert shares == sorted(shares) and lines[-1] == ("100", "2") and "\r" not in log
    assert len({share for share, done in lines if done == "0"}) > 3
