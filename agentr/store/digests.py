"""Short names for what files hold, by which a stage knows whether its inputs are still the same."""

from hashlib import blake2b, file_digest
from pathlib import Path

from agentr.files import open_text
from agentr.seeds import digest


def content_digest(source: str | Path) -> str:
    """Of a file's bytes; for a folder or a Hub id, of its name."""
    if not Path(source).is_file():
        return digest(str(source))
    with Path(source).open("rb") as stream:
        return file_digest(stream, lambda: blake2b(digest_size=8)).hexdigest()


def data_digest(source: str) -> str:
    """As `content_digest`, but a folder is known by the files in it."""
    folder = Path(source)
    if not folder.is_dir():
        return content_digest(source)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return digest([(name, content_digest(folder / name)) for name in names if "/." not in f"/{name}"])


def lines_of(path: Path) -> tuple[int, str]:
    """How many rows a JSON Lines file has, and their digest. Neither changes when an editor saves the file anew."""
    count, hashed = 0, blake2b(digest_size=8)
    with open_text(path) as stream:
        for line in stream:
            if line := line.lstrip("\ufeff").strip():
                count += 1
                hashed.update(f"{line}\n".encode())
    return count, hashed.hexdigest()
