"""The one error for a stored file that does not hold what it should."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from agentr.errors import NewerFormat, UsageError


class Damaged(UsageError):
    """A stored file failed to load for what it holds, and not for its age or a failed read. It may be made again."""


def first_problem(error: ValueError) -> str:
    """Describe a bad value, as in `bad messages.2.loss (Input should be a valid boolean)`."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"{place} is missing"
    reason = first["msg"].removeprefix("Value error, ")
    return f"bad {place} ({reason})" if place else reason


@contextmanager
def reading(place: object, remedy: str) -> Iterator[None]:
    """Turn damage that the block finds into an error that names `place`, what is wrong, and the remedy."""
    try:
        yield
    except ValueError as error:
        raise Damaged(f"{place} is damaged: {first_problem(error)}. {remedy}") from None
    except (NewerFormat, Damaged):
        raise
    except UsageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise Damaged(f"{error} {remedy}") from None
        if isinstance(error.__cause__, OSError):
            raise
        raise Damaged(f"{place} is damaged. {error} {remedy}") from None
