"""Which key a model's server gets: the one that `api_key_env` names, or OpenAI's if the server is OpenAI's."""

import os
from contextlib import suppress
from urllib.parse import urlsplit

from agentr.errors import UsageError

OPENAI_KEY = "OPENAI_API_KEY"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def key_variable(url: str, named: str | None) -> str | None:
    """Return the name of the variable whose value goes to the server at `url`, if any does."""
    if named is not None:
        return named
    address = scheme, host, port, _ = _address(url)
    if (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com"):  # or a region's, such as eu.
        return OPENAI_KEY
    with suppress(ValueError):
        if address == _address(os.environ.get("OPENAI_BASE_URL", "")):
            return OPENAI_KEY
    return None


def key_for(url: str, named: str | None) -> str:
    """Return the key for the server at `url`, or an empty string."""
    key = os.environ.get(key_variable(url, named) or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds a line break or a character outside ASCII. Set its variable again.")
    return key


def how_to_give_a_key(url: str, named: str | None, setting: str) -> str:
    """Advise on a 401. `setting` is where the user names the variable."""
    variable = key_variable(url, named)
    if variable:
        return f"Put a valid one in the variable {variable}, or name another variable in {setting}."
    return (
        f"Put it in a variable, and name that: --set {setting}=MY_KEY. Unless it is named, {OPENAI_KEY} goes only to "
        "OpenAI, or to the address in OPENAI_BASE_URL."
    )


def _address(url: str) -> tuple[str, str, int | None, str]:
    """The path counts, since one gateway may pass its paths on to different providers."""
    parts = urlsplit(url.strip())
    path = parts.path.rstrip("/").removesuffix("/v1")
    return parts.scheme, parts.hostname or "", parts.port or _DEFAULT_PORTS.get(parts.scheme), path
