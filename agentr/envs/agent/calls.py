"""The model calls of one run of the program: which of them wait for the actor, and which are only retries."""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import orjson

from agentr.chat.messages import Message, call_id
from agentr.chat.replies import Reply
from agentr.dialects import DIALECTS
from agentr.dialects.base import Dialect, Json, ModelReply, ModelRequest, Refusal
from agentr.envs.agent.others import Forwarder, RecordedAnswer, take_recorded
from agentr.envs.contract import MAX_OBSERVATION_CHARACTERS

ENDED = "This key names no episode that is being played. Use the key that the program was given."


class Payload(NamedTuple):
    content_type: str
    body: bytes


@dataclass(eq=False)
class _Sent:
    """A request and its retries."""

    raw: bytes
    answer: asyncio.Future[Payload | Refusal]
    listeners: int = 0
    delivered: bool = False


@dataclass(eq=False)
class ModelCall:
    request: ModelRequest
    dialect: Dialect
    body: Json
    sent: _Sent = field(repr=False)


class ModelCalls:
    def __init__(self, forwarder: Forwarder) -> None:
        self.key = f"agentr-{secrets.token_hex(16)}"
        self.waiting: list[ModelCall] = []
        self.changed = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self.overlapped = False  # two calls waited for the actor at once
        self.last_refusal = ""  # unless a later call succeeded
        self.to_replay: list[RecordedAnswer] = []  # answers of other models, from the record of the step under way
        self.heard: list[RecordedAnswer] = []  # and those that this step was given
        self._forwarder = forwarder
        self._sent: list[_Sent] = []
        self._answered: list[_Sent] = []  # by the actor
        self._dialects = {route: dialect() for route, dialect in DIALECTS.items()}
        self._tool_calls = 0
        self._forwarding: set[asyncio.Task[None]] = set()

    @property
    def unheard(self) -> bool:
        """Whether the program has stopped waiting for a reply of the actor."""
        return bool(self.waiting) or not all(sent.delivered for sent in self._answered)

    async def serve(self, route: str, raw: bytes, *, marked_as_retry: bool) -> Payload:
        """Answer a request, or raise `Refusal`. If the client goes away, the call waits for its retry."""
        sent = next((sent for sent in reversed(self._sent) if sent.raw == raw), None)
        # An equal body alone may be a real call, such as a second vote.
        if sent and (marked_as_retry or not (sent.delivered or sent.listeners)):
            self.counts["agent_retries"] += 1
        else:
            sent = self._accept(route, raw)
        sent.listeners += 1
        try:
            answer = await asyncio.shield(sent.answer)
        finally:
            sent.listeners -= 1
        if isinstance(answer, Refusal):
            raise answer
        sent.delivered, self.last_refusal = True, ""
        return answer

    def _accept(self, route: str, raw: bytes) -> _Sent:
        try:
            body = orjson.loads(raw)
        except orjson.JSONDecodeError as error:
            raise Refusal(f"The request is not valid JSON ({error.msg}).") from None
        if not isinstance(body, dict):
            raise Refusal("The request must be a JSON object.")
        sent = _Sent(raw, asyncio.get_running_loop().create_future())
        if isinstance(body.get("model"), str) and body["model"] in self._forwarder.others:
            task = asyncio.create_task(self._ask_other(route, body, sent))
            self._forwarding.add(task)
            task.add_done_callback(self._forwarding.discard)
        elif route not in self._dialects:
            raise Refusal(f"Agent-R cannot honour {route[:80]}. List that call's model in envs.agent.others.")
        else:
            dialect = self._dialects[route]
            request = dialect.read_request(body)
            _refuse_long_messages(request)
            self.overlapped |= bool(self.waiting)
            self.waiting.append(ModelCall(request, dialect, body, sent))
            self.changed.set()
        self._sent.append(sent)
        return sent

    async def _ask_other(self, route: str, body: Json, sent: _Sent) -> None:
        answered = take_recorded(self.to_replay, route, body)
        try:
            answered = answered or await self._forwarder.forward(route, body)
        except Refusal as refusal:
            self._sent.remove(sent)  # so that a retry goes to the server again
            sent.answer.set_result(refusal)
            return
        self.heard.append(answered)
        self.counts["other_model_calls"] += 1
        sent.answer.set_result(Payload(answered.content_type, answered.body.encode()))

    def answer(self, call: ModelCall, reply: Reply, *, cut_short: bool) -> None:
        numbered = enumerate(reply.calls, self._tool_calls + 1)
        calls = tuple(replace(each, id=call_id(number)) for number, each in numbered)
        self._tool_calls += len(calls)
        self.waiting.remove(call)
        self._answered.append(call.sent)
        message = Message("assistant", reply.text, reasoning=reply.reasoning, tool_calls=calls)
        whole = call.dialect.write_reply(call.body, ModelReply(message, cut_short), len(self._answered))
        if call.body.get("stream"):
            payload = Payload("text/event-stream", b"".join(call.dialect.write_stream(call.body, whole)))
        else:
            payload = Payload("application/json", orjson.dumps(whole))
        call.sent.answer.set_result(payload)

    def end(self) -> None:
        """Give whoever still waits an error that no client retries."""
        for task in self._forwarding:
            task.cancel()
        for sent in self._sent:
            if not sent.answer.done():
                sent.answer.set_result(Refusal(ENDED, status=401))


def _refuse_long_messages(request: ModelRequest) -> None:
    for message in request.prompt.messages:
        if max(len(message.content), len(message.reasoning)) > MAX_OBSERVATION_CHARACTERS:
            raise Refusal(f"A message may hold {MAX_OBSERVATION_CHARACTERS:,} characters.")
