"""Controls that show whether a verdict rests on the latents."""

from collections.abc import Sequence

from latentgrm.judging.judge import LatentJudge
from latentgrm.protocol import Pair, Verdict


def with_shuffled_latents(judge: LatentJudge, pairs: Sequence[Pair]) -> list[Verdict]:
    """Each pair's verdict when it is given the next pair's noise-free thoughts in place of its own."""
    own = judge.compare_many(pairs, protocol="adaptive", votes=1, early_stop=False, trajectories=True)
    return judge.replay_many(pairs, own[1:] + own[:1])
