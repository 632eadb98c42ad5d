"""Training under LoRA at real lengths: our trainers against a plain version of the paper's procedure.

Each version has a process of its own. Each phase runs for three epochs from the same weights, on the same
steps and frontiers, with dropout off, so Stage 1's losses can be compared step by step. The plain version
takes one example at a time, which spares it all padding. A first run, which compiles, is not timed.
"""

import argparse
import gc
import json
import math
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from benchmarks.common import SMOLLM2, parser_for, peak_resident_bytes, timed
from benchmarks.judging.workload import SHAPES, Workload, now
from benchmarks.training.plain import PlainStage1, PlainStage2
from latentgrm import Stage1Config, Stage1Trainer, Stage2Config, Stage2Trainer
from latentgrm.protocol import draw_key
from latentgrm.speed.processes import in_new_process
from latentgrm.training.dataset.direct import direct_targets
from latentgrm.training.dataset.examples import batches
from latentgrm.training.dataset.lengths import Lengths
from latentgrm.training.dataset.surprise import Surprise
from latentgrm.training.estimates.memory import Backbone
from latentgrm.training.modeling.autoencoder import TraceAutoencoder
from latentgrm.training.trainers.stage1 import draw_frontier

PHASES, EPOCHS, SEED, LEARNING_RATE = ("encoder", "decoder", "joint"), 3, 42, 3e-5
MEAN_PROMPT, MEAN_TRACE, RATE = 1000, 773, 8
LORA = LoraConfig(r=64, lora_alpha=128, target_modules="all-linear", task_type="CAUSAL_LM")
_DIRECT = {"surprise_weight": 4.0, "kl_weight": 4.0, "noisy_targets": False}
Runner = Callable[[Dataset, int], tuple[float, list[float]]]
"""Trains for some epochs, and gives the seconds and each step's loss."""


def make_dataset(count: int, scale: float, vocabulary: int, rate: int) -> Dataset:
    """Random tokens: the cost depends on lengths alone, which vary by up to a third around the means."""
    draw = random.Random(0)
    spreads = [scale * (2 / 3 + 2 / 3 * (index + 0.5) / count) for index in range(count)]
    rows = []
    for key, spread in enumerate(draw.sample(spreads, count)):
        prompt, trace = (
            draw.choices(range(10, vocabulary), k=round(spread * n)) for n in (MEAN_PROMPT, MEAN_TRACE)
        )
        ends = [min(len(trace), rate * (chunk + 1)) for chunk in range(math.ceil(len(trace) / rate))]
        rows.append(
            {"key": key, "prompt_ids": prompt, "trace_ids": trace, "boundaries": ends, "winner": key % 2}
        )
    return Dataset.from_list(rows)


def initialise(model: torch.nn.Module) -> None:
    """The same adapters and slot in both versions."""
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
        elif "lora_A" in name or name == "slot":
            weight.data.normal_(
                std=0.02, generator=torch.Generator(weight.device).manual_seed(draw_key(name))
            )


def our_runner(work: Workload, phase: str, args: argparse.Namespace) -> Runner:
    if phase == "stage2":
        model, kind, config_class, own = (
            get_peft_model(work.model, LORA),
            Stage2Trainer,
            Stage2Config,
            _DIRECT,
        )
    else:
        model, kind, config_class = (
            TraceAutoencoder(work.model, work.settings, LORA),
            Stage1Trainer,
            Stage1Config,
        )
        own = {"phase": phase, "min_distinct_tokens": 0}

    def run(data: Dataset, epochs: int) -> tuple[float, list[float]]:
        initialise(model)
        with tempfile.TemporaryDirectory() as folder:
            config = config_class(
                folder,
                seed=SEED,
                num_train_epochs=epochs,
                learning_rate=LEARNING_RATE,
                lr_scheduler_type="constant",
                per_device_train_batch_size=1,
                gradient_accumulation_steps=args.batch_size,
                per_device_eval_batch_size=1,
                train_sampling_strategy="sequential",
                activation_checkpointing=args.checkpointing,
                compile_layers=args.compile,
                bf16=args.dtype == "bfloat16",
                use_cpu=args.device == "cpu",
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
                **own,
            )
            others = {"settings": work.settings} if phase == "stage2" else {"eval_dataset": data.select([0])}
            trainer = kind(model, config, train_dataset=data, processing_class=work.tokenizer, **others)
            _, seconds = timed(trainer.train, now)
        log = trainer.state.log_history
        health_check = sum(entry.get("eval_runtime", 0) for entry in log)  # The plain version has none.
        return seconds - health_check, [entry["loss"] for entry in log if "loss" in entry]

    return run


