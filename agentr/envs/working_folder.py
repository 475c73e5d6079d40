"""An environment may change the working folder. It finds its own during its calls, and the command has its own back."""

import os
from contextlib import suppress


class _WorkingFolder:
    """Enter it around any call of an environment's code. A process has one folder, so calls at once share it."""

    def __init__(self) -> None:
        self._calls = 0
        self._ours: str | None = None
        self._theirs: str | None = None

    def __enter__(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self._ours = _current()
            _go_to(self._theirs)

    def __exit__(self, *raised: object) -> None:
        self._calls -= 1
        if self._calls == 0:
            now = _current()
            self._theirs = None
            if now != self._ours:
                self._theirs = now
                _go_to(self._ours)

    def forget(self) -> None:
        """The environments are closed, so later ones start in the command's folder."""
        self._theirs = None


def _current() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109  (this runs twice for every step, and a Path takes far longer)
    except FileNotFoundError:
        return None


def _go_to(folder: str | None) -> None:
    if folder is not None:
        with suppress(FileNotFoundError):  # a scratch folder that has been removed
            os.chdir(folder)


working_folder = _WorkingFolder()
