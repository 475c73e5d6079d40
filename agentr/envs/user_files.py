"""A user's Python file as a module.

The module's name spells out the file's path. So a process that the user's code spawns can import it by that name,
as `pickle` needs: importing this module, its parent, is what teaches Python to find it.

A file beside the user's wins over an installed package of the same name, if it is imported at the top of their file.
Their code may print and change the working folder, and neither affects the run.
"""

import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

__path__: list[str] = []
_PREFIX = f"{__name__}.file_"


def import_file(path: Path) -> ModuleType:
    """`path` is absolute. An edited file is imported anew."""
    name = f"{_PREFIX}{os.fsencode(path).hex()}_{path.stat().st_mtime_ns}"
    return sys.modules.get(name) or importlib.import_module(name)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        file = os.fsdecode(bytes.fromhex(name.removeprefix(_PREFIX).partition("_")[0]))
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _neighbours_first(str(Path(self.path).parent)):
            super().exec_module(module)


@contextmanager
def _neighbours_first(folder: str) -> Iterator[None]:
    """As for a script, a file beside it wins over an installed package. Afterwards the package has its name back."""
    if folder not in sys.path:  # for the neighbours that a method imports later
        sys.path.append(folder)
    clashes = {found.name for found in pkgutil.iter_modules([folder]) if _clashes(found.name, folder)}
    installed = _withdrawn(clashes)
    # The standard library stays ahead, since everything else is built on it.
    place = 1 + max(
        (index for index, entry in enumerate(sys.path) if Path(entry) == Path(os.__file__).parent), default=-1
    )
    sys.path.insert(place, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        _withdrawn(clashes)
        sys.modules.update(installed)


def _clashes(name: str, folder: str) -> bool:
    if name in sys.stdlib_module_names or name in ("agentr", "__main__"):
        return False
    ours = PathFinder.find_spec(name, [folder])
    theirs = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else PathFinder.find_spec(name)
    if ours is None or theirs is None or not (ours.origin and theirs.origin):
        return False
    return Path(ours.origin).resolve() != Path(theirs.origin).resolve()


def _withdrawn(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


sys.meta_path.append(_Finder)
