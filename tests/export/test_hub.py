import pytest

from agentr.errors import AgentRError, UsageError
from agentr.export.folder import MANIFEST
from tests.export.runs import exported, files, load
from tests.export.stand_in_hub import TOKEN, Repo

KEY = ("dataset", "me/roof")


def test_a_push_is_private_and_loads(run, hub, out):
    result = exported(run, None, push="roof")
    assert (result["url"], result["path"]) == (f"{hub.url}/datasets/me/roof", None)
    assert (hub.repos[KEY].private, hub.repos[KEY].commits) == (True, 1)
    for name, content in hub.repos[KEY].files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert load(out, "revision", split="train").num_rows == 3


def test_a_second_push_leaves_no_stale_shards_and_keeps_other_files(run, hub, out):
    exported(run, out, push="me/roof", validation=0.3)
    hub.repos[KEY].files["good/mine.parquet"] = b"mine"
    (out / "notes.txt").write_text("not for the Hub")
    exported(run, out, push="me/roof", kinds=("revision",))
    ours = {MANIFEST, "README.md", "revision/train-00000.parquet"}
    assert set(hub.repos[KEY].files) == ours | {".gitattributes", "good/mine.parquet"}
    assert all(hub.repos[KEY].files[name] == files(out)[name] for name in ours)


def test_a_public_repository_needs_the_flag(run, hub):
    hub.repos[KEY] = Repo(private=False)
    with pytest.raises(UsageError, match="is public"):
        exported(run, None, push="me/roof")
    assert not hub.blobs and not hub.repos[KEY].files
    exported(run, None, push="me/roof", public=True)
    assert hub.repos[KEY].commits == 1


def test_the_flag_makes_a_new_repository_public_and_refuses_a_private_one(run, hub):
    mine = {"customers.csv": b"private", "README.md": b"my own card"}
    hub.repos[KEY] = Repo(True, dict(mine))
    with pytest.raises(UsageError, match="is private"):
        exported(run, None, push="me/roof", public=True)
    assert (hub.repos[KEY].private, hub.repos[KEY].files) == (True, mine) and not hub.blobs
    exported(run, None, push="me/new", public=True)
    assert not hub.repos["dataset", "me/new"].private


@pytest.mark.parametrize("step", ["create", "preupload", "batch", "blobs", "commit"])
def test_a_refusal_is_clear_and_leaves_the_local_export(run, hub, out, tmp_path, step):
    hub.refuse = step
    hub.repos[KEY] = Repo(private=True)
    with pytest.raises(AgentRError, match=r"403.*write access.*is whole") as raised:
        exported(run, out, push="me/roof" if step != "create" else "me/new")
    assert TOKEN not in str(raised.value) and not hub.repos[KEY].files
    assert len(list(out.glob("*/*.parquet"))) == 2


def test_a_missing_or_wrong_token(run, hub, out, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UsageError, match=r"HF_TOKEN.*is whole"):
        exported(run, out, push="me/roof")
    assert (out / "README.md").exists()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(AgentRError, match=r"401.*hf auth login"):
        exported(run, None, push="me/roof")
    assert not hub.repos
