"""Which entrants of a tournament meet next: those whose order is most in doubt.

Entrants that the verdicts tie form a tier, which has one strength and is paired as one.
"""

from dataclasses import dataclass

import numpy as np

Match = tuple[int, int]

_CONFIDENT = 0.9
"""A chain of wins that are each this likely settles the order of its ends."""
_NEIGHBOURS = 16
"""A tier may meet this many below it, which keeps the candidates linear in number."""
_TOP_WEIGHT = 4
"""The tier in place k counts 1 + this / k times, since many callers want only the winner."""
_REPEAT_WEIGHT = 0.5
"""A round's matches cannot learn from each other, so each halves the worth of its tiers' next one."""


@dataclass(frozen=True)
class Standing:
    """What the matches so far say."""

    matches: np.ndarray
    """(matches, 2): entrants, in the order shown."""
    observed: np.ndarray
    """For each match, the chance that its first entrant is better."""
    tiers: np.ndarray
    """Each entrant's tier."""
    strengths: np.ndarray
    """Each tier's Bradley-Terry strength."""
    variances: np.ndarray
    """Of those strengths."""


def next_matches(standing: Standing, most: int) -> list[Match]:
    """Up to `most` new matches. There are none once every order is judged or follows from confident wins."""
    upper, lower, worth = _in_doubt(standing)
    tiers, weights = standing.tiers, np.ones(len(standing.strengths))
    as_first, as_second = (np.bincount(side, minlength=len(tiers)) for side in standing.matches.T)

    def least_played(tier: int) -> int:
        members = np.flatnonzero(tiers == tier)
        return int(members[(as_first[members] + as_second[members]).argmin()])

    matches = []
    for _ in range(min(most, len(worth))):
        best = (worth * weights[upper] * weights[lower]).argmax()
        sides = [upper[best], lower[best]]
        worth[best] = -1
        weights[sides] *= _REPEAT_WEIGHT
        # Each is shown first about as often as second, since a judge of one order may favour a side.
        first, second = sorted(
            map(least_played, sides), key=lambda one: (as_first[one] - as_second[one], one)
        )
        as_first[first] += 1
        as_second[second] += 1
        matches.append((first, second))
    return matches


def _in_doubt(standing: Standing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of tiers whose order is open, and what each one's verdict is worth."""
    # Rounded, as is the worth: the processes of a run must choose alike, even on CPUs that round differently.
    strengths = standing.strengths.round(6)
    order = np.argsort(-strengths, kind="stable")
    places, ranked = np.argsort(order), order.tolist()
    played = standing.tiers[standing.matches]
    met, below = set(map(frozenset, played.tolist())), _beaten(played, standing.observed, places)
    candidates = [
        (upper, lower)
        for place, upper in enumerate(ranked, 1)
        for lower in ranked[place : place + _NEIGHBOURS]
        # Chains both ways are a cycle, which settles nothing.
        if below[upper] >> lower & 1 == below[lower] >> upper & 1 and frozenset((upper, lower)) not in met
    ]
    upper, lower = np.array(candidates, dtype=int).reshape(-1, 2).T
    spread = np.sqrt(standing.variances[upper] + standing.variances[lower])
    # Twice the chance that the order is wrong, by the logistic approximation of the normal distribution.
    doubt = 1 - np.tanh(0.85 * (strengths[upper] - strengths[lower]) / spread)
    weights = 1 + _TOP_WEIGHT / (1 + np.searchsorted(-strengths[order], -strengths))
    return upper, lower, (doubt * spread * np.sqrt(weights[upper] * weights[lower])).round(6)


def _beaten(played: np.ndarray, observed: np.ndarray, places: np.ndarray) -> list[int]:
    """For each tier, a bit set of those that it beats through a chain of confident wins."""
    wins = np.concatenate([played[observed >= _CONFIDENT], played[1 - observed >= _CONFIDENT, ::-1]])
    # From the weakest winner up, one pass finds every chain that holds no upset.
    ascending = wins[np.argsort(-places[wins[:, 0]])].tolist()
    below, before = [0] * len(places), None
    while below != before:
        before = below.copy()
        for winner, loser in ascending:
            below[winner] |= below[loser] | 1 << loser
    return below
