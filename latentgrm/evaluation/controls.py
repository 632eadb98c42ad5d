"""Controls that show whether a verdict rests on the latents."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentgrm.data.graded import GradedResponse
from latentgrm.data.split import instruction_hash
from latentgrm.description import labels_of
from latentgrm.judging.judge import LatentJudge
from latentgrm.protocol import Pair, Verdict

NOISE_FREE: dict[str, Any] = {"votes": 1, "early_stop": False}
"""Options for one whole noise-free rollout in each order."""
NO_LATENTS: dict[str, Any] = {"protocol": "adaptive", "early_stop": False, "min_steps": 0, "max_steps": 0}
"""Options for a verdict from both orders that is read before any latent step."""


def unrelated_partners(pairs: Sequence[Pair]) -> list[int]:
    """For each pair, the index of one that is neither it, its duplicate nor its swapped copy.

    That has another instruction too, unless most pairs share one. Empty if all pairs are the same.
    """
    keys: list[Any] = [instruction_hash(pair.instruction) for pair in pairs]
    if 2 * max(Counter(keys).values(), default=0) > len(pairs):
        keys = [(key, *sorted(_response_hashes(pair))) for key, pair in zip(keys, pairs, strict=True)]
    return shuffled_partners(keys)


def shuffled_partners(keys: Sequence[Any]) -> list[int]:
    """For each item, the index of one with another key, whose latents it gets. Empty if there is none."""
    if len(sizes := Counter(keys)) < 2:
        return []
    # Equal keys stand together, the largest group first, so a step of its size leaves every group.
    order = sorted(range(len(keys)), key=lambda index: (-sizes[keys[index]], keys[index]))
    step, partners = max(sizes.values()), [0] * len(keys)
    for place, index in enumerate(order):
        other = step + place % (len(keys) - step) if place < step else (place + step) % len(keys)
        partners[index] = order[other]
    return partners


def with_shuffled_latents(judge: LatentJudge, pairs: Sequence[Pair]) -> list[Verdict]:
    """Each pair's verdict on an unrelated pair's noise-free latents. Without such a pair, on none."""
    if not (partners := unrelated_partners(pairs)):
        return judge.compare_many(pairs, **NO_LATENTS)
    own = judge.compare_many(pairs, protocol="adaptive", trajectories=True, **NOISE_FREE)
    # Sides are matched by hash. Were A matched with A, data whose winner is always A would give it away.
    leads = [first < second for first, second in map(_response_hashes, pairs)]
    lent = []
    for index, partner in enumerate(partners):
        flip = labels_of(judge.description).is_pairwise and leads[index] != leads[partner]
        rollouts = (replace(each, swapped=each.swapped != flip) for each in own[partner].thoughts or ())
        lent.append(replace(own[index], thoughts=tuple(rollouts)))
    return judge.replay_many(pairs, lent)


def commoner_state(responses: Sequence[GradedResponse]) -> dict[str, float]:
    """What it earns to give every criterion the state that most have, in the terms of `GradeScore`."""
    known = [[state for state in each.met if state in (0, 1)] for each in responses]
    counts = Counter(state for states in known for state in states)
    [(usual, count)] = counts.most_common(1)
    all_right = sum(set(states) == {usual} for states in known) / len(known)
    return {"criteria_right": count / counts.total(), "all_right": all_right}


def _response_hashes(pair: Pair) -> tuple[float, float]:
    return instruction_hash(pair.response_a), instruction_hash(pair.response_b)
