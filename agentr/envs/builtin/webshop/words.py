"""The words that the reward looks for: a title's nouns, and colours."""

import logging
import re
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from agentr.envs.builtin.webshop.products import files_named
from agentr.errors import UsageError
from agentr.files import read_json

log = logging.getLogger(__name__)

Nouns = Callable[[str], tuple[str, ...]]

_SPACY_MODELS = ("en_core_web_lg", "en_core_web_sm", "en_core_web_md")  # AgentGym's, then WebShop's
_WORD = re.compile(r"[^\W\d_]{2,}|\d+[^\W\d_]+")
_NOT_NOUNS = frozenset(
    _WORD.findall(
        "all an and any are as at be by each for from in into is it more no non not of off on one or our out over "
        "per than that the this to two under up with without you your"
    )
)
COLOURS = tuple(
    _WORD.findall(
        "amber apricot aqua beige black blue blush bronze brown burgundy camel champagne charcoal cherry chocolate "
        "coffee copper coral cream crimson cyan emerald espresso fuchsia gold gray green grey indigo ivory khaki "
        "lavender lemon lilac lime magenta mahogany maroon mauve mint mocha mustard navy olive orange peach pink plum "
        "purple red rose ruby rust sage salmon sand sapphire scarlet silver slate tan taupe teal turquoise violet "
        "walnut white wine yellow"
    )
)


def approximate_nouns(title: str) -> tuple[str, ...]:
    """Every word but numbers and function words. A tagger too reads most of a capitalised title as nouns."""
    return tuple(word for word in _WORD.findall(title.lower()) if word not in _NOT_NOUNS)


@cache
def load_nouns() -> Nouns:
    """spaCy's nouns where it and an English model are installed, else the approximation."""
    model = next(filter(find_spec, _SPACY_MODELS), None)
    if model is None or not find_spec("spacy"):
        log.info("WebShop compares titles by approximate nouns.")
        return approximate_nouns
    log.info("WebShop compares titles by the nouns of spaCy's %s.", model)
    try:
        import spacy

        tagger = spacy.load(model, exclude=["parser", "ner", "lemmatizer"])
    except Exception as error:
        raise UsageError(f"spaCy cannot load {model} ({error}). Reinstall the model, or uninstall it.") from error
    lock = threading.Lock()

    @lru_cache(maxsize=2**16)
    def nouns(title: str) -> tuple[str, ...]:
        with lock:
            return tuple(token.text.lower() for token in tagger(title) if token.pos_ in ("NOUN", "PROPN"))

    return nouns


def load_colours(folder: Path) -> tuple[str, ...]:
    """The folder's `color-words.json`, or our own list."""
    path = next((path for path in files_named(folder, "color-words") if path.stem.lower() == "color-words"), None)
    if path is None:
        return COLOURS
    words = read_json(path, 2**20)
    if not isinstance(words, list) or not all(isinstance(word, str) and word.strip() for word in words):
        raise UsageError(f'{path} must hold a list of words, such as ["black", "blue"].')
    return tuple(word.strip().lower() for word in words)
