"""The model calls of one run of the program: which of them wait for the actor, and which are only retries."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import orjson

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, Message, call_id, rewrite_json
from agentr.chat.replies import OVERFLOW, Reply
from agentr.chat.usage import CHARACTERS_IN_A_TOKEN, Usage
from agentr.dialects import DIALECTS
from agentr.dialects.base import Dialect, Json, ModelReply, ModelRequest, Refusal
from agentr.envs.agent.others import Forwarder, RecordedAnswer, take_recorded, tokens_in
from agentr.envs.contract import MAX_OBSERVATION_CHARACTERS
from agentr.files import sanitize

ENDED = "This key names no episode that is being played. Use the key that the program was given."
_COUNT_TOKENS = {"/messages/count_tokens": "/messages", "/responses/input_tokens": "/responses"}  # to the call's route


class Payload(NamedTuple):
    content_type: str
    body: bytes
    status: int = 200


@dataclass(eq=False)
class _Sent:
    """A request and its retries."""

    identity: tuple[str, str, bytes]  # its route, its Azure deployment and its body
    answer: asyncio.Future[Payload | Refusal]
    listeners: int = 0
    delivered: bool = False


@dataclass(eq=False)
class ModelCall:
    request: ModelRequest
    dialect: Dialect
    body: Json
    sent: _Sent = field(repr=False)
    reports_failure: bool  # the program itself flags a result of the reply before as an error


class ModelCalls:
    def __init__(self, forwarder: Forwarder, actor: Sequence[str]) -> None:
        self.key = f"agentr-{secrets.token_hex(16)}"
        self.waiting: list[ModelCall] = []
        self.changed = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self.overlapped = False  # two calls waited for the actor at once
        self.last_refusal = ""  # unless a later call succeeded
        self.to_replay: list[RecordedAnswer] = []  # answers of other models, from the record of the step under way
        self.heard: list[RecordedAnswer] = []  # and those that this step was given
        self.tokens_of_others = 0  # since they were last counted
        self._forwarder = forwarder
        self._actor = list(actor)  # the model names that it answers
        self._usage = Usage()  # of its latest reply
        self._sent: list[_Sent] = []
        self.answered: list[_Sent] = []  # by the actor
        self._dialects = {route: dialect() for route, dialect in DIALECTS.items()}
        self._tool_calls = 0
        self._forwarding: set[asyncio.Task[None]] = set()

    @property
    def unheard(self) -> bool:
        """Whether the program has stopped waiting for a reply of the actor."""
        return bool(self.waiting) or not all(sent.delivered for sent in self.answered)

    async def serve(self, route: str, raw: bytes, *, deployment: str, marked_as_retry: bool) -> Payload:
        """Answer a request, or raise `Refusal`. If the client goes away, the call waits for its retry."""
        identity = (route, deployment, raw)
        sent = next((sent for sent in reversed(self._sent) if sent.identity == identity), None)
        # An equal body alone may be a real call, such as a second vote.
        if sent and (marked_as_retry or not (sent.delivered or sent.listeners)):
            self.counts["agent_retries"] += 1
        else:
            sent = self._accept(route, deployment, raw)
        sent.listeners += 1
        try:
            answer = await asyncio.shield(sent.answer)
        finally:
            sent.listeners -= 1
        if isinstance(answer, Refusal):
            raise answer
        sent.delivered, self.last_refusal = True, ""
        return answer

    def _accept(self, route: str, deployment: str, raw: bytes) -> _Sent:
        try:
            body = orjson.loads(raw)
        except orjson.JSONDecodeError as error:
            raise Refusal(f"The request is not valid JSON ({error.msg}).") from None
        if not isinstance(body, dict):
            raise Refusal("The request must be a JSON object.")
        if deployment:
            body["model"] = deployment
        sent = _Sent((route, deployment, raw), asyncio.get_running_loop().create_future())
        if isinstance(body.get("model"), str) and body["model"] in self._forwarder.others:
            task = asyncio.create_task(self._ask_other(route, body, sent))
            self._forwarding.add(task)
            task.add_done_callback(self._forwarding.discard)
        elif route in _COUNT_TOKENS:
            prompt = self._dialects[_COUNT_TOKENS[route]].read_request(body).prompt
            sent.answer.set_result(_json({"input_tokens": self._usage.for_prompt(prompt).prompt_tokens}))
        elif route not in self._dialects:
            raise Refusal(f"Agent-R cannot honour {route[:80]}. List that call's model in envs.agent.others.")
        else:
            self._require_actor(body.get("model"))
            dialect = self._dialects[route]
            request = dialect.read_request(body)
            call = ModelCall(_as_shown(request), dialect, body, sent, _reports_failure(request.prompt))
            self.overlapped |= bool(self.waiting)
            self.waiting.append(call)
            self.changed.set()
        self._sent.append(sent)
        return sent

    def _require_actor(self, model: object) -> None:
        """Refuse a second model, which may be a grader: the actor would be trained to pass its own answers."""
        if not model:
            return
        self._actor = self._actor or [str(model)]
        if str(model) not in self._actor:
            raise Refusal(
                f"The agent calls the model {model!r:.80}, but the actor is {', '.join(map(repr, self._actor)):.200}. "
                "If the actor should answer both, and be trained on both, list them in envs.agent.actor. Otherwise "
                "give the other a server in envs.agent.others.",
                "model",
            )

    async def _ask_other(self, route: str, body: Json, sent: _Sent) -> None:
        answered = take_recorded(self.to_replay, route, body)
        try:
            if answered is None:
                answered = await self._forwarder.forward(route, body)
                self.tokens_of_others += tokens_in(body, answered)
        except Refusal as refusal:
            self._sent.remove(sent)  # so that a retry goes to the server again
            sent.answer.set_result(refusal)
            return
        self.heard.append(answered)
        self.counts["other_model_calls"] += 1
        sent.answer.set_result(Payload(answered.content_type, answered.body.encode()))

    def answer(self, call: ModelCall, reply: Reply, *, cut_short: bool) -> None:
        """Send the actor's reply, or the provider's own error if the prompt was too long for it."""
        self.waiting.remove(call)
        self.answered.append(call.sent)
        usage, dialect = reply.usage or Usage(), call.dialect
        if reply.action == OVERFLOW:
            self.counts["overflows_passed_on"] += 1
            call.sent.answer.set_result(_json(dialect.write_error(dialect.overflow(usage.overflow)), status=400))
            return
        numbered = enumerate(reply.calls, self._tool_calls + 1)
        calls = tuple(replace(each, id=call_id(number)) for number, each in numbered)
        self._tool_calls += len(calls)
        self._usage = (usage if usage.prompt_tokens else self._usage).for_prompt(call.request.prompt)
        written = ModelReply(
            Message("assistant", reply.text, reasoning=reply.reasoning, tool_calls=calls),
            cut_short,
            prompt_tokens=self._usage.prompt_tokens,
            completion_tokens=usage.completion_tokens or 1 + len(reply.whole) // CHARACTERS_IN_A_TOKEN,
            stopped_by=usage.stopped_by,
        )
        whole = dialect.write_reply(call.body, written, len(self.answered))
        if call.body.get("stream"):
            call.sent.answer.set_result(Payload("text/event-stream", b"".join(dialect.write_stream(call.body, whole))))
        else:
            call.sent.answer.set_result(_json(whole))

    def end(self) -> None:
        """Give whoever still waits an error that no client retries."""
        for task in self._forwarding:
            task.cancel()
        for sent in self._sent:
            if not sent.answer.done():
                sent.answer.set_result(Refusal(ENDED, status=401))


def _json(body: Json, status: int = 200) -> Payload:
    return Payload("application/json", orjson.dumps(body), status)


def _as_shown(request: ModelRequest) -> ModelRequest:
    """Return a request as it is shown and stored: with secrets masked, and with its template's arguments."""
    prompt, rules = request
    for message in prompt.messages:
        if max(len(message.content), len(message.reasoning)) > MAX_OBSERVATION_CHARACTERS:
            raise Refusal(f"A message may hold {MAX_OBSERVATION_CHARACTERS:,} characters.")
    first, *rest = (message.rewritten(sanitize)._replace(failed=False) for message in prompt.messages)
    if rules.template_options:
        first = first._replace(template=to_json(rules.template_options))
    return ModelRequest(Conversation((first, *rest), tuple(rewrite_json(prompt.tools, sanitize))), rules)


def _reports_failure(prompt: Conversation) -> bool:
    answers = takewhile(lambda message: message.role != "assistant", reversed(prompt.messages))
    return any(message.failed for message in answers)
