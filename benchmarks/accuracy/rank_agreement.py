"""How well adaptive rounds rank, beside a fixed ring of as many comparisons and beside all pairs.

    python -m benchmarks.accuracy.rank_agreement [runs/demo/judge] [--groups N] [--sizes N ...] [--seed N]

JUDGE is one trained on the generated task, whose responses can be graded exactly. Without it, judges are
simulated, and the seconds are those of pairing and fitting. Tau is Kendall's tau-b. The last row of each
size is the mean difference on the same groups, with its standard error.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit
from scipy.stats import kendalltau, sem

from benchmarks.common import parser_for, print_table, timed
from latentgrm import LatentJudge, Pair, Verdict
from latentgrm.consensus import Group, Selection
from latentgrm.data.task import generate_records, true_standing
from latentgrm.judging.ranking import Tournament
from latentgrm.protocol import JudgeOptions
from latentgrm.rewards.judge_ranking import JudgeRanking

SEED = 12345
HEADINGS = ("Schedule", "N", "Comparisons", "Tau, truth", "Tau, all pairs", "Best picked", "Equals tie")
LOG_ODDS: dict[str, Callable[..., np.ndarray]] = {
    "exact": lambda gaps, noise, cycles: 12 * np.sign(gaps),
    "noisy": lambda gaps, noise, cycles: 2 * gaps + noise,
    "overconfident": lambda gaps, noise, cycles: 8 * gaps + 4 * noise,
    "underconfident": lambda gaps, noise, cycles: 0.6 * gaps + 0.2 * noise,
    "intransitive": lambda gaps, noise, cycles: 3 * gaps + 1.2 * cycles,
}


class Ring(Tournament):
    """The control: in one round, each entrant meets the next one and one across the ring."""

    def _opening(self) -> list[tuple[int, int]]:
        count = len(self._entrants)
        return [(one, (one + stride) % count) for stride in (1, math.isqrt(count)) for one in range(count)]

    def add_round(self, verdicts: Sequence[Verdict], tie_margin: float) -> bool:
        return False


class RingRanking(JudgeRanking):
    def _ranking(self, group: Group) -> Ring:
        return Ring(group.prompt, group.candidates, group.rubric, JudgeOptions())


class Simulated:
    """Prompts and responses are numbers. True scores are normal, and in every other group they are whole."""

    def __init__(self, kind: str, count: int, size: int, seed: int) -> None:
        rng = np.random.default_rng([seed, size])
        self.truths, u, v = rng.normal(size=(3, count, size))
        self.truths[::2] = self.truths[::2].round()
        noise, cycles = np.triu(rng.normal(size=(count, size, size)), 1), u[:, :, None] * v[:, None]
        gaps = self.truths[:, :, None] - self.truths[:, None]
        self.chances = expit(LOG_ODDS[kind](gaps, noise - noise.mT, cycles - cycles.mT))
        self.groups = [Group(list(map(str, range(size))), str(number)) for number in range(count)]

    def compare_many(self, pairs: Sequence[Pair]) -> list[Verdict]:
        places = ((int(pair.instruction), int(pair.response_a), int(pair.response_b)) for pair in pairs)
        return [Verdict(None, self.chances[place], 0, 0) for place in places]


def grade(rubric: str, response: str) -> int:
    """A hard rule outweighs all principles."""
    kept, met = true_standing(rubric, response)
    return 10 * kept + met


def make_groups(count: int, size: int, seed: int = SEED) -> list[Group]:
    """Each record's rubric, with responses drawn from the whole task."""
    records, rng = list(generate_records(1000, seed=seed)), random.Random(size)
    responses = sorted({record["response_a"] for record in records})
    return [Group(rng.sample(responses, size), row["instruction"], row["rubric"]) for row in records[:count]]


def figures(made: Selection, truth: Any, full: Selection) -> list[float]:
    """NaN where a group has no such figure. A ranking that ties everything has a tau of 0."""
    scores, truth = np.array(made.scores), np.array(truth)
    taus = [
        np.nan_to_num(kendalltau(scores, other).statistic) if np.ptp(other) else np.nan
        for other in (truth, full.scores)
    ]
    equals = (scores[:, None] == scores)[np.triu(truth[:, None] == truth, 1)]
    best = truth[made.index] == truth.max()
    return [made.details["comparisons"], *taus, best, equals.mean() if len(equals) else np.nan]


def rows(judge: Any, groups: list[Group], truths: Any) -> Iterator[list[object]]:
    methods = {
        "All pairs": JudgeRanking(judge, all_pairs=True),
        "Ring": RingRanking(judge),
        "Adaptive": JudgeRanking(judge),
    }
    size, made, measured = len(groups[0].candidates), {}, {}
    methods["Ring"].select_many(groups[:1])  # The first call pays for imports.
    for name, method in methods.items():
        made[name], seconds = timed(partial(method.select_many, groups))
        measured[name] = np.array(list(map(figures, made[name], truths, made["All pairs"])))
        comparisons, *means = np.nanmean(measured[name], axis=0)
        steps = np.mean([each.details["comparisons"] * each.details["latent_steps"] for each in made[name]])
        cost = f"{steps:.0f}", f"{seconds:.2f}"
        yield [name, size, f"{comparisons:.1f}", *(f"{mean:.3f}" for mean in means), *cost]
    gains = [column[~np.isnan(column)] for column in (measured["Adaptive"] - measured["Ring"]).T]
    yield ["Adaptive - ring", size, *(f"{gain.mean():+.3f} ± {sem(gain):.3f}" for gain in gains), "", ""]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("judge", metavar="JUDGE", nargs="?")
    parser.add_argument("--groups", type=int, default=30, metavar="N")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16], metavar="N")
    parser.add_argument("--seed", type=int, default=SEED, metavar="N")
    args = parser.parse_args()
    trained = args.judge and LatentJudge.from_pretrained(args.judge)

    def table(kind: str) -> Iterator[list[object]]:
        for size in args.sizes:
            if trained:
                groups = make_groups(args.groups, size, args.seed)
                truths = [[grade(group.rubric, text) for text in group.candidates] for group in groups]
                yield from rows(trained, groups, truths)
            else:
                judge = Simulated(kind, args.groups, size, args.seed)
                yield from rows(judge, judge.groups, judge.truths)

    for kind in [args.judge] if trained else LOG_ODDS:
        print(f"Judge: {kind}\n")
        print_table((*HEADINGS, "Latent steps", "CPU seconds"), table(kind))


if __name__ == "__main__":
    main()
