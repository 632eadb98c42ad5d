"""The contract between voting, which decides what to run, and a backend, which decides how."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from latentgrm.protocol import JudgeSettings

if TYPE_CHECKING:  # A server's client imports this module, and needs no torch.
    from latentgrm.latent import Trajectory

T = TypeVar("T")
Prompt = tuple[int, ...]
"""Token ids, through the start marker."""
ENGINE_WINDOW = 2048
"""Plans in one call, on a GPU. Each call ends on a few long rollouts, which leave it nearly idle."""


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    """Think after `prompt` until `should_stop`, feed the closing tokens, and read the labels."""

    prompt: Prompt
    max_steps: int
    min_steps: int = 0
    noise_scale: float = 0.0
    noise_key: int = 0
    prefix: "Trajectory | None" = None
    """Latents fed as they are before thinking goes on. They count as steps, `max_steps` at most."""

    @property
    def given_steps(self) -> int:
        return min(len(self.prefix or ()), self.max_steps)


@dataclass(frozen=True)
class Rollout:
    trajectory: "Trajectory"
    """On the CPU, the request's prefix included."""
    logits: tuple[float, ...]
    """One for each label, of the responses in the order shown."""
    ended: bool
    """Whether the judge wanted to stop where it did. False if `max_steps` closed it first."""
    criteria: tuple[float, ...] = ()
    """From a judge that grades: the log-odds that the criterion at each place is met."""

    @property
    def log_odds(self) -> float:
        """The first half of the labels against the last: of two responses, for the one shown first."""
        half = len(self.logits) // 2
        return float(np.logaddexp.reduce(self.logits[:half]) - np.logaddexp.reduce(self.logits[-half:]))


@dataclass(frozen=True)
class Plan(Generic[T]):
    """The work for one result: rounds of rollouts, each round chosen from the outcome of those before.

    A backend reserves room for `prompts` and `width`. A round that asks for more only takes longer.
    """

    prompts: tuple[Prompt, ...]
    """Those that it is likely to use, so that a backend can prefill each once and keep it."""
    width: int
    """The most rollouts that one round is likely to ask of one prompt."""
    max_steps: int
    """The most steps of any rollout."""
    rounds: Generator[list[RolloutRequest], list[Rollout], T]
    spare_tokens: int = 0
    """By how much a prompt that it makes later may be longer than `prompts`."""

    @property
    def prompt_tokens(self) -> int:
        return max(map(len, self.prompts), default=0) + self.spare_tokens


class Progress(Generic[T]):
    """Plans under way, for a backend whose rollouts finish in any order."""

    def __init__(self, plans: Sequence[Plan[T]]) -> None:
        self.plans = plans
        self._results: dict[int, T] = {}
        self._rounds: dict[int, tuple[int, dict[int, Rollout]]] = {}

    def start(self, index: int) -> list[RolloutRequest]:
        """A plan's first round, which is empty if it needs none."""
        return self._advance(index, None)

    def record(self, index: int, rollouts: dict[int, Rollout]) -> list[RolloutRequest] | None:
        """Take rollouts by their places in the round. Once that is whole: the next, or `[]` at the end."""
        size, made = self._rounds[index]
        made.update(rollouts)
        return self._advance(index, [made[place] for place in range(size)]) if len(made) == size else None

    def results(self) -> list[T]:
        return [self._results[index] for index in range(len(self.plans))]

    def _advance(self, index: int, outcome: Any) -> list[RolloutRequest]:
        try:
            while not (requests := self.plans[index].rounds.send(outcome)):
                outcome = []
        except StopIteration as finished:
            self._results[index] = finished.value
            self._rounds.pop(index, None)
            return []
        self._rounds[index] = len(requests), {}
        return requests


class Runner(Protocol):
    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        """Carry out the plans, and return their results in order."""


class Backend(Runner, Protocol):
    def check(self, plan: Plan[Any]) -> None:
        """Raise `InputError` if the plan is too long for this backend."""


def shared_tokens(prompt: Prompt, other: Prompt) -> int:
    """How far two prompts are the same."""
    most = min(len(prompt), len(other))
    return next((index for index in range(most) if prompt[index] != other[index]), most)


def single_round(requests: list[RolloutRequest]) -> Plan[list[Rollout]]:
    """A plan that runs the given rollouts and returns them."""
    return rounds_of(len(requests), requests)


def run_each(backend: Runner, requests: Iterable[RolloutRequest]) -> list[Rollout]:
    """One rollout for each request, in order."""
    return [rollout for (rollout,) in backend.run([single_round([request]) for request in requests])]


def whole_rollout(
    prompt: Sequence[int], settings: JudgeSettings, noise_key: int | None = None
) -> RolloutRequest:
    """Think until the judge stops or reaches its step cap. There is noise only with `noise_key`."""
    return RolloutRequest(
        prompt=tuple(prompt),
        max_steps=settings.max_steps,
        noise_scale=0.0 if noise_key is None else settings.noise_scale,
        noise_key=noise_key or 0,
    )


def rounds_of(size: int, requests: list[RolloutRequest]) -> Plan[list[Rollout]]:
    """A plan that runs the given rollouts, `size` at a time, and returns them."""
    parts = [requests[start : start + size] for start in range(0, len(requests), size)]

    def rounds() -> Generator[list[RolloutRequest], list[Rollout], list[Rollout]]:
        rollouts: list[Rollout] = []
        for part in parts:
            rollouts += yield part
        return rollouts

    prompts = tuple(dict.fromkeys(request.prompt for request in requests))
    width = max(max(Counter(request.prompt for request in part).values()) for part in parts)
    return Plan(prompts, width, max(request.max_steps for request in requests), rounds())


def run_in_rounds(plans: Sequence[Plan[T]], roll: Callable[[list[RolloutRequest]], list[Rollout]]) -> list[T]:
    """Advance all plans together, with one call of `roll` a round for those that are not finished."""
    progress = Progress(plans)
    asked = {index: progress.start(index) for index in range(len(plans))}
    while asked := {index: requests for index, requests in asked.items() if requests}:
        rollouts = iter(roll([request for requests in asked.values() for request in requests]))
        made = {index: [next(rollouts) for _ in requests] for index, requests in asked.items()}
        asked = {index: progress.record(index, dict(enumerate(own))) or [] for index, own in made.items()}
    return progress.results()
