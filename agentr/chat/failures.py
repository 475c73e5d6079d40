"""Tell whether a tool's result reads like an error.

It does if it opens like one, as with `Error:`, `KeyError:` or `Traceback`, or if it is a JSON object with an `error`,
with `status: "error"`, or with `success` or `ok` false.
"""

import re

from agentr.chat.calls import json_or_text

_ERROR_TEXT = re.compile(
    r"error(?:\s*(?:[:!(\[]|[-.]\s|\.?$)|\s+(?:\d{3}|code|executing|calling|invoking|running|while|when|during)\b)"
    r"|[\w.]{0,80}(?:error|exception)[:(]"
    r"|\[error\]|<(?:tool_use_)?error>|mcp error\b"
    r"|traceback \(most recent call last\)"
    r"|an (?:unexpected )?error (?:has )?occurred"
    r"|(?:tool|function|code|command) (?:call |execution )?failed",
    re.IGNORECASE,
)


def is_error(result: str, errors: re.Pattern[str] | None = None) -> bool:
    """Read only how a result opens, or its top-level fields: a page or a file may well mention an error.

    `errors` is the user's own pattern, which counts wherever it is found.
    """
    text = result.strip()
    if errors and errors.search(text):
        return True
    value = json_or_text(text) if text.startswith(("{", '"')) else text
    if not isinstance(value, dict):
        return bool(_ERROR_TEXT.match(str(value)))
    fields = {key.strip().lower(): field for key, field in value.items()}
    return (
        any(fields.get(key) for key in ("error", "is_error", "iserror"))
        or any(fields.get(key) is False for key in ("success", "ok"))
        or str(fields.get("status")).lower() == "error"
    )
