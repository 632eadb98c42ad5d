"""What a recipe would do, found without its weights and without writing to its run folder."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from latentgrm.chunking import Chunker
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.writing import json_line
from latentgrm.errors import InputError
from latentgrm.launching.launch import start_run
from latentgrm.launching.tables import make_table, show, size_text
from latentgrm.launching.trainer_config import lora_config
from latentgrm.training.dataset.examples import is_graded, with_traces
from latentgrm.training.dataset.lengths import Lengths
from latentgrm.training.estimates.memory import Backbone, Footprint
from latentgrm.training.estimates.schedule import Schedule
from latentgrm.training.modeling import scratch
from latentgrm.training.modeling.backbones import check_window, trainable_config
from latentgrm.training.pipeline.data_stage import add_graded, refuse_empty, tokenize_splits
from latentgrm.training.pipeline.recipe import Recipe
from latentgrm.training.pipeline.sizing import Sizing, fit_sizes
from latentgrm.training.pipeline.splits import Splits, read_splits
from latentgrm.training.pipeline.stage_config import (
    BASELINES,
    READERS,
    examples_for,
    learns_grades,
    stage_lora,
    stage_names,
)
from latentgrm.training.pipeline.stages import Stages


@dataclass(frozen=True)
class StagePlan:
    name: str
    steps: int
    """Of the optimiser."""
    warmup_steps: int
    device_batch: int
    accumulation: int
    memory: dict[str, int]
    """Bytes on each device at the peak, by launcher."""
    disk: int
    """Bytes that the finished stage keeps."""
    checkpoints: int
    """Bytes on disk while it runs."""


@dataclass(frozen=True)
class RunPlan:
    num_processes: int
    parameters: int
    dtype: str
    records: dict[str, int]
    """By split, and those left out."""
    longest_prompt: int
    longest_trace: int
    stages: list[StagePlan]
    disk: int
    """Bytes in the finished run folder."""
    choice: str | None = None
    """What the recipe's `auto` came to."""

    @property
    def peak_disk(self) -> int:
        return self.disk + max(stage.checkpoints for stage in self.stages)


def dry_run(recipe: Recipe, num_processes: int | None = None) -> None:
    """Print the plan: by default for the launcher's processes, or without one, for a process on each GPU."""
    state = start_run()
    if num_processes is None:
        num_processes = state.num_processes if state.use_distributed else max(1, torch.cuda.device_count())
    plan = plan_run(recipe, num_processes)
    if state.is_main_process:
        print_plan(plan)


def plan_run(recipe: Recipe, num_processes: int = 1, on_gpu: bool = True) -> RunPlan:
    """Plan a recipe's run from its records, its tokenizer and its model's config. No weights are loaded.

    Args:
        recipe: From `load_recipe`. A fault in it or its data raises `InputError`, as the run would.
        num_processes: The processes to plan for, one a GPU.
        on_gpu: Whether to count memory as a GPU's kernels use it, or as a CPU's do.

    Returns:
        Each stage's steps, batch, memory and disk, and the counts of records.

    Example:
        >>> plan = plan_run(load_recipe("recipes/demo.yaml"), num_processes=2)
        >>> {stage.name: stage.steps for stage in plan.stages}
    """
    if num_processes < 1:
        raise InputError(f"a run needs at least one process, not {num_processes}")
    pipeline = Stages(recipe, num_processes)
    pipeline.run.claim(pipeline.names, recipe.sources)
    splits = read_splits(recipe.data, recipe.judge.description, recipe.grading)
    tokenizer, config = _open_backbone(recipe, splits)
    sizing = fit_sizes(recipe, splits, tokenizer, config)
    train, graded, validation, data_bytes = _measure_records(sizing, splits, tokenizer)
    check_window(config, train)

    stages, dtype = [], pipeline.dtype
    backbones: dict[str, Backbone] = {}
    for name in stage_names(recipe):
        args, lora = pipeline.config(name, recipe.output_dir), stage_lora(recipe, name)
        backbone = backbones[repr(lora)] = backbones.get(repr(lora)) or Backbone.of(config, lora_config(lora))
        footprint = Footprint(name, backbone, args, getattr(torch, dtype).itemsize, recipe.muon, on_gpu)
        learnt = train.where(~graded | learns_grades(name))
        steps, _, saves = Schedule.of(
            name, args, examples_for(recipe, name, len(learnt.prompt)), num_processes
        )
        stages.append(
            StagePlan(
                name,
                steps,
                args.get_warmup_steps(steps),
                args.per_device_train_batch_size,
                args.gradient_accumulation_steps,
                memory=footprint.peaks(learnt, validation, num_processes),
                disk=footprint.model if name in (*BASELINES, *READERS) else footprint.learned,
                checkpoints=footprint.checkpoints(saves),
            )
        )
    targets = data_bytes + int(8 * recipe.judge.top_k * (train.latents.sum() + validation.latents.sum()))
    rollouts = 0 if recipe.interpreter is None else int(2 * targets * recipe.interpreter_share)
    models = footprint.model * (2 if recipe.model is None else 1)  # The judge, and an untrained backbone.
    records = {
        "training": int((~graded).sum()),
        "validation": len(splits.validation),
        "test": len(splits.test),
    }
    if recipe.grading:
        records["graded responses in training"] = int(graded.sum())
    records["left out"] = len(splits.left_out + splits.ties)
    return RunPlan(
        num_processes,
        backbone.parameters,
        dtype,
        records,
        int(train.prompt.max()),
        int(train.trace.max()),
        stages,
        disk=data_bytes + targets + rollouts + models + sum(stage.disk for stage in stages),
        choice=sizing.choice,
    )


