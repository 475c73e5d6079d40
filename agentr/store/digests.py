"""Short names for what files hold, by which a stage knows whether its inputs are still the same."""

from hashlib import blake2b, file_digest
from pathlib import Path

from agentr.files import open_text
from agentr.seeds import digest


def content_digest(source: str | Path) -> str:
    """Hash a file's bytes, or the name of a folder or a Hub id."""
    if not Path(source).is_file():
        return digest(str(source))
    with Path(source).open("rb") as stream:
        return file_digest(stream, lambda: blake2b(digest_size=8)).hexdigest()


def data_digest(source: str) -> str:
    """Hash as `content_digest` does, but a folder by the files in it."""
    folder = Path(source)
    if not folder.is_dir():
        return content_digest(source)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return digest([(name, content_digest(folder / name)) for name in names if "/." not in f"/{name}"])


def lines_of(path: Path) -> tuple[int, str]:
    """Count and hash the rows of a JSON Lines file. Neither changes when an editor saves the file anew."""
    count, hashed = 0, blake2b(digest_size=8)
    with open_text(path) as stream:
        for row in filter(None, (line.lstrip("\ufeff").strip() for line in stream)):
            count += 1
            hashed.update(f"{row}\n".encode())
    return count, hashed.hexdigest()
