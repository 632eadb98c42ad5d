"""Seconds a pair for the latent judge and its baselines, side by side, in bfloat16.

    python -m benchmarks.judging.speed [--model NAME] [--quick] [--sections NAME ...] [--json] [--plot FILE]

The shape is the paper's: 1,000 prompt tokens, 660 explicit or 75 latent steps, five votes, one order.
`--model` is a hub id or a folder, or `qwen3-4b` or `qwen3-8b` for random weights of that shape.
"""

import json
import platform
import random
import sys
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch.nn.attention import sdpa_kernel

from benchmarks.common import SMOLLM2, parser_for, timed
from benchmarks.judging import baselines
from benchmarks.judging.plot import draw
from benchmarks.judging.workload import (
    LATENT_STEPS,
    PROMPT_TOKENS,
    VOTES,
    Workload,
    judge_forced,
    median_seconds,
    now,
)
from latentgrm.data.writing import write_lines
from latentgrm.jobs.base import JobOptions
from latentgrm.jobs.judge import JudgeJob
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.spec import JudgeSpec
from latentgrm.judging.transformers_backend.attention import KVCache
from latentgrm.judging.transformers_backend.batching import aligned
from latentgrm.judging.transformers_backend.decoder import SDPA_KERNELS, Decoder
from latentgrm.judging.transformers_backend.prefill import prefill
from latentgrm.protocol import JudgeOptions, Pair

SECTIONS = ("methods", "floor", "votes", "lengths", "command", "latency", "memory")
Figures = dict[str, Any]


