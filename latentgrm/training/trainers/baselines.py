"""The explicit and the verdict-only judge, trained and validated by the same code as the latent one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from latentgrm.protocol import JudgeSettings
from latentgrm.training.dataset.examples import Example, answer_ids
from latentgrm.training.modeling.head import cross_entropy
from latentgrm.training.modeling.packing import PackedRow, hidden_states
from latentgrm.training.trainers.judge import JudgeTrainer


class BaselineTrainer(JudgeTrainer):
    """Plain cross-entropy on what follows the prompt. `settings.reasoning` says if the trace is in that."""

    reads_latents = False

    def example_tokens(self, example: Example) -> int:
        return len(example.prompt_ids) + len(example.trace_ids) * (self.settings.reasoning == "explicit")

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        traces = [example.trace_ids if self.settings.reasoning == "explicit" else [] for example in examples]
        answers = [answer_ids(e, self.settings, self.processing_class.eos_token_id) for e in examples]
        targets = [trace + answer for trace, answer in zip(traces, answers, strict=True)]
        rows = [PackedRow(e.prompt_ids + target[:-1]) for e, target in zip(examples, targets, strict=True)]
        states = hidden_states(self.model, rows, torch.zeros(0, device=self.args.device))
        weights = self.token_weights(traces, targets, len(answers[0]))
        return {"loss": cross_entropy(self.model, states, targets, weights)}


def baseline_settings(name: str, settings: JudgeSettings, rate: float) -> JudgeSettings:
    """The explicit judge may write as many tokens as the latent judge's cap stands for. Neither grades."""
    settings = replace(settings, grading=None)
    if name == "explicit":
        return replace(settings, reasoning="explicit", max_steps=math.ceil(settings.max_steps * rate))
    return replace(settings, reasoning="none", max_steps=0)