def _open_backbone(recipe: Recipe, splits: Splits) -> tuple[Any, Any]:
    """Its tokenizer and its config."""
    if recipe.model is None:
        tokenizer = scratch.train_tokenizer(splits.texts(recipe.judge), **(recipe.from_scratch or {}))
        with torch.device("meta"):
            return tokenizer, scratch.new_backbone(tokenizer, **(recipe.from_scratch or {})).config
    config = trainable_config(recipe.model)
    try:
        return AutoTokenizer.from_pretrained(recipe.model, trust_remote_code=False), config
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer of {recipe.model}: {error}") from None


def _measure_records(
    sizing: Sizing, splits: Splits, tokenizer: Any
) -> tuple[Lengths, np.ndarray, Lengths, int]:
    """Of what a run would keep: the training lengths and `is_graded`, the validation lengths, and bytes."""
    encoder = PromptEncoder(tokenizer, sizing.settings)
    # Every method cuts a trace into about the same number of chunks, and this one parses nothing.
    chunker = Chunker(tokenizer, sizing.rate, "fixed")
    datasets = tokenize_splits(splits, encoder, chunker)
    refuse_empty(datasets)
    train, validation = add_graded(datasets, splits, encoder, chunker).values()
    responses = [each.to_row() for name in ("validation", "test") for _, each in splits.graded.get(name, ())]
    held_out = (
        json_line(row).encode() for row in [*splits.rows(splits.validation + splits.test), *responses]
    )
    size = train.data.nbytes + validation.data.nbytes + sum(map(len, held_out))
    return Lengths.of(train), is_graded(train), Lengths.of(with_traces(validation, otherwise=train)), size


def print_plan(plan: RunPlan) -> None:
    def row(stage: StagePlan) -> list[str]:
        factors = (stage.device_batch, stage.accumulation, plan.num_processes)
        return [
            stage.name,
            f"{'≤ ' if stage.name in READERS else ''}{stage.steps:,}",
            f"{stage.warmup_steps:,}",
            f"{math.prod(factors)} = {' x '.join(map(str, factors))}",
            *map(size_text, [*stage.memory.values(), stage.disk]),
        ]

    launchers = list(plan.stages[0].memory) if plan.num_processes > 1 else ["Memory"]
    records = ", ".join(f"{count:,} {split}" for split, count in plan.records.items())
    too_short = [stage.name for stage in plan.stages if stage.warmup_steps > stage.steps]
    show(
        f"Backbone: {plan.parameters:,} parameters in {plan.dtype}.",
        f"Records: {records}.",
        f"Longest: a prompt of {plan.longest_prompt:,} tokens, a trace of {plan.longest_trace:,}.",
        *filter(None, [plan.choice]),
        make_table(("Stage", "Steps", "Warm-up", "Batch", *launchers, "Disk"), map(row, plan.stages)),
        "A batch is the device's x accumulation x processes.",
        "Memory is an estimate of the tensors on each GPU, for the costliest batch.",
        f"The run folder ends at {size_text(plan.disk)}, and needs up to {size_text(plan.peak_disk)}.",
        *(f"The {name} stage ends before its warm-up does: lower its `warmup_steps`." for name in too_short),
        stderr=False,
    )
