import pytest

from agentr.config import load_settings
from agentr.masking import HIDDEN
from agentr.store.record import public_settings

KEY = "sk-4f9a8b7c6d5e4f3a2b1c"


def stored(name, value):
    return public_settings(load_settings(overrides={f"envs.own.{name}": value}))["envs"]["own"][name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "short") for name in ("accessToken", "clientSecret", "API-KEY", "password")),
        *((name, KEY) for name in ("key", "openai_key", "openaiKey", "bearer")),
        ("auth", f"Bearer {KEY}"),
        ("keys", [KEY, KEY]),
        ("servers", [{"url": "http://localhost", "api_key": "short"}]),
    ],
)
def test_a_key_is_hidden_however_it_is_named(name, value):
    assert stored(name, value) == HIDDEN


@pytest.mark.parametrize(
    ("name", "value"),
    [("key", "gold"), ("sort_key", "price_descending_first"), ("max_tokens", 8), ("keys", ["red"]), ("revision", KEY)],
)
def test_an_option_that_is_no_key_is_kept_for_later_commands(name, value):
    assert stored(name, value) == value
