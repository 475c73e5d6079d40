"""Wording that messages, reports and cards share."""


def amount(count: int, noun: str) -> str:
    """Write `1 task` or `1,200 tasks`, for a noun whose plural ends in s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
