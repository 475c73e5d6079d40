"""The secrets that this process knows of, and text without them.

`masked` is applied wherever a message is made, stored or printed, and `masked_in_episode` to all that an environment
or a model says, before anything else sees it. So a stored episode is the very one that the actor saw.
"""

import logging
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

log = logging.getLogger(__name__)
HIDDEN = "<not stored>"
_SHORTEST = 5  # a shorter one would be found inside other words
_SECRET_NAME = r"[\w-]{0,40}(?:password|passwd|pwd|secret|token|api[_-]?key|access[_-]?key)"
# Each has the secret as its second group: a URL's password or lone user, a URL's parameter, and a command's argument.
_CREDENTIALS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://(?:[^\s/:@]{0,200}:)?)([^\s/]{1,500})(?=@)",
        rf"([?&](?:{_SECRET_NAME}|key|auth|pass|sig|signature)=)([^\s&#'\"<]+)",
        rf"((?<![\w-])--{_SECRET_NAME}[= ]|\b(?:password|pwd)=)([^\s;&'\"<]+)",
    )
]
_known: list[str] = []  # the longest first, since one may hold another
_in_episodes: list[str] = []
_warned: set[str] = set()


def remember(secret: str) -> None:
    """Mask a secret from now on. A plain word is masked in messages alone: it may be a game's own password."""
    for form in {secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1]}:
        if len(form.strip()) >= _SHORTEST and form not in _known and form not in HIDDEN:
            _known[:] = sorted([*_known, form], key=len, reverse=True)
    _in_episodes[:] = [each for each in _known if len(each) >= 16 or (len(each) >= 8 and not each.isalpha())]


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
                    "meant to see that option, give it a name that does not sound like a secret.",
                    HIDDEN,
                )
    return text
