"""JSON over HTTP to one server or several replicas, with retries.

A failed request is tried twice more on its replica, which holds its prefix, before it goes to the next. Waits double
from 0.5 s to 30 s, or follow `Retry-After`. A request gets twice `engine.retries` rounds if others succeed meanwhile.
The run stops when three trees in a row fail that way, or after two rounds if no server has ever been reached. Redirects
are not followed. `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` apply, except to localhost.
"""

import itertools
import json
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from agentr.config import ModelSpec
from agentr.config.keys import how_to_give_a_key, key_for
from agentr.dialects.openai_common import write_key
from agentr.errors import AgentRError, BackendError, ContextOverflow, RequestFault, UsageError
from agentr.files import sanitize
from agentr.seeds import derive_seed

T = TypeVar("T")
log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # seconds between attempts
FIRST_CONNECT, LATER_CONNECT = 4.0, 30.0  # a server that has answered before may just be busy
DOWN_SECONDS = 30.0  # for which a dead replica is tried last
ROUNDS_AT_HOME = 2  # a passing fault is waited out on the replica that holds the tree's prefix
LONGEST_RETRY_AFTER = 600.0
NOTABLE_WAIT = 10.0  # a longer one is announced, since it would look like a hang
HOPELESS_GROUPS = 3  # failing with no success between them: then the fault is the server's, not a request's
MAX_REPLY_BYTES = 64 * 2**20

_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum model length|max_model_len|(prompt|input) is too long"
    r"|too many (input )?tokens|`inputs` tokens \+|input token count|maximum (allowed|prompt) length",
    re.IGNORECASE,
)
# No retry mends these, whatever their status. llama.cpp gives 500 for a request that it will never take.
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance is too low", re.IGNORECASE)
_NEVER_TAKEN = re.compile(r"--jinja|unsupported param|jinja exception|roles must alternate", re.IGNORECASE)
_LIMIT_REACHED = re.compile(r"max_tokens or model output limit was reached", re.IGNORECASE)
_FLAGGED = re.compile(r"flagged|moderat|guardrail|content.(policy|filter)", re.IGNORECASE)
_NO_MODEL = re.compile(r"(invalid|unknown|no such) model|model\b.{0,200}(does not exist|not found)", re.IGNORECASE)


class Transient(Exception):
    """An attempt failed in a way that another may not. `down` blames the server rather than the request."""

    def __init__(
        self, what: str, *, status: int = 0, down: bool = False, silent: bool = False, retry_after: float = 0.0
    ) -> None:
        super().__init__(what)
        self.status, self.down, self.silent, self.retry_after = status, down, silent, retry_after


class LimitReached(RequestFault):
    """The reply used up `max_tokens`, and the server reports that as an error."""


class NotFound(BackendError):
    """The server does not know the model or the route."""