class Benchmark:
    """Each section is a method."""

    def __init__(self, work: Workload, quick: bool) -> None:
        self.work, self.quick, self.on_gpu = work, quick, work.model.device.type == "cuda"
        self.repeats = 3 if quick else 5
        self.side_repeats = 1 if quick else 3
        self.count = 160 if self.on_gpu else 16 if quick else 28
        self.side_count = self.count // 4 if quick else self.count
        self.judge = work.judge()
        judge_forced(self.judge, work.pairs([PROMPT_TOKENS] * 2), steps=8)  # Warms up, and compiles.

    def _latent(self, pairs: list[Pair], repeats: int, votes: int = VOTES) -> float:
        return median_seconds(partial(judge_forced, self.judge, pairs, votes=votes), repeats) / len(pairs)

    def _engine_prefill(self, pairs: list[Pair], repeats: int) -> float:
        """The prompts, already tokenised, are read into a cache, and nothing else is done."""
        backend = self.work.backend()
        decoder = Decoder(self.work.model, backend.best_options(self.work.model)["compile"])
        placed = [(self.work.encoder.encode(pair), row) for row, pair in enumerate(pairs)]

        def read() -> None:
            cache = KVCache(len(placed), aligned(max(len(prompt) for prompt, _ in placed)))
            with decoder.plugged_in():
                prefill(decoder, cache, placed, [], backend.scheduler.max_num_batched_tokens)

        return median_seconds(read, repeats) / len(pairs)

    @cached_property
    def _side_pairs(self) -> list[Pair]:
        return self.work.pairs([PROMPT_TOKENS] * self.side_count)

    def methods(self) -> Figures:
        work, repeats = self.work, self.repeats
        pairs = work.pairs([PROMPT_TOKENS] * self.count)
        stock_batch, stock = baselines.stock_prefill(work, repeats)
        engine = self._engine_prefill(pairs[: self.count // 4], repeats)
        rows = {"prefill": (self.count // 4, engine) if engine < stock else (stock_batch, stock)}
        rows["latent"] = len(pairs), self._latent(pairs, repeats)
        rows["explicit_shared"] = baselines.explicit_shared(work, engine, repeats, self.quick)
        # cuDNN, which PyTorch may prefer, builds a kernel for each new length and would halve their speed.
        with sdpa_kernel(SDPA_KERNELS):
            rows["latent_rows"] = baselines.latent_rows(work, repeats)
            rows["explicit_generate"] = baselines.explicit_generate(work, stock, repeats, self.quick)
        return {name: seconds for name, (_, seconds) in reversed(rows.items())} | {
            "stock_prefill": stock,
            "pairs_a_call": {name: size for name, (size, _) in rows.items()},
            "extrapolated": ["explicit_generate", "explicit_shared"] if self.quick else [],
        }

    def floor(self) -> Figures:
        """Five votes over prefill alone, in turns, as the two are closer than a machine's moods."""
        pairs = self.work.pairs([PROMPT_TOKENS] * self.count)
        turns = [
            (self._latent(pairs, 1), self._engine_prefill(pairs[: self.count // 4], 1)) for _ in range(3)
        ]
        return {"floor": {"seconds": turns, "ratio": median(latent / alone for latent, alone in turns)}}

    def votes(self) -> Figures:
        counts = range(1, 10, 2 if self.quick else 1)
        pairs = self.work.pairs([PROMPT_TOKENS] * self.count) if self.on_gpu else self._side_pairs
        seconds = {votes: self._latent(pairs, self.side_repeats, votes) for votes in counts}
        return {"votes": {"pairs": len(pairs), "seconds": seconds}}

    def lengths(self) -> Figures:
        draw_length, figures = random.Random(0).randint, {}
        for name, low, high, count in (("short", 150, 600, 4), ("long", 1000, 4000, 1)):
            lengths = [draw_length(low, high) for _ in range(count * self.side_count)]
            pairs = self.work.pairs(lengths)
            figures[name] = {
                "tokens": [low, high],
                "pairs": len(pairs),
                "latent": self._latent(pairs, self.side_repeats),
                "prefill": self._engine_prefill(pairs, self.side_repeats),
            }
        return {"lengths": figures}

    def command(self) -> Figures:
        """The job behind `latentgrm judge` on mixed lengths, beside one call on even ones of that mean."""
        count, draw = 1024 if self.on_gpu else 80, random.Random(0)
        spreads = [draw.randint(0, 700) for _ in range(count // 2)]
        lengths = draw.sample([PROMPT_TOKENS + sign * each for each in spreads for sign in (1, -1)], count)
        options = JudgeOptions(
            protocol="paper", early_stop=False, min_steps=LATENT_STEPS, max_steps=LATENT_STEPS
        )
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text("{}")
            write_lines(file := Path(folder, "pairs.jsonl"), map(Pair.to_dict, self.work.pairs(lengths)))
            job = JudgeJob(JobOptions(str(file), output=f"{folder}/out.jsonl"), JudgeSpec(folder, options))
            job.judge = LatentJudge(self.judge.source, options)
            mixed = median_seconds(job.run, 1) / count
        return {
            "command": {
                "pairs": count,
                "mixed": mixed,
                "even": self._latent(self.work.pairs([PROMPT_TOKENS] * count), 1),
            }
        }

    def latency(self) -> Figures:
        return {"single_pair": self._latent(self._side_pairs[:1], self.repeats)}

    def memory(self) -> Figures:
        """Peak bytes beyond the weights under one token budget, for some pairs and ten times as many."""
        if not self.on_gpu:
            return {"memory": "not run: it reads a GPU's allocator"}
        judge, peaks = self.work.judge(token_budget=32768), {}
        for count in (32, 320):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            judge_forced(judge, self.work.pairs([PROMPT_TOKENS] * count), steps=4)
            peaks[count] = torch.cuda.max_memory_allocated() - before
        return {"memory": {"token_budget": 32768, "peak_bytes": peaks}}


def describe(figures: Figures) -> str:
    if "latent" not in figures:
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        return "\n".join(f"{name}: {value}" for name, value in rounded.items())
    lines = [f"{'':18}{'seconds a pair':>16}{'pairs a second':>16}{'time / latent':>15}{'pairs a call':>14}"]
    for name, size in reversed(figures["pairs_a_call"].items()):
        seconds, ratio = figures[name], figures[name] / figures["latent"]
        note = "  extrapolated from sampled steps" if name in figures["extrapolated"] else ""
        lines.append(f"{name:18}{seconds:16.4f}{1 / seconds:16.3f}{ratio:15.2f}{size:14}{note}")
    return "\n".join([*lines, f"latent / prefill: {figures['latent'] / figures['prefill']:.2f}"])


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument(
        "--quick", action="store_true", help="fewer pairs; the explicit rows are extrapolated"
    )
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument("--plot", type=Path, default=Path("runs/judge_speed.png"))
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    figures: Figures = {
        "model": args.model,
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
    }
    print(describe(figures), file=sys.stderr)
    benchmark = Benchmark(Workload.load(args.model, "cuda" if on_gpu else "cpu"), args.quick)
    for section in (name for name in SECTIONS if name in args.sections):
        new, seconds = timed(getattr(benchmark, section), now)
        figures |= new
        print(f"{describe(new)}  [{seconds:.0f} s]", file=sys.stderr)
    if args.json:
        print(json.dumps(figures))
    if "latent" in figures:
        draw([figures], args.plot)


if __name__ == "__main__":
    main()
