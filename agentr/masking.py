"""The secrets that this process knows of, and text without them.

`masked` is applied wherever a message is made, stored or printed, and `masked_in_episode` to all that an environment
or a model says, before anything else sees it. So a stored episode is the very one that the actor saw.
"""

import json
import logging
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

log = logging.getLogger(__name__)
HIDDEN = "<not stored>"
_SHORTEST = 5  # a shorter one would be found inside other words
_SECRET_NAME = r"[\w-]{0,40}(?:password|passwd|pwd|secret|token|api[_-]?key|access[_-]?key)"
# Each has the secret as its second group: a URL's password or lone user, a URL's parameter, and a database's DSN.
_CREDENTIALS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://(?:[^\s/:@]{0,200}:)?)([^\s/]{1,500})(?=@)",
        rf"([?&](?:{_SECRET_NAME}|key|auth|pass|sig|signature)=)([^\s&#'\"<]+)",
        r"(\b(?:password|pwd)=)([^\s;&'\"<]+)",
    )
]
LIKE_A_KEY = re.compile(r"(?<!\S)(?=\S*\d)\S{16}")  # a word of 16 characters or more, with a digit
_known: list[str] = []  # the longest first, since one may hold another
_in_episodes: list[str] = []
_warned: set[str] = set()


def remember(secret: str, *, in_episodes: bool | None = None) -> None:
    """Mask a secret from now on. By default a plain word is masked in messages alone: it may be a game's password."""
    if in_episodes is None:
        in_episodes = len(secret) >= 16 or (len(secret) >= 8 and not secret.isalpha())
    escaped = (repr(secret)[1:-1], json.dumps(secret)[1:-1], json.dumps(secret)[1:-1].replace("/", "\\/"))
    for form in {secret, unquote(secret), quote(secret), quote(secret, safe=""), quote_plus(secret), *escaped}:
        if len(form.strip()) >= _SHORTEST and form not in HIDDEN:
            for kept in (_known, _in_episodes) if in_episodes else (_known,):
                kept[:] = sorted({*kept, form}, key=lambda each: (-len(each), each))


def remember_variable(value: str) -> None:
    """Mask the value of a variable that the user called secret, and each key within it, as in `Bearer KEY`.

    Only a value as short and plain as `true` or `8080` stays in episodes, where masking it would garble them.
    """
    value = value.strip()
    remember(value, in_episodes=len(value) >= 8 or (len(value) >= 6 and not value.isalpha()))
    for part in (*credentials_in(value), *filter(LIKE_A_KEY.match, value.split())):
        remember(part)


def forget_secrets() -> None:
    for kept in (_known, _in_episodes, _warned):
        kept.clear()


def credentials_in(text: str) -> Iterator[str]:
    return (found[2] for pattern in _CREDENTIALS for found in pattern.finditer(text))


def without_credentials(text: str) -> str:
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def masked(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return without_credentials(text)


def masked_in_episode(text: str) -> str:
    for secret in _in_episodes:
        if secret in text:
            text = text.replace(secret, HIDDEN)
            if secret not in _warned:
                _warned.add(secret)
                log.warning(
                    "An environment or a model wrote out a secret, which is shown and stored as %s. If the actor is "
                    "meant to see it, pass it under a name that does not sound like a secret, and not in `variables`.",
                    HIDDEN,
                )
    return text
