"""Tell whether a tool's result reads like an error.

It does if it opens like one, as with `Error:`, `KeyError:` or `Traceback`, or if it is a JSON object with an `error`,
with `status: "error"`, with `success` or `ok` false, or with a `returncode` or `exit_code` other than 0.
"""

import re

from agentr.chat.calls import json_or_text

_ERROR_TEXT = re.compile(
    r"error(?:\s*(?:[:!(\[]|[-.]\s|\.?$)|\s+(?:\d{3}|code|executing|calling|invoking|running|while|when|during)\b)"
    r"|[\w.]{0,80}(?:error|exception)[:(]"
    r"|\[error\]|<(?:tool_use_)?error>|mcp error\b"
    r"|<returncode>-?[1-9]|exit code:? -?[1-9]\d*\s*(?:\n|$)"
    r"|traceback \(most recent call last\)"
    r"|an (?:unexpected )?error (?:has )?occurred"
    r"|(?:tool|function|code|command) (?:call |execution )?failed",
    re.IGNORECASE,
)
# The opening words of a short result.
_FAILURE_TEXT = re.compile(
    r"(?:[\w./-]+: ){0,3}(?:fatal:|invalid |failed to |permission denied|command not found"
    r"|no such (?:file|table|column))"
    r"|[45]\d\d (?:not found|bad request|forbidden|unauthorized|internal server error|service unavailable)",
    re.IGNORECASE,
)
# These may as well be what a task is about, so only a measurement can confirm them.
_HINT = re.compile(
    r"\b(?:error|fail(?:s|ed|ure)?|invalid|illegal|unknown|unrecogni[sz]ed|unsupported|denied|refused|rejected"
    r"|forbidden|unauthori[sz]ed|no such|not (?:found|allowed|permitted|valid|available|recogni[sz]ed)|cannot|can't"
    r"|could ?n[o']t|unable to|does ?n[o']t exist|timed out|nothing happens|missing|malformed|unavailable"
    r"|out of range|try again|must be|there is no(?:thing)? (?:\w+ )?(?:called|named)|no \w+ (?:called|named))\b",
    re.IGNORECASE,
)
# How Pydantic AI and smolagents end their report of a failed tool.
_ASKS_TO_RETRY = re.compile(r"Fix the errors and try again\.\s*\Z|^Now let's retry: ", re.MULTILINE)
_SHORT = 300


def hints_at_failure(result: str) -> bool:
    """Tell whether a result may report a failure. This is wider than `is_error`."""
    text = result.strip()
    if is_error(text) or _ASKS_TO_RETRY.search(text):
        return True
    if len(text) > _SHORT or text.startswith("["):
        return False
    value = json_or_text(text) if text.startswith("{") else text
    texts = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(each, str) and _HINT.search(each.partition("\n")[0]) for each in texts)


_FIELD_WORDS = ("error", "success", 'ok"', 'ok "', "returncode", "exit_code")


def is_error(result: str, errors: re.Pattern[str] | None = None) -> bool:
    """Read only how a result opens, or its top-level fields: a page or a file may well mention an error.

    `errors` is the user's own pattern, which counts wherever it is found.
    """
    text = result.strip()
    if errors and errors.search(text):
        return True
    if text.startswith("{") and not any(map(text.lower().__contains__, _FIELD_WORDS)):  # most need no parsing
        return False
    value = json_or_text(text) if text.startswith(("{", '"')) else text
    if not isinstance(value, dict):
        return bool(_ERROR_TEXT.match(str(value)) or (len(text) <= _SHORT and _FAILURE_TEXT.match(str(value))))
    fields = {key.strip().lower(): field for key, field in value.items()}
    return (
        any(fields.get(key) for key in ("error", "errors", "is_error", "iserror"))
        or any(fields.get(key) is False for key in ("success", "ok"))
        or any(type(fields.get(key)) is int and fields[key] != 0 for key in ("returncode", "exit_code"))
        or str(fields.get("status")).lower() == "error"
        or (len(fields) == 1 and bool(_HINT.search(str(fields.get("detail", "")))))
    )
