"""`latentgrm bench` at a large shape, with random weights that think and exit as a trained judge does.

    python -m benchmarks.judging.replayed JUDGE PAIRS [--model qwen3-8b] [--backend vllm]

JUDGE first judges PAIRS. Prompts of mixed lengths, 1,000 tokens on average, then replay those verdicts: the
real protocol runs, and each rollout gets its recorded logits and length, scaled to the paper's mean of 75.
"""

import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from transformers import Qwen3Config

from benchmarks.common import parser_for
from benchmarks.judging.workload import LATENT_STEPS, PROMPT_TOKENS, SHAPES, Workload
from latentgrm.cli.arguments import add_backend_choice, key_values
from latentgrm.data.files import Row, read_rows
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.loading import read_settings
from latentgrm.judging.spec import JudgeSpec
from latentgrm.protocol import Familiarity
from latentgrm.speed.bench import TOKENS_A_LATENT, Bench
from latentgrm.speed.methods import LATENT, TITLES, Case, Method, Outcome, latent_methods
from latentgrm.speed.report import plot_speeds, print_speeds

Script = list[list[tuple[int, tuple[float, ...], bool]]]
"""[rounds][rollouts]: steps, logits, and whether it ended."""
_SPREAD = 0.45
"""Of the logarithm of a prompt's length."""


def through(judge: LatentJudge, change: Any, method: Method, cases: Sequence[Case]) -> Outcome:
    """Run a method with `change(index, rounds)` in place of each plan's rounds."""
    source: Any = judge.source
    run = source.run
    source.run = lambda plans: run([replace(p, rounds=change(n, p.rounds)) for n, p in enumerate(plans)])
    try:
        return method(cases)
    finally:
        del source.run


def recording(scripts: list[Script], index: int, rounds: Any) -> Iterator[Any]:
    made = None
    try:
        while True:
            made = yield rounds.send(made)
            scripts[index].append([(len(each.trajectory), each.logits, each.ended) for each in made])
    except StopIteration as finished:
        return finished.value


def replaying(scripts: list[Script], scale: float, index: int, rounds: Any) -> Iterator[Any]:
    made = None
    try:
        for played in (*scripts[index], []):
            asked = zip(rounds.send(made), (round(scale * steps) for steps, _, _ in played), strict=True)
            real = yield [replace(request, min_steps=steps, max_steps=steps) for request, steps in asked]
            made = [
                replace(each, logits=was[1], ended=was[2]) for each, was in zip(real, played, strict=True)
            ]
    except StopIteration as finished:
        return finished.value


@dataclass(frozen=True)
class ReplayedBench(Bench):
    shape: str = "tiny"
    scripts: dict[str, list[Script]] = field(default_factory=dict)
    scale: float = 1.0

    def open(self) -> LatentJudge:
        if self.spec.backend == "vllm":
            return super().open()
        work = Workload.load(self.shape, settings=read_settings(self.spec.model))
        return work.judge(**self.spec.backend_options)

    def own_methods(self, judge: LatentJudge) -> dict[str, Method]:
        return {
            name: partial(through, judge, partial(replaying, self.scripts[name], self.scale), method)
            for name, method in latent_methods(judge).items()
        }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("judge")
    parser.add_argument("file")
    parser.add_argument("--model", default="qwen3-8b", choices=SHAPES)
    parser.add_argument("--pairs", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=TITLES, default=tuple(TITLES))
    parser.add_argument("--plot", type=Path)
    add_backend_choice(parser)
    args = parser.parse_args()

    trained = LatentJudge.from_pretrained(args.judge, device="cpu")
    rows = islice(cycle(row.fields for row in read_rows(args.file)), args.pairs)
    cases = list(map(Case, trained.with_rubrics(rows)))
    scripts: dict[str, list[Script]] = {name: [[] for _ in cases] for name in LATENT}
    outcomes = {
        name: through(trained, partial(recording, scripts[name]), method, cases)
        for name, method in latent_methods(trained).items()
    }
    lengths = [verdict.latent_steps / max(1, verdict.rollouts) for verdict in outcomes["paper"].verdicts]
    scale = max(1, LATENT_STEPS / fmean(lengths))

    # The real check of familiarity runs, and a line break in the instruction is what fails it.
    known = trained.source.encoder.settings
    exits = tuple(replace(each, steps=round(scale * each.steps)) for each in known.calibration.early_exits)
    familiarity = Familiarity(known.calibration.familiarity.ngrams, {"instruction.many_lines": 0.1})
    calibration = replace(known.calibration, early_exits=exits, familiarity=familiarity)
    work = Workload.load(args.model, "meta")
    settings = replace(work.settings, max_steps=round(scale * known.max_steps), calibration=calibration)
    draw = random.Random(0)
    sizes = [math.exp(_SPREAD * max(-2, min(2.5, draw.gauss()))) for _ in cases]
    pairs = work.pairs(round(PROMPT_TOKENS * size / fmean(sizes)) for size in sizes)
    long_rows = [
        Row(
            pair.to_dict()
            | {"instruction": pair.instruction.replace(" ", "\n", verdict.unfamiliar)}
            | {"judge": work.words[0] * max(2, round(TOKENS_A_LATENT * scale * length))},
            "",
        )
        for pair, verdict, length in zip(pairs, outcomes["default"].verdicts, lengths, strict=True)
    ]
    options = key_values(args.backend_option) | ({"load_format": "dummy"} if args.backend == "vllm" else {})
    with TemporaryDirectory() as folder:
        settings.write_to(
            config := Qwen3Config(**SHAPES[args.model], architectures=["Qwen3ForCausalLM"], dtype="bfloat16")
        )
        for part in (config, work.tokenizer):
            part.save_pretrained(folder)
        spec = JudgeSpec(folder, backend=args.backend, backend_options=options)
        speeds = ReplayedBench(
            spec, long_rows, args.methods, args.pairs, None, args.repeats, args.model, scripts, scale
        ).run()
    title = f"{args.model} on {args.backend}, {args.pairs} pairs, replaying a trained judge's steps and exits"
    print_speeds(speeds, title)
    if args.plot:
        plot_speeds(speeds, title, args.plot)
    orders = fmean(min(2, verdict.rollouts) for verdict in outcomes["default"].verdicts)
    figures = {"options": options, "orders_a_pair": orders, "speeds": list(map(asdict, speeds))}
    json.dump(figures, sys.stdout)


if __name__ == "__main__":
    main()
