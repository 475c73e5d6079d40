"""An AgentGym server as an environment: one handle an instance, created at the first reset and reused.

The servers have these limits. The client is tested against recorded exchanges of AgentGym's commit 3ef9235.

- An error sent with HTTP 200 is a fault, not an observation. Refused actions are marked, WebShop's silent ones too.
- A TextCraft index names different goals on different disks, because the server reads recipes in directory order.
- Each WebShop handle draws its own prices. A later command gets a new handle, so it may fail to replay stored trees.
- WebShop, and the 2024 versions of the others, cannot close a handle. A command reuses its handles, and they stay on
  the server until it is restarted.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from agentr.envs.adapters.agentgym.dialects import DIALECTS, ServerDialect
from agentr.envs.adapters.agentgym.server import NoAnswer, Server, ServerError
from agentr.envs.adapters.options import MAX_INSTANCES, Ids, Splits
from agentr.envs.options import one_of, whole
from agentr.errors import EnvironmentFault
from agentr.types import Step

log = logging.getLogger(__name__)

MAX_TIMEOUT = 86_400


class AgentGym:
    """An AgentGym server.

    Args:
        url: This is its address, without credentials. Proxy variables are not used.
        dialect: This is `textcraft`, `sciworld` or `webshop`, and is detected by default.
        handles: So many handles may be open at once: by default 4, and 1 for WebShop.
        timeout: An answer may take this many seconds. Keep it under `pool.timeout`.
        train: These are the training ids, as ranges such as `"0-99,120"` or as a file.
        test: These are the test ids, likewise.
    """

    def __init__(
        self,
        url: str,
        dialect: str | None = None,
        handles: int | None = None,
        timeout: float = 60.0,
        train: Ids | None = None,
        test: Ids | None = None,
    ) -> None:
        if type(timeout) not in (int, float) or not 0 < timeout <= MAX_TIMEOUT:
            raise ValueError(f"timeout must be a number of seconds, above 0 and at most {MAX_TIMEOUT:,}.")
        if handles is not None:
            whole("handles", handles, 1, MAX_INSTANCES)
        self._server = Server(url, timeout)
        self._dialect = _choose_dialect(self._server, dialect)(self._server)
        self._splits = Splits(train, test, self._dialect.resolve, self._dialect.default_tasks)
        self.instructions = self._dialect.instructions
        self.reflection_action = self._dialect.reflection_action
        self.max_turns = self._dialect.max_turns
        self.credit = self._dialect.credit
        self.max_instances = handles or self._dialect.handles
        self._handle: int | None = None
        self._in_doubt = False  # the server may still be working on a request for the handle

    def tasks(self, split: str) -> list[str]:
        return self._splits.tasks(split)

    def resolve_task(self, task: str) -> str:
        return self._dialect.resolve(task)

    def reset(self, task: str, seed: int) -> str:
        """The servers take no seed."""
        task = self.resolve_task(task)
        handles = self._server.handles
        if self._handle is None or not handles.held_by(self._handle, self):
            self._handle = handles.take_spare(self)
        if self._handle is not None:
            try:
                return self._reset(task)
            except ServerError as error:  # a restarted server has forgotten its handles
                if self._dialect.still_has(self._handle):
                    raise
                log.warning("Replacing handle %s: %s", self._handle, error)
                self._give_back(reuse=False)
        self._handle = self._dialect.create()
        self._in_doubt = False
        handles.claim(self._handle, self)
        return self._reset(task)

    def step(self, action: str) -> Step:
        with self._held() as handle:
            return self._dialect.step(handle, action)

    def outcome(self) -> float:
        return self._dialect.outcome

    def close(self) -> None:
        self._give_back(reuse=True)

    def _give_back(self, *, reuse: bool) -> None:
        handle, self._handle = self._handle, None
        if handle is None or not self._server.handles.held_by(handle, self):
            return
        reusable = False
        try:
            self._server.post("/close", {self._dialect.handle_field: handle})
        except ServerError as error:
            if error.status == 404:  # WebShop has no /close, nor have the older versions of the others
                reusable = reuse and not self._in_doubt
                if self._in_doubt:
                    log.warning("Handle %s timed out, and stays open until its server is restarted.", handle)
        except NoAnswer as error:
            log.warning("Handle %s may stay open: %s", handle, error)
        finally:
            self._server.handles.release(handle, self, reusable=reusable)

    def _reset(self, task: str) -> str:
        with self._held() as handle:
            self._dialect.outcome = 0.0
            return self._dialect.reset(handle, task)

    @contextmanager
    def _held(self) -> Iterator[int]:
        handle = self._own_handle()
        try:
            yield handle
        except NoAnswer:
            self._in_doubt = True
            raise
        self._own_handle()

    def _own_handle(self) -> int:
        if self._handle is None:
            raise EnvironmentFault("The AgentGym client has no episode. Call reset() first.")
        if not self._server.handles.held_by(self._handle, self):
            raise EnvironmentFault(f"{self._server.url} gave out handle {self._handle} twice: it was restarted.")
        return self._handle


def _choose_dialect(server: Server, name: str | None) -> type[ServerDialect]:
    if name is not None:
        name = one_of("dialect", name, DIALECTS)
    try:
        greeting = server.get("/")
    except ServerError:
        if name is None:
            raise
        greeting = None  # a proxy in front of it may serve only the other paths
    detected = next((dialect for dialect in DIALECTS.values() if dialect.greeting == greeting), None)
    if name is None:
        if detected is None:
            choices = ", ".join(DIALECTS)
            raise ValueError(f"{server.url} greets with {str(greeting)[:80]!r}. Set dialect to one of {choices}.")
        return detected
    chosen = DIALECTS[name]
    # WebShop's "ok" is what any server might say, so it overrules nobody.
    if detected not in (None, chosen, DIALECTS["webshop"]):
        raise ValueError(f"dialect is {name}, but {server.url} says {greeting!r} Correct it, or leave it out.")
    return chosen
