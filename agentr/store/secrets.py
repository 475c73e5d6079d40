"""Which of a user's options are secrets, and options that name an environment variable instead.

A secret is an option named like `api_key`, `token`, `password` or `clientSecret`; one named `key`, `*_key` or `auth`
whose value looks like a key; or the credentials in a URL. It is stored as `<not stored>`, so a change
to one goes unnoticed. Of an option named `command`, only the program's name and a hash are stored.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agentr.config import flatten
from agentr.errors import UsageError
from agentr.files import exists, file_part
from agentr.masking import HIDDEN, LIKE_A_KEY, credentials_in, remember, without_credentials
from agentr.store.private import command_stub, command_words

_SECRET_WORDS = {"apikey", "password", "passwd", "passphrase", "pwd", "secret", "authorization", "credentials"}
_SECRET_ENDINGS = ("_api_key", "_token", "_access_key", "_private_key", "_pass", "_dsn", "_cookie")
_TOKENS_OF_TEXT = {"stop", "end", "start", "eos", "bos", "pad", "unk", "sep", "mask", "special"}  # as in stop_token
# These also name harmless options, such as sort_key, so the value decides: 16 characters or more, with a digit.
_DOUBTFUL_WORDS = {"key", "keys", "auth", "bearer", "tokens", "headers"}
_SECRET_HEADER = re.compile(r"(?:authorization|cookie|key|token)\s*:|^bearer ", re.IGNORECASE)
_SMALLEST_PIN = 1000
_SHORTEST_VALUE = 7  # in a command; a shorter one, such as `python`, is a word of many messages
_NO_SECRET = re.compile(r"^--|://|\.(?:py|m?js|ts|sh|jsonl?|toml|ya?ml)$")  # a flag, a URL or a mistyped file
_VARIABLE = re.compile(r"env:([A-Za-z_]\w*)", re.ASCII)


def _is_secret(key: str, value: Any, in_headers: bool) -> bool:
    """Decide by the name, then by the value. A list is hidden whole.

    One with a hole in it would reach the environment as if it were complete.
    """
    is_count = isinstance(value, int | float) and abs(value) < _SMALLEST_PIN  # as in max_pass = 3
    if is_count or value is None or (isinstance(value, str) and _VARIABLE.fullmatch(value)):
        return False
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key).lower().replace("-", "_").split("_")
    names_text = words[-1] == "token" and not _TOKENS_OF_TEXT.isdisjoint(words)
    if not names_text and (f"_{'_'.join(words)}".endswith(_SECRET_ENDINGS) or _SECRET_WORDS.intersection(words)):
        return True
    if isinstance(value, list):
        if any(isinstance(item, str) and without_credentials(item) != item for item in value):
            return True
        return any(
            _is_secret(key, item, in_headers) or (isinstance(item, Mapping) and without_secrets(item) != item)
            for item in value
        )
    if not isinstance(value, str):
        return False
    if in_headers or words[-1] == "headers":
        return words[-1] in ("key", "auth") or bool(_SECRET_HEADER.search(value) or LIKE_A_KEY.search(value))
    return (names_text or words[-1] in _DOUBTFUL_WORDS) and bool(LIKE_A_KEY.search(value))


def without_secrets(values: Mapping[str, Any], in_headers: bool = False) -> dict[str, Any]:
    """Hide the secrets among options. A secret is replaced whole, and a URL loses just its credentials."""

    def public(key: str, value: Any) -> Any:
        if is_command(key, value):
            return command_stub(value)
        if _is_secret(key, value, in_headers):
            return HIDDEN
        if isinstance(value, Mapping):
            return without_secrets(value, key.lower().endswith("headers"))
        return without_credentials(value) if isinstance(value, str) else value

    return {key: public(key, value) for key, value in values.items()}


def is_command(key: str, value: Any) -> bool:
    """Whether an option holds a command. One that names a variable holds none."""
    if key.lower().rpartition("_")[2] != "command" or not value:
        return False
    return isinstance(value, list) or (isinstance(value, str) and not _VARIABLE.fullmatch(value))


def remember_command(command: Any) -> None:
    """Mask a command's values, which a program may print, as in a usage error. Flags, files and modules stay."""
    program, *arguments = command_words(command) or [""]
    words = " ".join([program.partition("=")[2], *arguments]).split()
    for before, word in zip(["", *words], words, strict=False):
        for secret in credentials_in(word):
            remember(secret)
        value = re.sub(r"^[\w.-]+=(?=[^=])", "", word)
        if len(value) >= _SHORTEST_VALUE and before != "-m" and not (_NO_SECRET.search(value) or _is_path(value)):
            remember(value, in_episodes=bool(LIKE_A_KEY.match(value)))


def _is_path(word: str) -> bool:
    """Whether a word names a file, or one that a program may yet write."""
    folder = word.rpartition("/")[0]
    return exists(file_part(word)) or bool(folder and exists(folder))


def is_hidden(value: Any) -> bool:
    return isinstance(value, str) and HIDDEN in value


def remember_secrets(key_variables: Iterable[str], tables: Iterable[Mapping[str, Any]]) -> None:
    """Mask these variables' values, and the secrets in these tables of options, wherever they turn up."""
    for name in key_variables:
        remember(os.environ.get(name, "").strip())
    for options in tables:
        for path, value in flatten(options):
            if path[-1] == "api_key_env" and isinstance(value, str):
                remember(os.environ.get(value, "").strip())
            elif is_command(path[-1], value):
                remember_command(value)
        for secret in _secrets_in(options, without_secrets(options)):
            remember(secret)


def _secrets_in(value: Any, public: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, public if public == HIDDEN else public[key])
    elif isinstance(value, list):
        if public == HIDDEN:
            for item in value:
                yield from _secrets_in(item, without_secrets(item) if isinstance(item, Mapping) else HIDDEN)
    elif isinstance(value, str) and not _VARIABLE.fullmatch(value):
        yield from credentials_in(value)
        if public == HIDDEN:
            yield from (value, *value.split()[-1:])  # as in "Bearer KEY"


def with_variables(value: Any, setting: str) -> Any:
    """Replace each `env:NAME` in `value` by that environment variable, which is a secret from then on."""
    if isinstance(value, Mapping):
        return {key: with_variables(item, f"{setting}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [with_variables(item, setting) for item in value]
    named = isinstance(value, str) and _VARIABLE.fullmatch(value)
    if not named or setting.endswith(".use"):
        return value
    if named[1] not in os.environ:
        if not named[1].isupper():  # such as env:run, a function in a module called env
            return value
        raise UsageError(f"{setting} names the variable {named[1]}, which is not set. Run: export {named[1]}=...")
    text = os.environ[named[1]].strip()
    for secret in (text, *credentials_in(text), *filter(LIKE_A_KEY.match, text.split())):
        remember(secret)
    return text
