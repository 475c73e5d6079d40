"""Messages, calls and tools as trees, samples and failures store them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from agentr.chat.messages import Call, Message, Schema


class Stored(BaseModel):
    """A part of a stored file. No value is converted to fit its type, and unknown keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StoredFunction(Stored):
    name: str
    arguments: dict[str, Any]


class StoredCall(Stored):
    id: str = ""
    function: StoredFunction

    def call(self) -> Call:
        return Call(self.function.name, self.function.arguments, self.id)


class StoredMessage(Stored):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    loss: bool = False
    reasoning_content: str = ""
    tool_calls: list[StoredCall] = Field(default_factory=list)
    tool_call_id: str = ""
    reflection: bool = False

    @field_validator("role", mode="before")
    @classmethod
    def _in_any_case(cls, role: Any) -> Any:
        return role.strip().lower() if isinstance(role, str) else role

    @model_validator(mode="after")
    def _only_the_assistant_acts(self) -> Self:
        if self.role != "assistant" and (self.loss or self.tool_calls or self.reflection):
            raise ValueError("only the assistant's message can have loss, calls or a reflection")
        return self

    def message(self) -> Message:
        calls = tuple(call.call() for call in self.tool_calls)
        return Message(
            self.role, self.content, self.loss, self.reasoning_content, calls, self.tool_call_id, self.reflection
        )


Tools = list[Schema]


def first_problem(error: ValidationError) -> str:
    """Such as `bad messages.2.loss (Input should be a valid boolean)`."""
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"{place} is missing"
    reason = first["msg"].removeprefix("Value error, ")
    return f"bad {place} ({reason})" if place else reason
