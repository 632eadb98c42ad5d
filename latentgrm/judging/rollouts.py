"""What a verdict and a grade share: the prompts of one item, its rollouts, and its early exits."""

import math
from collections.abc import Generator, Sequence
from typing import Any

from latentgrm.data.prompt.answers import unanswered
from latentgrm.data.prompt.encoder import OverlongError, PromptEncoder
from latentgrm.data.prompt.truncation import shorten
from latentgrm.errors import OptionsError
from latentgrm.judging.familiarity import is_unfamiliar
from latentgrm.judging.plan import Prompt, Rollout, RolloutRequest
from latentgrm.protocol import Calibration, EarlyExit, JudgeOptions, JudgeSettings, Pair, SavedRollout

_THINK_IN_FULL = Calibration(early_exits=(), vote_margin=math.inf)


def in_orders(pair: Pair, orders: Sequence[bool]) -> list[Pair]:
    return [pair.swapped() if swapped else pair for swapped in orders]


def encode_pair(
    pair: Pair, orders: Sequence[bool], encoder: PromptEncoder, options: JudgeOptions
) -> tuple[Pair, tuple[Prompt, ...], dict[str, Any]]:
    """The pair as it is shown, its prompt in each order, and the result's fields that its text decides."""

    def encode(shown: Pair) -> tuple[Prompt, ...]:
        return tuple(map(encoder.encode, in_orders(shown, orders)))

    try:
        shown, prompts = pair, encode(pair)
    except OverlongError as error:
        if not options.truncate:
            raise OverlongError(f"{error}. The `truncate` option would shorten it") from None
        shown = shorten(pair, encoder)
        prompts = encode(shown)
    return shown, prompts, marks_of(pair, shown, encoder.settings)


def marks_of(pair: Pair, shown: Pair, settings: JudgeSettings) -> dict[str, Any]:
    marks: dict[str, Any] = {"truncated": shown is not pair, "unanswered": unanswered(pair, settings.labels)}
    if not marks["unanswered"] and settings.calibration and (known := settings.calibration.familiarity):
        marks["unfamiliar"] = is_unfamiliar(shown, known, settings.template)
    return marks


def step_cap(settings: JudgeSettings, options: JudgeOptions) -> int:
    cap = settings.max_steps if options.max_steps is None else options.max_steps
    if max(options.min_steps, cap) > settings.max_steps:
        raise OptionsError(f"this judge takes at most {settings.max_steps} steps")
    return cap


def _calibration(settings: JudgeSettings, options: JudgeOptions) -> Calibration:
    return (options.early_stop and settings.calibration) or _THINK_IN_FULL


def usable_exits(settings: JudgeSettings, options: JudgeOptions) -> list[EarlyExit]:
    """At the step cap, an exit can still save the second order."""
    cap = settings.max_steps if options.max_steps is None else options.max_steps
    exits = _calibration(settings, options).early_exits
    return [early for early in exits if options.min_steps <= early.steps < cap + early.one_order]


class Rollouts:
    """The rollouts of one item so far. `marks` come from `encode_pair`."""

    def __init__(
        self,
        prompts: tuple[Prompt, ...],
        settings: JudgeSettings,
        options: JudgeOptions,
        marks: dict[str, Any],
    ) -> None:
        self.prompts, self.settings, self.options, self.marks = prompts, settings, options, marks
        self.max_steps = step_cap(settings, options)
        self.rollouts: list[Rollout] = []
        calibration = _calibration(settings, options)
        self.is_tested = calibration.familiarity is not None and not marks.get("unfamiliar")
        self.vote_margin = calibration.vote_margin if self.is_tested else math.inf
        self._early_exits = usable_exits(settings, options)

    def exits_to_try(self) -> list[EarlyExit]:
        return self._early_exits if self.is_tested else []

    def think_until(self, steps: int) -> Generator[list[RolloutRequest], list[Rollout], None]:
        """Start or extend the noise-free rollout of each prompt."""
        rollouts = dict(enumerate(self.rollouts))
        requests = {
            index: RolloutRequest(
                prompt=prompt,
                max_steps=steps,
                min_steps=self.options.min_steps,
                prefix=rollouts[index].trajectory if index in rollouts else None,
            )
            for index, prompt in enumerate(self.prompts)
            if index not in rollouts
            or not (rollouts[index].ended or len(rollouts[index].trajectory) >= steps)
        }
        if requests:
            rollouts.update(zip(requests, (yield list(requests.values())), strict=True))
        self.rollouts = list(rollouts.values())

    def exit_scale(self, otherwise: float = 1.0, one_order: bool = False) -> float:
        """That of the early exit at which the rollouts were cut, if they were."""
        cut_at = {len(rollout.trajectory) for rollout in self.rollouts if not rollout.ended}
        scales = {each.one_order: each.scale for each in self._early_exits if each.steps in cut_at}
        return scales.get(one_order, scales.get(True, otherwise))

    def is_swapped(self, index: int) -> bool:
        return False

    def effort(self) -> dict[str, Any]:
        """The result's fields that count and hold its rollouts."""
        steps = [len(rollout.trajectory) for rollout in self.rollouts]
        cap_hits = sum(
            0 < count == self.max_steps and not rollout.ended
            for count, rollout in zip(steps, self.rollouts, strict=True)
        )
        saved = tuple(map(self._saved, range(len(steps)))) if self.options.trajectories else None
        return {"rollouts": len(steps), "latent_steps": sum(steps), "cap_hits": cap_hits, "thoughts": saved}

    def _saved(self, index: int) -> SavedRollout:
        rollout, swapped = self.rollouts[index], self.is_swapped(index)
        latents = rollout.trajectory.token_ids.tolist(), rollout.trajectory.weights.tolist()
        return SavedRollout(
            swapped, -rollout.log_odds if swapped else rollout.log_odds, *latents, rollout.ended
        )
