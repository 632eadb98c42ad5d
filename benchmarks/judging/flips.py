"""How often rounding changes a verdict, against float32 on Transformers.

    python -m benchmarks.judging.flips JUDGE PAIRS [--limit N] [--ways NAME ...]

`fp8` needs a GPU that has it, and `shared`, which sets `share_votes`, a Hopper.
"""

import json
from itertools import islice
from statistics import fmean
from typing import Any

from benchmarks.common import parser_for
from latentgrm.cli.arguments import key_values
from latentgrm.data.files import read_rows
from latentgrm.data.records import parse_labelled
from latentgrm.judging.judge import LatentJudge
from latentgrm.protocol import Pair, Verdict
from latentgrm.speed.processes import in_new_process

WAYS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "one_by_one": {"dtype": "bfloat16"},
    "vllm": {"dtype": "bfloat16", "backend": "vllm"},
    "fp8": {"dtype": "bfloat16", "backend": "vllm", "quantization": "fp8"},
    "shared": {"dtype": "bfloat16", "backend": "vllm", "additional_config": {"share_votes": True}},
}
PROTOCOLS = ("adaptive", "paper")


def verdicts(model: str, way: str, pairs: list[Pair], engine_options: dict[str, Any]) -> list[list[Verdict]]:
    judge = LatentJudge.from_pretrained(
        model, **WAYS[way] | (engine_options if "backend" in WAYS[way] else {})
    )
    calls = [[pair] for pair in pairs] if way == "one_by_one" else [pairs]
    return [
        [each for call in calls for each in judge.compare_many(call, protocol=name)] for name in PROTOCOLS
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("judge")
    parser.add_argument("pairs")
    parser.add_argument("--limit", type=int, default=500)
    parser.add_argument("--ways", nargs="+", choices=list(WAYS)[1:], default=["bfloat16", "one_by_one"])
    parser.add_argument("--backend-option", action="append", default=[], metavar="KEY=VALUE", help="for vLLM")
    args = parser.parse_args()
    pairs, labels = zip(
        *(parse_labelled(row.fields) for row in islice(read_rows(args.pairs), args.limit)), strict=True
    )
    options, rows = key_values(args.backend_option), []
    made = {
        way: in_new_process(verdicts, args.judge, way, list(pairs), options)
        for way in ("float32", *args.ways)
    }
    for way, by_protocol in made.items():
        for protocol, own, exact in zip(PROTOCOLS, by_protocol, made["float32"], strict=True):
            flipped = sum(one.winner != other.winner for one, other in zip(own, exact, strict=True))
            accuracy = fmean(each.winner == label for each, label in zip(own, labels, strict=True))
            rows.append({"way": way, "protocol": protocol, "flipped": flipped, "accuracy": accuracy})
    print(json.dumps({"pairs": len(pairs), "rows": rows}))


if __name__ == "__main__":
    main()
