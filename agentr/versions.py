"""About to go: import FORMAT from agentr.types."""

from agentr.types import FORMAT as FORMAT
