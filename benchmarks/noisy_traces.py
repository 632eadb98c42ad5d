"""Write unlabelled records of the generated task, five sampled traces a pair, for `recipes/demo.yaml`.

The teacher is careless: in half of its traces it misjudges each criterion with probability 0.5, always in
Response A's favour, and reaches the verdict that follows. No row has a label. `test.jsonl` is clean.
"""

import argparse
import json
import random
import re
from pathlib import Path

from latentgrm.data.task import generate_records

TRACES_PER_PAIR, CARELESS_SHARE, SLIP_RATE = 5, 0.5, 0.5
STATE = re.compile(r"\((Met|Not Met)\)")


def careless(trace: str, rng: random.Random) -> str:
    states = [
        index < 3 if rng.random() < SLIP_RATE else state == "Met"
        for index, state in enumerate(STATE.findall(trace))
    ]
    score_a, score_b = ((own[0], sum(own[1:])) for own in (states[:3], states[3:]))
    winner = "A" if score_a >= score_b else "B"
    reason = "hard rule" if score_a[0] != score_b[0] else "two principles"
    marks = iter(states)
    analysis = STATE.sub(lambda _: "(Met)" if next(marks) else "(Not Met)", trace).rpartition(
        "Justification:"
    )[0]
    return f"{analysis}Justification: Response {winner} wins on the {reason}.\nWinner: Response {winner}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", type=int, default=4000)
    args = parser.parse_args()
    rng = random.Random(0)
    args.folder.mkdir(parents=True, exist_ok=True)
    test = list(generate_records(20 * args.pairs, seed=1))
    # Few instructions, since training records that share one with the test set are left out.
    instructions = set(sorted({row["instruction"] for row in test})[::20])
    with (args.folder / "test.jsonl").open("w") as file:
        file.writelines([json.dumps(row) + "\n" for row in test if row["instruction"] in instructions][:1000])
    with (args.folder / "train.jsonl").open("w") as file:
        for row in generate_records(args.pairs, seed=0):
            del row["winner"]
            for _ in range(TRACES_PER_PAIR):
                trace = careless(row["judge"], rng) if rng.random() < CARELESS_SHARE else row["judge"]
                file.write(json.dumps(row | {"judge": trace}) + "\n")


if __name__ == "__main__":
    main()
