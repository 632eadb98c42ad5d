"""Stage 2: teach the decoder to produce the latents itself, stop, and give the verdict."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from latentgrm.judging.plan import RolloutRequest, single_round
from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.judging.voting import pooled_verdict
from latentgrm.latent import mix
from latentgrm.protocol import draw_key
from latentgrm.training.base_trainer import LatentConfig
from latentgrm.training.decoder_trainer import DecoderTrainer, noisy_weights
from latentgrm.training.examples import Example, answer_ids
from latentgrm.training.head import cross_entropy, log_probs, row_means
from latentgrm.training.judge_folder import merged, save_judge
from latentgrm.training.packing import SOFT, Branch, Row, hidden_states

_ROLLOUTS_PER_CALL = 1024


@dataclass
class Stage2Config(LatentConfig):
    learning_rate: float = 1e-5
    num_train_epochs: float = 9
    warmup_steps: float = 0.05
    noise_scale: float | None = field(
        default=None, metadata={"help": "Scale of the Gumbel noise in training. By default, the judge's own."}
    )
    kl_weight: float = field(default=1.0, metadata={"help": "Weight of the KL term, beside the answer's 1."})
    early_readouts: int = field(
        default=4,
        metadata={
            "help": "Points in each thought at which the verdict is also trained: 0 latents, then random."
        },
    )
    readout_weight: float = field(default=0.3, metadata={"help": "Weight of the early read-outs' loss."})


class Stage2Trainer(DecoderTrainer):
    """`model` is Stage 1's `trainer.model`, or any backbone; the datasets come from `export_targets`.

    With an `eval_dataset`, the judge thinks on its own after each epoch, or as `args` says, and the best
    checkpoint by `eval_score` is kept.
    """

    model: Any
    validates_on_labels = True

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        token_ids, weights = self._noisy_latents(examples, epoch)  # The same draw is input and target.
        answers = [
            answer_ids(example, self.settings, self.processing_class.eos_token_id) for example in examples
        ]
        rows = [self._row(example, answer, epoch) for example, answer in zip(examples, answers, strict=True)]
        states = hidden_states(self.model, rows, mix(self.model.get_input_embeddings(), token_ids, weights))

        counts = [len(example.boundaries) for example in examples]
        closing = len(self.settings.closing_ids)
        before_latents, before_answers, before_readouts = [], [], []
        for example, count, answer, hidden in zip(examples, counts, answers, states, strict=True):
            sizes = [count, len(answer), closing * self.args.early_readouts]
            latent_part, answer_part, branches = hidden[len(example.prompt_ids) - 1 :].split(sizes)
            before_latents.append(latent_part)
            before_answers.append(answer_part)
            before_readouts.append(branches[closing - 1 :: closing])

        predicted = log_probs(self.model, torch.cat(before_latents), token_ids)
        kl = row_means((torch.xlogy(weights, weights) - weights * predicted).sum(-1), counts)
        answer_loss = cross_entropy(self.model, before_answers, answers)
        losses = {"loss": self.args.kl_weight * kl + answer_loss, "kl": kl, "answer_loss": answer_loss}
        if self.args.early_readouts:
            labels = [[answer[closing]] * self.args.early_readouts for answer in answers]
            losses["readout_loss"] = cross_entropy(self.model, before_readouts, labels)
            losses["loss"] = losses["loss"] + self.args.readout_weight * losses["readout_loss"]
        return losses

    def save_judge(self, folder: str | Path) -> None:
        """Write a folder that `LatentJudge` and vLLM open. LoRA is merged in, which ends training."""
        self.model = merged(self.model)
        if self.is_world_process_zero():
            save_judge(self.model, self.processing_class, self.settings, folder)

    def visit_key(self, example: Example, epoch: int) -> int:
        return draw_key(self.args.seed, example.key, epoch)

    def readout_steps(self, example: Example, epoch: int) -> list[int]:
        """After how many latents the verdict is read early, on this visit."""
        draws = random.Random(self.visit_key(example, epoch))
        return [draws.randrange(len(example.boundaries)) if i else 0 for i in range(self.args.early_readouts)]

    def validation_metrics(self, dataset: Dataset) -> dict[str, float]:
        def think(examples: list[Example]) -> list[tuple[float, bool, int]]:
            backend, cap = TransformersBackend(self.model, self.settings), self.settings.max_steps
            plans = [
                single_round([RolloutRequest(prompt=tuple(e.prompt_ids), max_steps=cap)]) for e in examples
            ]
            return [
                (
                    abs(example.winner - pooled_verdict(made.log_odds, 1, 0).p_a),
                    made.ended,
                    len(made.trajectory),
                )
                for example, (made,) in zip(examples, backend.run(plans), strict=True)
            ]

        p_right, ended, steps = zip(*self.map_examples(dataset, think, _ROLLOUTS_PER_CALL), strict=True)
        stopped_right = fmean(p > 0.5 and stopped for p, stopped in zip(p_right, ended, strict=True))
        return {
            "accuracy": fmean(p > 0.5 for p in p_right),
            "termination_rate": fmean(ended),
            "latent_steps": fmean(steps),
            # Confidence is worth less than one pair, so it only breaks ties.
            "score": stopped_right + fmean(p_right) / (len(p_right) + 1),
        }

    def _row(self, example: Example, answer: list[int], epoch: int) -> Row:
        start = len(example.prompt_ids)
        readouts = [
            Branch(self.settings.closing_ids, start + steps) for steps in self.readout_steps(example, epoch)
        ]
        return Row(example.prompt_ids + [SOFT] * len(example.boundaries) + answer[:-1], readouts)

    def _noisy_latents(self, examples: Sequence[Example], epoch: int) -> tuple[Tensor, Tensor]:
        """Token ids and perturbed weights, [all steps, K]."""
        latents = [example.latents for example in examples if example.latents]
        scale = self.settings.noise_scale if self.args.noise_scale is None else self.args.noise_scale
        token_ids = torch.cat([thought.token_ids for thought in latents])
        weights = noisy_weights(latents, [self.visit_key(example, epoch) for example in examples], scale)
        return token_ids.to(self.args.device), weights.to(self.args.device)

    def plan_validation(self, args: Stage2Config) -> None:
        """A checkpoint is written at each validation, since only a saved one can be kept."""
        if args.eval_strategy == "no":
            args.eval_strategy = "epoch"
        args.save_strategy, args.save_steps = args.eval_strategy, args.eval_steps or args.save_steps
        args.load_best_model_at_end = True
        if args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "score", True
