"""How often a judge of the generated task firmly prefers one of two equally good responses.

python -m benchmarks.accuracy.ties runs/demo/judge
"""

import random
from statistics import fmean

from benchmarks.common import parser_for, print_table
from latentgrm import LatentJudge, Pair
from latentgrm.data.task import generate_records, true_standing

WAYS = {"Default": {}, "`both_orders`": {"both_orders": True}, "In full": {"early_stop": False, "votes": 1}}


def tied_pairs(count: int) -> list[Pair]:
    rows, draw, pairs = list(generate_records(10 * count, seed=77)), random.Random(0), []
    for row in rows[:count]:
        own, rubric = row["response_a"], row["rubric"]
        others = (each["response_a"] for each in draw.sample(rows, 60) if each["response_a"] != own)
        equals = (other for other in others if true_standing(rubric, other) == true_standing(rubric, own))
        if equal := next(equals, None):
            pairs.append(Pair(row["instruction"], own, equal, rubric))
    return pairs


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("judge")
    judge, pairs = LatentJudge.from_pretrained(parser.parse_args().judge), tied_pairs(300)
    firm = (
        (name, f"{fmean(abs(each.p_a - 0.5) >= 0.4 for each in judge.compare_many(pairs, **options)):.0%}")
        for name, options in WAYS.items()
    )
    print_table((f"On {len(pairs)} ties", "Decided at 90% or more"), firm)


if __name__ == "__main__":
    main()