def plain_runner(work: Workload, phase: str, args: argparse.Namespace) -> Runner:
    parts = (work.model, work.settings, LORA)
    model = (
        PlainStage2(*parts, args.checkpointing)
        if phase == "stage2"
        else PlainStage1(*parts, phase, args.checkpointing)
    )

    def run(data: Dataset, epochs: int) -> tuple[float, list[float]]:
        initialise(model.train())
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0.01, fused=True)
        losses, start = [], now()
        for epoch in range(epochs):
            frontier = partial(draw_frontier, seed=SEED, epoch=epoch, phase=phase)
            for examples in batches(data, args.batch_size):
                total = 0.0
                for example in examples:
                    with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                        loss = model.loss([example], frontier, work.tokenizer.eos_token_id) / len(examples)
                    loss.backward()
                    total += loss.detach()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(float(total))
        return now() - start, losses

    return run


def peak_bytes(device: str) -> int:
    return torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes()


def stage2_flops(config: Any, data: Dataset) -> float:
    """Of one epoch: frozen matrices twice, adapters thrice, causal attention, and the latents' head."""
    shape, (prompts, _, latents) = Backbone.of(config, LORA), Lengths.of(data)
    tokens, frozen = prompts + latents, shape.parameters - shape.embeddings
    each = 4 * frozen + 6 * shape.adapter + 6 * shape.layers * shape.queries * tokens
    return float((tokens * each + 4 * latents * shape.hidden * shape.vocabulary).sum())


def measure(version: str, args: argparse.Namespace) -> dict[str, Any]:
    """Seconds and losses of each phase, and the peak memory above that of the imported libraries."""
    before, figures = peak_bytes(args.device), dict[str, Any](seconds={}, losses=[])
    # The compiler may make other kernels for other lengths.
    warm_up = (args.examples, 1.0) if args.compile or args.device == "cuda" else (2, 0.1)
    for phase in (*PHASES, "stage2"):
        work = Workload.load(args.model, args.device)
        work.model.to(getattr(torch, args.dtype))
        # Our recipe's direct targets stand for ten tokens each.
        rate = 10 if (version, phase) == ("ours", "stage2") else RATE
        few, data = (
            make_dataset(*size, work.model.config.vocab_size, rate)
            for size in (warm_up, (args.examples, 1.0))
        )
        if phase == "stage2":
            few, data = (direct_targets(each, Surprise(each), work.settings) for each in (few, data))
        with redirect_stdout(sys.stderr):
            run = (our_runner if version == "ours" else plain_runner)(work, phase, args)
            run(few, 2)
            figures["seconds"][phase], losses = run(data, EPOCHS)
        print(version, figures["seconds"], file=sys.stderr)
        if phase == "stage2":
            flops = EPOCHS * stage2_flops(work.model.config, data)
            figures["stage2_tflops"] = flops / figures["seconds"][phase] / 1e12
        else:
            figures["losses"] += losses
        del work, run
        gc.collect()
    return figures | {"peak_gib": (peak_bytes(args.device) - before) / 2**30}


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOLLM2, help=f"or one of {list(SHAPES)}")
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--dtype", default="bfloat16" if has_gpu else "float32", choices=["float32", "bfloat16"]
    )
    parser.add_argument("--examples", type=int, default=16 if has_gpu else 3)
    parser.add_argument("--batch-size", type=int, default=8, help="examples a step, as one of eight GPUs has")
    parser.add_argument("--checkpointing", action="store_true", help="activation checkpointing, in both")
    parser.add_argument("--compile", action="store_const", const=True, help="also on a CPU")
    args = parser.parse_args()

    results = {version: in_new_process(measure, version, args) for version in ("ours", "plain")}
    ours, plain = results.values()
    gaps = [abs(a - b) / a for a, b in zip(plain.pop("losses"), ours.pop("losses"), strict=True)]
    for result in results.values():
        stage1, stage2 = sum(map(result["seconds"].get, PHASES)), result["seconds"]["stage2"]
        result["stage1_examples_per_second"] = len(PHASES) * EPOCHS * args.examples / stage1
        result["stage2_examples_per_second"] = EPOCHS * args.examples / stage2
    # The epochs of the `qwen3_8b` and `qwen3_8b_direct` recipes.
    paper = len(PHASES) * 3 / plain["stage1_examples_per_second"] + 9 / plain["stage2_examples_per_second"]
    summary = {
        "stage1_speed_up": ours["stage1_examples_per_second"] / plain["stage1_examples_per_second"],
        "recipe_speed_up": paper / (6 / ours["stage2_examples_per_second"]),
        "largest_relative_loss_gap": max(gaps),
    }
    print(json.dumps(vars(args) | results | summary, indent=1))


if __name__ == "__main__":
    main()
