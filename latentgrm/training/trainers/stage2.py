"""Stage 2: teach the decoder to produce the latents itself, stop, and give the verdict."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from latentgrm.latent import mix, upload
from latentgrm.protocol import draw_key
from latentgrm.training.dataset.examples import Example, answer_ids, chunk_sizes, joined
from latentgrm.training.modeling.head import cross_entropy, log_probs, row_means
from latentgrm.training.modeling.packing import SOFT, Branch, PackedRow, hidden_states
from latentgrm.training.trainers.base import LatentConfig
from latentgrm.training.trainers.decoder import noisy_weights
from latentgrm.training.trainers.judge import JudgeTrainer


@dataclass
class Stage2Config(LatentConfig):
    """The config of `Stage2Trainer`. It also takes the fields of `LatentConfig` and `SFTConfig`.

    Args:
        noise_scale: Scale of the Gumbel noise in training. By default, the judge's own.
        noisy_targets: Whether a latent's noise is in its target too, or only in its input.
        kl_weight: Weight of the KL term, beside the answer's 1.
        early_readouts: At how many points of a trajectory the verdict is also trained: 0, then random ones.
        readout_weight: Weight of the early read-outs' loss.

    Example:
        >>> args = Stage2Config("out/stage2", num_train_epochs=3, early_readouts=0)
    """

    learning_rate: float = 1e-5
    num_train_epochs: float = 9
    warmup_steps: float = 0.05
    noise_scale: float | None = None
    noisy_targets: bool = True
    kl_weight: float = 1.0
    early_readouts: int = 4
    readout_weight: float = 0.3


class Stage2Trainer(JudgeTrainer):
    """Trains the judge to produce the latents itself, stop, and give the verdict.

    Args:
        model: Stage 1's `trainer.model`, which is used up, or any backbone or its name.
        args: A `Stage2Config`.
        train_dataset: From Stage 1's `export_targets`. With a backbone, records, which get direct targets.
        eval_dataset: Judged after each epoch, or as `args` says. The checkpoint with the best `eval_score`
            is kept; of a dict of sets, the first decides.
        **kwargs: See `LatentTrainer.__init__`.

    Example:
        >>> trainer = Stage2Trainer("Qwen/Qwen3-4B", train_dataset=records)
        >>> trainer.train()
        >>> trainer.save_judge("out/judge")
    """

    config_class = Stage2Config

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        trajectories = [example.latents for example in examples if example.latents]
        scale = self.settings.noise_scale if self.args.noise_scale is None else self.args.noise_scale
        keys = [self.visit_key(example, epoch) for example in examples]
        clean = joined(trajectories, self.args.device)
        token_ids, weights = (
            clean.token_ids,
            upload(noisy_weights(trajectories, keys, scale), self.args.device),
        )
        answers = [answer_ids(e, self.settings, self.processing_class.eos_token_id) for e in examples]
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
        if not self.args.noisy_targets:
            weights = clean.weights
        divergences = (torch.xlogy(weights, weights) - weights * predicted).sum(-1)
        kl = row_means(divergences, counts, self._chunk_weights(examples))
        answer_loss = self._by_kind(examples, before_answers, answers, self._grade_answer_losses)
        losses = {"loss": self.args.kl_weight * kl + answer_loss, "kl": kl, "answer_loss": answer_loss}
        if self.args.early_readouts:
            labels = [[answer[closing]] * self.args.early_readouts for answer in answers]
            losses["readout_loss"] = self._by_kind(examples, before_readouts, labels, self._criterion_losses)
            losses["loss"] = losses["loss"] + self.args.readout_weight * losses["readout_loss"]
        return losses

    def _by_kind(
        self,
        examples: Sequence[Example],
        states: list[Tensor],
        targets: list[list[int]],
        grade_losses: Callable[[list[Example], list[Tensor]], Tensor],
    ) -> Tensor:
        """A loss [examples]: a pair's cross-entropy on its `targets`, or `grade_losses` for one response."""
        grades = [index for index, example in enumerate(examples) if example.met]
        pairs = [index for index, example in enumerate(examples) if not example.met]
        parts = []
        if pairs:
            parts.append(cross_entropy(self.model, [states[n] for n in pairs], [targets[n] for n in pairs]))
        if grades:
            parts.append(grade_losses([examples[n] for n in grades], [states[n] for n in grades]))
        return torch.cat(parts)[upload(torch.tensor(pairs + grades).argsort(), self.args.device)]

    def _grade_answer_losses(self, examples: list[Example], states: list[Tensor]) -> Tensor:
        """The closing tokens, and then the read-out."""
        closing = [self.settings.closing_ids] * len(examples)
        stopping = cross_entropy(self.model, [hidden[:-1] for hidden in states], closing)
        return stopping + self._criterion_losses(examples, [hidden[-1:] for hidden in states])

    def _criterion_losses(self, examples: list[Example], states: list[Tensor]) -> Tensor:
        """Binary cross-entropy [examples], summed over criteria, and averaged over each one's read-outs."""
        hidden, counts = torch.cat(states), list(map(len, states))
        token_ids = upload(torch.tensor(self.settings.readout_ids), hidden.device).expand(len(hidden), -1)
        logits, places = (
            log_probs(self.model, hidden, token_ids.contiguous()),
            len(self.settings.criterion_ids),
        )
        padded = [[*example.met, *[-1.0] * (places - len(example.met))] for example in examples]
        met = upload(torch.tensor(padded).float().repeat_interleave(torch.tensor(counts), 0), hidden.device)
        losses = binary_cross_entropy_with_logits(
            logits[:, :places] - logits[:, -1:], met, (met >= 0).float(), reduction="none"
        )
        return row_means(losses.sum(1), counts)

    def example_tokens(self, example: Example) -> int:
        closing = (1 + self.args.early_readouts) * len(self.settings.closing_ids)
        return len(example.prompt_ids) + len(example.boundaries) + closing + (not example.met)

    def visit_key(self, example: Example, epoch: int) -> int:
        return draw_key(self.args.seed, example.key, epoch)

    def readout_steps(self, example: Example, epoch: int) -> list[int]:
        """After how many latents the verdict is read early, in this epoch."""
        draws = random.Random(self.visit_key(example, epoch))
        return [draws.randrange(len(example.boundaries)) if i else 0 for i in range(self.args.early_readouts)]

    def _chunk_weights(self, examples: Sequence[Example]) -> Tensor | None:
        """A latent [all latents] weighs what its chunk's tokens do on average."""
        traces = [example.trace_ids for example in examples]
        weights = self.token_weights(traces, traces, ending=0)
        return None if weights is None else row_means(weights, chunk_sizes(examples))

    def _row(self, example: Example, answer: list[int], epoch: int) -> PackedRow:
        start = len(example.prompt_ids)
        readouts = [
            Branch(self.settings.closing_ids, start + steps) for steps in self.readout_steps(example, epoch)
        ]
        return PackedRow(example.prompt_ids + [SOFT] * len(example.boundaries) + answer[:-1], readouts)
