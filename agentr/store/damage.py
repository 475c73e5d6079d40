"""The one error for a stored file that does not hold what it should."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from agentr.errors import NewerFormat, UsageError
from agentr.store.messages import first_problem


def is_damage(error: UsageError) -> bool:
    """Whether a stored file failed to load for what it holds, and not for its age or a failed read."""
    causes = (error, error.__cause__)
    return not any(isinstance(cause, NewerFormat | OSError) for cause in causes)


@contextmanager
def reading(place: object, remedy: str) -> Iterator[None]:
    """Damage that the block finds becomes an error that names `place`, what is wrong, and the remedy."""
    try:
        yield
    except ValidationError as error:
        raise UsageError(f"{place} is damaged: {first_problem(error)}. {remedy}") from None
    except UsageError as error:
        if not is_damage(error) and not isinstance(error.__cause__, FileNotFoundError):
            raise
        cause = str(error) if str(place) in str(error) else f"{place} is damaged. {error}"
        raise UsageError(f"{cause} {remedy}") from None
