"""Scores for N responses from pairwise probabilities."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from latentgrm.judging.voting import judged_text
from latentgrm.latent import draw_key
from latentgrm.protocol import InputError, JudgeOptions, Pair, Verdict

_RIDGE = 0.01
"""Keeps the strength of a response that wins or loses every comparison finite."""


class Tournament:
    """The comparisons that rank some responses, and the Bradley-Terry scores that follow from them.

    Equal answers are entered once. The entrants stand in a ring ordered by their text's hash, so the
    caller's order has no effect. Each meets the next one and one across the ring: at most 2N comparisons.
    """

    def __init__(
        self,
        instruction: str,
        responses: Sequence[str],
        rubric: str | None,
        options: JudgeOptions,
        all_pairs: bool = False,
    ) -> None:
        if isinstance(responses, str) or not all(isinstance(response, str) for response in responses):
            raise InputError("responses must be a list of texts")
        self._answers = [judged_text(Pair("", response, ""), options).response_a for response in responses]
        originals = dict(zip(self._answers, responses, strict=True))
        self._entrants = sorted(filter(None, originals), key=lambda answer: (draw_key(answer), answer))
        count = len(self._entrants)
        if all_pairs or count <= 5:
            self._matches = list(combinations(range(count), 2))
        else:
            strides = (1, math.isqrt(count))
            self._matches = [
                (first, (first + stride) % count) for stride in strides for first in range(count)
            ]
        texts = [originals[answer] for answer in self._entrants]
        self.pairs = [
            Pair(instruction, texts[first], texts[second], rubric) for first, second in self._matches
        ]

    def scores(self, verdicts: Sequence[Verdict]) -> list[float]:
        """Each response's chance of beating an average entrant, given the verdicts on `pairs`.

        An empty or unfinished answer scores 0.
        """
        design = np.zeros((len(self._matches), len(self._entrants)))
        for row, (first, second) in enumerate(self._matches):
            design[row, first], design[row, second] = 1, -1
        observed = np.array([verdict.p_a for verdict in verdicts])
        strengths = np.zeros(len(self._entrants))
        for _ in range(100):  # Newton's method, in steps short enough not to overshoot.
            expected = _sigmoid(design @ strengths)
            gradient = design.T @ (observed - expected) - _RIDGE * strengths
            curvature = design.T * (expected * (1 - expected)) @ design + _RIDGE * np.eye(len(strengths))
            step = np.linalg.solve(curvature, gradient)
            size = np.abs(step).max(initial=0)
            strengths += step / max(1, size)
            if size < 1e-9:
                break
        by_answer = dict(zip(self._entrants, _sigmoid(strengths).tolist(), strict=True))
        return [by_answer.get(answer, 0.0) for answer in self._answers]


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2)
