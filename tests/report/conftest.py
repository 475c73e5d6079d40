import pytest

from tests.report import desk
from tests.support import Scripted, agentr


@pytest.fixture(scope="session")
def diagnosed(tmp_path_factory):
    """The folder of a real diagnosis of the refund desk."""
    folder = tmp_path_factory.mktemp("desk")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: Scripted(desk.model))
        flags = [*desk.flags(folder, tasks=8), "--model", "clerk", "--out", folder / "diagnosis", "--by", "keep"]
        result = agentr("diagnose", *flags)
    assert result.exit_code == 0, result.stderr
    return folder / "diagnosis"