class Servers:
    def __init__(self, spec: ModelSpec) -> None:
        if not spec.server:
            raise UsageError(f"--backend {spec.backend} needs --server, such as http://127.0.0.1:8000/v1.")
        self.urls = list(dict.fromkeys(spec.server))
        self._answered: set[str] = set()
        self._engine = spec.engine
        self._rounds_at_home = min(ROUNDS_AT_HOME, spec.engine.retries)
        self._keys = {url: key_for(url, spec.engine.api_key_env) for url in self.urls}
        self._proxies = {url: _proxy(url) for url in self.urls}
        self._session: aiohttp.ClientSession | None = None
        self._turns = itertools.count()
        self._down_until: dict[str, float] = {}
        self._last_success = dict.fromkeys(self.urls, 0.0)
        self._given_up: set[str] = set()
        self._quiet_until = 0.0  # the end of the last wait that was announced

    async def call(self, attempt: Callable[[str], Awaitable[T]], group: str = "", only: str | None = None) -> T:
        """Run `attempt(url)` on the group's replica, then on the others, in rounds until it stops being `Transient`.

        While other requests succeed the faults are chance, so this one gets twice the retries: among a run's millions
        of requests, some would use up the usual number.
        """
        urls = [only] if only else self.urls
        began = watched_from = time.monotonic()
        retries, rounds = self._engine.retries, 0

        async def next_round() -> T:
            nonlocal rounds
            rounds += 1
            return await self._round(attempt, self._order(urls, group), began, stay=rounds <= self._rounds_at_home)

        def others_succeed() -> bool:
            return any(self._last_success[url] > watched_from for url in urls)

        def hopeless(failure: Transient, rounds: int) -> bool:
            nonlocal retries, watched_from
            if others_succeed() and retries < rounds <= 2 * self._engine.retries:
                retries *= 2
                watched_from = time.monotonic()  # that success may have been a dying server's last
            never_reached = failure.down and self._answered.isdisjoint(urls)
            return rounds > retries or (never_reached and rounds > 1)

        try:
            result = await self._retried(next_round, hopeless)
        except Transient as failure:
            stop = bool(only) or (failure.down and not others_succeed())
            raise self._give_up(failure, group, rounds, stop=stop) from None
        self._given_up.clear()
        return result

    async def insist(self, step: Callable[[], Awaitable[T]]) -> T:
        """Retry one step of a longer attempt on its replica. Else each step would add to the risk."""

        def hopeless(failure: Transient, rounds: int) -> bool:
            return failure.down or failure.silent or rounds > self._rounds_at_home

        return await self._retried(step, hopeless)

    async def send(self, url: str, route: str, body: dict[str, Any] | None = None) -> bytes:
        """Make one attempt: a POST of `body`, or else a GET."""
        method, data = "GET", None
        if body is not None:
            method, data = "POST", orjson.dumps(body)
        connect = LATER_CONNECT if url in self._answered else FIRST_CONNECT
        try:
            async with self._open().request(
                method,
                url + route,
                data=data,
                headers=write_key(self._keys.get(url, "")),
                timeout=aiohttp.ClientTimeout(total=self._engine.timeout, sock_connect=connect),
                proxy=self._proxies[url],
                allow_redirects=False,  # the key and the prompts go only where the user said
            ) as response:
                self._answered.add(url)
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise RequestFault(f"{url} sent a reply of more than {MAX_REPLY_BYTES:,} bytes.")
        except aiohttp.ClientConnectorError as error:
            raise Transient(f"Cannot connect to {url} ({error.os_error})", down=True) from None
        except aiohttp.ConnectionTimeoutError:
            raise Transient(f"Cannot connect to {url} within {connect:g} s", down=True) from None
        except TimeoutError:
            raise Transient(
                f"{url} gave no reply within engine.timeout = {self._engine.timeout:g} s", silent=True
            ) from None
        except (aiohttp.ClientError, OSError) as error:  # the text of these may quote the request's headers
            raise Transient(f"{url} dropped the connection ({type(error).__name__})") from None
        if not 200 <= response.status < 300:
            raise self._refusal(url, route, response.status, bytes(content), response.headers.get("Retry-After", ""))
        return bytes(content)

    async def fetch(self, url: str, route: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        """Make one attempt, whose JSON reply goes through `read`. A reply of the wrong shape is `Transient`."""
        content = await self.send(url, route, body)
        try:
            return read(_parse(content))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            status = _status_within(content)
            if status:
                raise self._refusal(url, route, status, content) from None
            raise Transient(f"{url} sent a malformed reply: {self._quote(content)}") from None

    async def close(self) -> None:
        """Drop the connections. A later request opens new ones."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _retried(self, attempt: Callable[[], Awaitable[T]], hopeless: Callable[[Transient, int], bool]) -> T:
        """Repeat `attempt` while it is `Transient`, until `hopeless` says so of a failure and its number."""
        try:  # tenacity starts only at a failure, since its own work would add a third to each request's
            return await attempt()
        except Transient as failure:
            first = [failure]

        async def awaited() -> T:
            if first:
                raise first.pop()
            return await attempt()

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Transient),
            stop=lambda state: hopeless(_failure(state), state.attempt_number),
            wait=_wait,
            before_sleep=self._announce_wait,
            reraise=True,
        )
        return await retrying(awaited)

    def _announce_wait(self, state: RetryCallState) -> None:
        failure, wait = _failure(state), state.upcoming_sleep
        if wait < NOTABLE_WAIT or time.monotonic() < self._quiet_until:  # once for all the requests that wait
            return
        self._quiet_until = time.monotonic() + wait
        notice = f"{failure}. Waiting {wait:.0f} s before trying again"
        if failure.retry_after > 0:
            notice += f" (it asks for {failure.retry_after:.0f} s)"
        if failure.status == 429:
            notice += ". A lower --concurrency may stay within its limit"
        log.warning("%s.", notice)

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            headers = {"Content-Type": "application/json"}
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # uvicorn hangs up after 5 s
            self._session = aiohttp.ClientSession(connector=connector, headers=headers)
        return self._session

    async def _round(self, attempt: Callable[[str], Awaitable[T]], urls: list[str], began: float, *, stay: bool) -> T:
        failures = []
        for url in urls:
            try:
                result = await attempt(url)
            except Transient as failure:
                failures.append(failure)
                if failure.down or (self._last_success[url] < began and (failure.silent or not stay)):
                    self._avoid(url, failure)
                elif stay:
                    break
            else:
                self._last_success[url] = time.monotonic()
                self._down_until.pop(url, None)
                return result
        raise min(failures, key=lambda failure: (failure.down, -failure.retry_after))

    def _avoid(self, url: str, failure: Transient) -> None:
        if url not in self._down_until and len(self.urls) > 1:
            log.warning("%s. Its requests go to the other replicas for now.", failure)
        self._down_until[url] = time.monotonic() + DOWN_SECONDS

    def _order(self, urls: list[str], group: str) -> list[str]:
        """Rank the replicas. Each group has its own ranking, so a dead one's groups spread over the rest."""
        if len(urls) == 1:
            return urls
        place, now = group or next(self._turns), time.monotonic()
        return sorted(urls, key=lambda url: (self._down_until.get(url, 0) > now, derive_seed(place, url)))

    def _give_up(self, failure: Transient, group: str, rounds: int, *, stop: bool) -> AgentRError:
        self._given_up.add(group)
        if stop or len(self._given_up) >= HOPELESS_GROUPS:
            return BackendError(
                f"{failure}. Check that the server is running, and --server. The same command resumes the run."
            )
        return RequestFault(f"A request failed {rounds} times; the last: {failure}.")

    def _refusal(self, url: str, route: str, status: int, content: bytes, retry_after: str = "") -> Exception:
        """Tell what an error means. Its words come first, since servers disagree on the status."""
        said = self._quote(content)
        if status == 403 and _FLAGGED.search(said):  # OpenRouter's answer to one prompt; the key is good
            return RequestFault(f"{url} refused a prompt (HTTP 403): {said}.")
        if status in (401, 403):  # the body may quote a part of the key
            problem = "rejected the key" if self._keys.get(url) else "wants a key"
            remedy = how_to_give_a_key(url, self._engine.api_key_env, "engine.api_key_env")
            others = "A judge has judge.api_key_env, and a teacher has teacher.api_key_env."
            return BackendError(f"{url} {problem} (HTTP {status}). {remedy} {others}")
        what = f"{url}{route} answered HTTP {status}: {said}"
        if _NO_CREDIT.search(said):
            return BackendError(f"{what}. Your account there has no credit left. The same command resumes the run.")
        overflow = status == 413 or (status != 429 and bool(_OVERFLOW.search(said)))  # a 429 may count tokens too
        if (status in (408, 429) or status >= 500) and not (overflow or _NEVER_TAKEN.search(said)):
            return Transient(what, status=status, down=status in (502, 503), retry_after=_retry_after(retry_after))
        kind: type[AgentRError] = RequestFault
        if _LIMIT_REACHED.search(said):
            kind = LimitReached
        elif overflow:
            kind, what = ContextOverflow, f"{what}. That limit is the server's: give it a longer context there."
        elif status in (404, 405) or _NO_MODEL.search(said):
            kind, what = NotFound, f"{what}. Check --model and --server."
        elif status < 400 or status == 402:
            kind, what = BackendError, f"{what}. Check --server and your account there; redirects are not followed."
        return kind(what)

    def _quote(self, content: bytes) -> str:
        """Quote the server's own words, on one line and without the key."""
        try:
            said = _parse(content)
            said = said.get("error") or said
            if not isinstance(said, dict):
                said = {"message": said}
            text = str(said["message"])
            if isinstance(said.get("metadata"), dict) and said["metadata"].get("raw"):  # OpenRouter's provider's own
                text += f": {said['metadata']['raw']}"
            if isinstance(said.get("code"), str):
                text += f" ({said['code']})"
        except (ValueError, LookupError, AttributeError, RecursionError):
            text = content.decode(errors="replace")
        for key in filter(None, self._keys.values()):
            text = text.replace(key, "[key]")
        words = "".join(c if c.isprintable() else " " for c in sanitize(text[:500])).split()
        return " ".join(words).rstrip(".") or "(nothing)"


def _failure(state: RetryCallState) -> Transient:
    assert state.outcome is not None
    return cast(Transient, state.outcome.exception())


def _wait(state: RetryCallState) -> float:
    backoff = wait_exponential(FIRST_WAIT, LONGEST_WAIT)(state) * random.uniform(0.5, 1)
    return max(backoff, min(_failure(state).retry_after, LONGEST_RETRY_AFTER))


def _parse(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content)  # takes half an emoji and -Infinity, which servers do send


def _status_within(content: bytes) -> int | None:
    """Read the status of an error that came with HTTP 200, as OpenRouter's does once a provider has the request."""
    try:
        status = _parse(content)["error"]["code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _retry_after(header: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _proxy(url: str) -> str | None:
    """Look the proxy up in the usual variables, once: aiohttp's own look-up takes a thread for each request."""
    parts = urlsplit(url)
    if parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc):
        return None
    return getproxies().get(parts.scheme)
