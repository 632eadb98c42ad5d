"""The explicit and the verdict-only judge: data and settings for TRL's `SFTTrainer`, with its own loss."""

import math
from dataclasses import replace
from typing import Any

from datasets import Dataset
from trl import SFTTrainer

from latentgrm.protocol import JudgeSettings
from latentgrm.training.cluster_trainer import ClusterTrainer
from latentgrm.training.examples import answer_ids, batches

_IGNORED = -100


class BaselineTrainer(ClusterTrainer, SFTTrainer):
    def ignore_repeats(self, batch: dict[str, Any], count: int) -> None:
        batch["labels"][count:] = _IGNORED


def baseline_settings(name: str, settings: JudgeSettings, rate: float) -> JudgeSettings:
    """The explicit judge may write as many tokens as the latent judge's cap stands for."""
    if name == "explicit":
        return replace(settings, reasoning="explicit", max_steps=math.ceil(settings.max_steps * rate))
    return replace(settings, reasoning="none", max_steps=0)


def baseline_dataset(dataset: Dataset, settings: JudgeSettings, eos_id: int) -> Dataset:
    """`input_ids` and `labels`, with the loss on what follows the prompt."""
    columns: dict[str, list[Any]] = {"input_ids": [], "labels": []}
    for examples in batches(dataset, 1024):
        for example in examples:
            thought = example.trace_ids if settings.reasoning == "explicit" else []
            completion = thought + answer_ids(example, settings, eos_id)
            columns["input_ids"].append(example.prompt_ids + completion)
            columns["labels"].append([_IGNORED] * len(example.prompt_ids) + completion)
    return Dataset.from_dict(columns)
