"""Verdicts from a server that `latentgrm serve` started."""

import asyncio
import json
import os
import random
import re
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict
from itertools import count
from typing import Any

import httpx

from latentgrm.judging.concurrency import gather_or_cancel
from latentgrm.protocol import IDENTITY_HEADER, InputError, JudgeOptions, Pair, Verdict

_PAIRS_PER_REQUEST = 8
"""The server merges requests into one batch anyway, and a small one is cheap to repeat."""
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_RETRIES_BEFORE_CONTACT, _RETRIES_AFTER_CONTACT = 3, 12
_KEY_VARIABLES = ("LATENTGRM_API_KEY", "VLLM_API_KEY")
_HINTS = {
    401: f"It wants its API key: set {_KEY_VARIABLES[0]}.",
    404: "It has no /v1/judge: start it with `latentgrm serve`.",
}


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _background_loop() -> asyncio.AbstractEventLoop:
    """All requests run here, so that callers in any thread or event loop share connections and limits."""
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        # Threads may race to here, and `setdefault` picks one winner. A lock could be forked while held.
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="latentgrm-http", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


class HttpSource:
    """Judging has no side effects, so a request that fails on the way or in the server is sent again.

    `timeout` is in seconds, for one attempt. By default, `retries` waits a few seconds for a server that
    has never answered, and about three minutes for one that has, which outlasts a restart.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        max_concurrency: int = 32,
        timeout: float = 600.0,
        retries: int | None = None,
    ) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"the server's URL is malformed: {error}") from None
        if not address.host or address.userinfo or address.query:
            raise InputError("the server's URL needs a host, and takes no user name, password or query")
        if max_concurrency < 1 or not timeout > 0 or (retries or 0) < 0:
            raise InputError("max_concurrency and timeout must be positive, and retries must not be negative")
        self.url = url.rstrip("/").removesuffix("/v1/judge").removesuffix("/v1")
        self.max_concurrency, self.timeout, self.retries = max_concurrency, timeout, retries
        self._api_key = api_key
        self.identity: str | None = None
        """A digest of the judge that gave the latest verdicts."""
        self._has_answered = False
        self._sessions: dict[int, tuple[httpx.AsyncClient, asyncio.Semaphore]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def check(self, pair: Pair, options: JudgeOptions) -> None:
        """Only the server knows its judge's limits."""

    def decide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        future = self._submit(pairs, options)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt, hanging up frees the server too.

    async def adecide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return await asyncio.wrap_future(self._submit(pairs, options))

    def _submit(self, pairs: Sequence[Pair], options: JudgeOptions) -> Future[list[Verdict]]:
        return asyncio.run_coroutine_threadsafe(self._judge(pairs, options), _background_loop())

    async def _judge(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        starts = range(0, len(pairs), _PAIRS_PER_REQUEST)
        parts = await gather_or_cancel(self._judge_part(pairs, start, options) for start in starts)
        return [verdict for part in parts for verdict in part]

    async def _judge_part(self, pairs: Sequence[Pair], start: int, options: JudgeOptions) -> list[Verdict]:
        client, slots = self._session()
        part = pairs[start : start + _PAIRS_PER_REQUEST]
        async with slots:
            body = json.dumps({"pairs": [asdict(pair) for pair in part], **asdict(options)})
            response = await self._post(client, body)
        if not response.is_success:
            raise self._refusal(response, start if len(pairs) > 1 else None)
        self.identity = response.headers.get(IDENTITY_HEADER)
        try:
            verdicts = response.json()["verdicts"]
            return [Verdict.from_dict(verdict) for _, verdict in zip(part, verdicts, strict=True)]
        except (KeyError, TypeError, ValueError):
            raise ConnectionError(f"{self.url} answered, but not with a verdict for each pair") from None

    async def _post(self, client: httpx.AsyncClient, body: str) -> httpx.Response:
        for attempt in count():
            try:
                async with asyncio.timeout(self.timeout):
                    response = await client.post(f"{self.url}/v1/judge", content=body)
            except TimeoutError:
                failure = f"no answer within {self.timeout:g} seconds"
            except httpx.RequestError as error:
                failure = str(error) or type(error).__name__
            else:
                if response.status_code not in _TRANSIENT:
                    self._has_answered = True
                    return response
                failure = f"status {response.status_code}, {_error_of(response)[0]}"
            default = _RETRIES_AFTER_CONTACT if self._has_answered else _RETRIES_BEFORE_CONTACT
            if attempt >= (default if self.retries is None else self.retries):
                break
            # The jitter keeps a cluster's clients from all returning at one instant.
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.uniform(0.75, 1))
        raise ConnectionError(f"gave up on {self.url} after attempt {attempt + 1}: {failure}")

    def _refusal(self, response: httpx.Response, start: int | None) -> InputError:
        """The server counts pairs within one request, and the caller within the whole list."""
        message, parameter = _error_of(response)
        if place := re.search(r"\bpairs\.(\d+)", parameter):
            cause = message.removeprefix(f"pair {place[1]}: ").removesuffix(f" (parameter={parameter})")
            return InputError(cause if start is None else f"pair {start + int(place[1])}: {cause}")
        hint = _HINTS.get(response.status_code, "")
        return InputError(
            f"{self.url} answered {response.status_code}: {message.rstrip('.')}. {hint}".strip()
        )

    def _session(self) -> tuple[httpx.AsyncClient, asyncio.Semaphore]:
        """Made on first use in each process: connections survive neither a fork nor a pickle."""
        if (pid := os.getpid()) not in self._sessions:
            client = httpx.AsyncClient(
                headers={"Content-Type": "application/json", **self._authorization()},
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=self.max_concurrency),
                # A proxy named in the environment cannot reach this machine's loopback.
                trust_env=httpx.URL(self.url).host not in ("localhost", "127.0.0.1", "::1"),
            )
            self._sessions[pid] = client, asyncio.Semaphore(self.max_concurrency)
            weakref.finalize(self, _close, client, asyncio.get_running_loop()).atexit = False
        return self._sessions[pid]

    def _authorization(self) -> dict[str, str]:
        from_environment = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "")
        key = (from_environment if self._api_key is None else self._api_key).strip()
        if not (key.isascii() and key.isprintable()):
            # The HTTP library's own complaint would quote the key.
            raise InputError("the API key holds a character that an HTTP header cannot carry")
        return {"Authorization": f"Bearer {key}"} if key else {}


def _close(client: httpx.AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
    asyncio.run_coroutine_threadsafe(client.aclose(), loop)


def _error_of(response: httpx.Response) -> tuple[str, str]:
    """The message of an error in OpenAI's format, and the parameter that it blames."""
    try:
        error = response.json()["error"]
        return str(error["message"]), str(error.get("param") or "")
    except (KeyError, TypeError, ValueError):
        return response.reason_phrase, ""
