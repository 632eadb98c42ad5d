"""Controls that show whether a verdict rests on the latents."""

from collections.abc import Sequence
from typing import Any

from latentgrm.judging.judge import LatentJudge
from latentgrm.protocol import Pair, Verdict

NOISE_FREE: dict[str, Any] = {"votes": 1, "early_stop": False}
"""Options for one whole noise-free rollout in each order."""


def with_shuffled_latents(judge: LatentJudge, pairs: Sequence[Pair]) -> list[Verdict]:
    """Each pair's verdict when it is given the next pair's noise-free thoughts in place of its own."""
    own = judge.compare_many(pairs, protocol="adaptive", trajectories=True, **NOISE_FREE)
    return judge.replay_many(pairs, own[1:] + own[:1])
