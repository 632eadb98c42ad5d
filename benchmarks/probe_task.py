"""The probes on the generated task, beside what its checker knows.

python benchmarks/probe_task.py runs/demo/judge runs/demo/data/test.jsonl
"""

import argparse
from dataclasses import replace

from latentgrm import LatentJudge
from latentgrm.data.files import read_rows
from latentgrm.data.task import criteria_met
from latentgrm.interpretation.edits import Case, parse_case
from latentgrm.interpretation.probe import probe_pairs
from latentgrm.interpretation.probe_summary import ProbeSummary


def exact_deciding_criterion(case: Case) -> int | None:
    """The criterion without which the winner would not win. This task never has two."""
    a, b = (criteria_met(case.pair.rubric, text) for text in (case.pair.response_a, case.pair.response_b))
    leads = [weight * (x - y) for weight, x, y in zip((3, 1, 1), a, b, strict=True)]
    total = sum(leads)
    return next((number for number, lead in enumerate(leads, 1) if (total - lead) * total <= 0), None)


def shorter_paraphrase(case: Case) -> Case:
    """`It must be red.`, which moves every later token of the prompt by one place."""
    return replace(case, edit=replace(case.edit, paraphrase="It " + case.edit.paraphrase.split(" ", 2)[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("pairs")
    args = parser.parse_args()
    judge = LatentJudge.from_pretrained(args.judge)
    cases = [parse_case(row.fields) for row in read_rows(args.pairs)]
    exact = [exact_deciding_criterion(case) for case in cases]
    plain = [replace(shorter_paraphrase(case), neutral_rubric=None) for case in cases]
    for title, variant in (("Same length, neutral rubric", cases), ("One token shorter, deletion", plain)):
        probes = probe_pairs(judge, variant)
        print(f"\n{title}\n{ProbeSummary.of(probes)}")
        for has_one in (True, False):
            hits = [
                probe.deciding_criterion == number
                for probe, number in zip(probes, exact, strict=True)
                if (number is not None) == has_one
            ]
            where = "one criterion decides" if has_one else "none decides alone"
            print(f"Where {where}, the probe agrees with the checker on {sum(hits)} of {len(hits)}.")


if __name__ == "__main__":
    main()
