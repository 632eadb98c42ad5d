"""Verdicts from a server that `latentgrm serve` started."""

import asyncio
import json
import os
import random
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import httpx

from latentgrm.data.prompt.encoder import OverlongError
from latentgrm.data.records import pair_row
from latentgrm.description import ONE_RESPONSE, JudgeDescription
from latentgrm.errors import InputError, ItemError, OptionsError, T, all_or_raise
from latentgrm.judging.sources.concurrency import gather_or_cancel
from latentgrm.protocol import (
    IDENTITY_HEADER,
    NOT_A_GRADER,
    Grade,
    JudgeInfo,
    JudgeOptions,
    JudgeSettings,
    Pair,
    Verdict,
)

_PAIRS_PER_REQUEST = 8
"""The server merges requests into one batch anyway, and a small one is cheap to repeat."""
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_RETRIES_BEFORE_CONTACT, _RETRIES_AFTER_CONTACT = 3, 12
_KEY_VARIABLES = ("LATENTGRM_API_KEY", "VLLM_API_KEY")
_HINTS = {
    401: f"It wants its API key: set {_KEY_VARIABLES[0]}.",
    404: "Start it with `latentgrm serve`, in the same version of LatentGRM.",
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


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _background_loop())


def _wait(work: Coroutine[Any, Any, T]) -> T:
    future = _submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After an interrupt, hanging up frees the server too.


class HttpSource:
    """Judging has no side effects, so a request that fails on the way or in the server is sent again.

    `timeout` is in seconds, for one attempt. By default, `retries` waits a few seconds for a server that
    has never answered, and about three minutes for one that has, which outlasts a restart.
    """

    _route, _rows, _results = "/v1/judge", "pairs", "verdicts"
    _result: Any = Verdict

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
        self._latest_identity: str | None = None
        self._has_answered = False
        self._sessions: dict[int, tuple[httpx.AsyncClient, asyncio.Semaphore]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    @cached_property
    def info(self) -> JudgeInfo:
        response = _wait(self._request("GET", "/v1/judge/info"))
        try:
            info = JudgeInfo(**response.json())
            saved: Any = info.description
            return replace(info, description=saved and JudgeDescription.from_dict(saved))
        except (KeyError, TypeError, ValueError):
            raise ConnectionError(f"{self.url} answered, but not with a judge's description") from None

    @property
    def identity(self) -> str:
        """That of the judge that gave the latest verdicts: a server may come back with another."""
        return self._latest_identity or self.info.identity

    @property
    def rubric_source(self) -> str | None:
        return self.info.rubric_source

    @property
    def description(self) -> JudgeDescription | None:
        return self.info.description

    def for_grades(self) -> "HttpSource":
        if not self.info.grades:
            raise OptionsError(NOT_A_GRADER)
        grader = _HttpGrader.__new__(_HttpGrader)
        vars(grader).update(vars(self))  # It shares the connections and their limit.
        vars(grader)["_owner"] = self  # Those that it opened are closed once it is collected.
        return grader

    def check(self, pair: Pair, options: JudgeOptions) -> None:
        """Only the server has the tokenizer."""

    def decide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return all_or_raise(_wait(self._judge(pairs, options, strict=True)))

    def decide_each(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict | InputError]:
        return _wait(self._judge(pairs, options, strict=False))

    async def adecide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return all_or_raise(await asyncio.wrap_future(_submit(self._judge(pairs, options, strict=True))))

    async def _judge(
        self, pairs: Sequence[Pair], options: JudgeOptions, strict: bool
    ) -> list[Verdict | InputError]:
        """With `strict`, the first unfit pair cancels the requests for the others."""

        async def judge_part(start: int) -> list[Verdict | InputError]:
            results = await self._judge_part(pairs[start : start + _PAIRS_PER_REQUEST], options)
            for index, result in enumerate(results, start):
                if strict and len(pairs) > 1 and isinstance(result, InputError):
                    raise ItemError(index, result)
            return results

        parts = await gather_or_cancel(map(judge_part, range(0, len(pairs), _PAIRS_PER_REQUEST)))
        return [result for part in parts for result in part]

    async def _judge_part(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict | InputError]:
        async with self._session()[1]:
            body = json.dumps({self._rows: list(map(_row, pairs)), "partial": True, **options.to_dict()})
            response = await self._request("POST", self._route, body)
        self._latest_identity = response.headers.get(IDENTITY_HEADER)
        try:
            return [
                _fault(result) if "error" in result else self._result.from_dict(result)
                for _, result in zip(pairs, response.json()[self._results], strict=True)
            ]
        except (KeyError, TypeError, ValueError):
            raise ConnectionError(f"{self.url} answered, but not with a verdict for each pair") from None

    async def _request(self, method: str, route: str, body: str | None = None) -> httpx.Response:
        client = self._session()[0]
        for attempt in count():
            try:
                async with asyncio.timeout(self.timeout):
                    response = await client.request(method, self.url + route, content=body)
            except TimeoutError:
                failure = f"no answer within {self.timeout:g} seconds"
            except httpx.RequestError as error:
                failure = str(error) or type(error).__name__
            else:
                if response.status_code not in _TRANSIENT:
                    self._has_answered = True
                    if not response.is_success:
                        raise self._refusal(response)
                    return response
                failure = f"status {response.status_code}, {_error_of(response)}"
            default = _RETRIES_AFTER_CONTACT if self._has_answered else _RETRIES_BEFORE_CONTACT
            if attempt >= (default if self.retries is None else self.retries):
                break
            # The jitter keeps a cluster's clients from all returning at one instant.
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.uniform(0.75, 1))
        raise ConnectionError(f"gave up on {self.url} after attempt {attempt + 1}: {failure}")

    def _refusal(self, response: httpx.Response) -> InputError:
        message, hint = _error_of(response).rstrip("."), _HINTS.get(response.status_code, "")
        return OptionsError(f"{self.url} answered {response.status_code}: {message}. {hint}".strip())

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


class _HttpGrader(HttpSource):
    _route, _rows, _results, _result = "/v1/grade", "rows", "grades", Grade
    description = ONE_RESPONSE

    @property
    def rubric_source(self) -> str:
        return self.info.rubric_source or JudgeSettings.rubric_source


def _row(pair: Pair) -> dict[str, Any]:
    """Without a second response, it suits a judge of one as well."""
    return pair_row(pair) | dict(pair.columns) | ({} if pair.response_b else {"response": pair.response_a})


def _fault(result: dict[str, Any]) -> InputError:
    return (OverlongError if result.get("too_long") else InputError)(result["error"])


def _close(client: httpx.AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
    asyncio.run_coroutine_threadsafe(client.aclose(), loop)


def _error_of(response: httpx.Response) -> str:
    """The message of an error in OpenAI's format."""
    try:
        return str(response.json()["error"]["message"])
    except (KeyError, TypeError, ValueError):
        return response.reason_phrase
