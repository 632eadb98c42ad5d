"""Stage 1: learn to compress each chunk of a written evaluation into one latent."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import set_seed

from latentgrm.errors import InputError
from latentgrm.evaluation.controls import shuffled_partners
from latentgrm.latent import Trajectory
from latentgrm.protocol import JudgeSettings, draw_key
from latentgrm.training.dataset.examples import Example, with_latents, with_traces
from latentgrm.training.modeling.autoencoder import TraceAutoencoder
from latentgrm.training.trainers.base import LatentConfig, LatentTrainer
from latentgrm.training.trainers.health import check_health, latent_health

PHASES = ("anchor", "encoder", "decoder", "joint")


@dataclass
class Stage1Config(LatentConfig):
    """The config of `Stage1Trainer`. It also takes the fields of `LatentConfig` and `SFTConfig`.

    Args:
        phase: What learns: the encoder (`anchor` and `encoder`), the `decoder`, or both (`joint`).
        anchor_weight: Weight of the loss that ties each latent to its chunk's tokens.
        health_examples: The most examples that a validation reads.
        min_distinct_tokens: Latents that use fewer tokens stop the run. By default, 5% of the traces' tokens.

    Example:
        >>> args = Stage1Config("out/joint", phase="joint", anchor_weight=1.0)
    """

    phase: str = "encoder"
    learning_rate: float = 3e-5
    warmup_steps: float = 0.05
    anchor_weight: float = 0.0
    health_examples: int = 256
    min_distinct_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.phase not in PHASES:
            raise InputError(f"phase must be one of {', '.join(PHASES)}, not {self.phase!r}")
        if self.load_best_model_at_end:
            raise InputError("Stage 1 keeps its last weights: its loss does not show which latents are best.")
        super().__post_init__()


def draw_frontier(example: Example, seed: int, epoch: int, phase: str) -> int:
    """How many chunks the decoder is given as latents in this epoch: from one to all."""
    return 1 + draw_key(seed, example.key, epoch, phase) % len(example.boundaries)


class Stage1Trainer(LatentTrainer):
    """Trains one phase of the autoencoder that compresses each chunk of a trace into a latent.

    Args:
        model: A backbone, its name, or an earlier phase's `trainer.model`.
        args: A `Stage1Config`.
        train_dataset: Records with OpenRubrics' columns, or an earlier trainer's `train_dataset`.
        eval_dataset: Where the latents are checked for collapse. By default, on training examples.
        **kwargs: See `LatentTrainer.__init__`.

    Example:
        >>> trainer = Stage1Trainer("Qwen/Qwen3-4B", train_dataset=records)
        >>> trainer.train()
        >>> targets = trainer.export_targets()
    """

    model: TraceAutoencoder
    config_class = Stage1Config
    later_positionals = ("peft_config", "settings", "chunker")
    _latents_are_stored = False

    def prepare_model(self, model: Any, settings: JudgeSettings | None, peft_config: Any) -> tuple[Any, Any]:
        if isinstance(model, TraceAutoencoder):
            if peft_config or settings:
                raise InputError(
                    "`peft_config` and `settings` belong to the first phase; later ones keep them."
                )
            super().prepare_model(model.decoder, model.settings, None)
        elif isinstance(model, PeftModel):
            raise InputError(
                "Stage 1 needs an adapter for its encoder and one for its decoder. Pass the base model and "
                "`peft_config`; call `merge_and_unload()` first to start from a trained adapter."
            )
        else:
            set_seed(self.args.seed)
            backbone, _ = super().prepare_model(model, settings, None)
            model = TraceAutoencoder(backbone, self.settings, peft_config)
        phase = self.args.phase
        model.choose_trained(encoder=phase != "decoder", decoder=phase in ("decoder", "joint"))
        return model, None

    def plan_validation(self) -> None:
        if self.eval_dataset is None:
            self.eval_dataset = self.examples

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # A frozen encoder and head give the same latents each epoch. In one, it is faster to encode anew.
        head_learns = self.model.decoder.get_output_embeddings().weight.requires_grad
        if self.args.phase != "decoder" or head_learns or self.planned_epochs() <= 1:
            return super().train(*args, **kwargs)
        plain: Dataset = self.train_dataset
        self.train_dataset, self._latents_are_stored = self.export_targets(), True
        try:
            return super().train(*args, **kwargs)
        finally:  # A later phase changes the encoder, and they would pass for its targets.
            self.train_dataset, self._latents_are_stored = plain, False

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._check(self.evaluate(), finished=True)  # Before the trackers close.
        return super()._finalize_training(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        if self.is_in_train:
            self._check(metrics, finished=False)
        return metrics

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = with_traces(super().get_eval_dataloader(eval_dataset).dataset, otherwise=self.train_dataset)
        return super().get_eval_dataloader(dataset.take(min(self.args.health_examples, len(dataset))))

    def export_targets(self, dataset: Dataset | None = None) -> Dataset:
        """The dataset, by default the training set, with the noise-free latents that Stage 2 learns.

        A pair without a trace gets no latents, and serves Stage 2's validation by its label.
        """
        dataset = self.as_examples(self.train_dataset if dataset is None else dataset)
        latents = iter(self.map_examples(with_traces(dataset), self._latents))
        empty = Trajectory.from_lists([], [], self.settings.top_k)
        return with_latents(dataset, [next(latents) if ends else empty for ends in dataset["boundaries"][:]])

    def planned_epochs(self) -> float:
        if self.args.max_steps <= 0:
            return self.args.num_train_epochs
        return self.args.max_steps * self.get_total_train_batch_size(self.args) / len(self.train_dataset)

    def example_tokens(self, example: Example) -> int:
        """Encoder and decoder divide the trace between them, unless the anchor has all of it encoded."""
        tokens = super().example_tokens(example) + len(example.prompt_ids) * (self.args.phase == "joint")
        return tokens + len(example.trace_ids) * bool(self.args.anchor_weight)

    @property
    def learning_model(self) -> Any:
        return self.model.encoder if self.model.trains_encoder else self.model.decoder

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        model, phase = self.model, self.args.phase
        if phase == "anchor":
            return {"loss": model.anchor_loss(examples, model.encode(examples).logits)}
        frontiers = [draw_frontier(example, self.args.seed, epoch, phase) for example in examples]
        anchored = bool(self.args.anchor_weight) and model.trains_encoder
        if self._latents_are_stored and model.training:
            latents = [example.latents for example in examples if example.latents]
        else:
            latents, logits = model.encode(examples, None if anchored else frontiers)
        latents = [whole[:frontier] for whole, frontier in zip(latents, frontiers, strict=True)]
        reconstruction = model.reconstruction_loss(
            examples, latents, self.processing_class.eos_token_id, self.token_weights
        )
        if not anchored:
            return {"loss": reconstruction}
        anchor = model.anchor_loss(examples, logits)
        loss = reconstruction + self.args.anchor_weight * anchor
        return {"loss": loss, "reconstruction_loss": reconstruction, "anchor_loss": anchor}

    def validation_metrics(self, dataset: Dataset) -> dict[str, float]:
        latents = self.map_examples(dataset, self._latents, in_step=True)

        def accuracy(given: list[Trajectory]) -> float:
            return fmean(self.map_examples(with_latents(dataset, given), self._is_right, in_step=True))

        # A pair's swapped copy has the same tokens in another order, and so the same key.
        partners = shuffled_partners([draw_key(sorted(ids)) for ids in dataset["prompt_ids"][:]])
        shuffled = [latents[partner] for partner in partners] or latents
        return latent_health(latents, dataset["trace_ids"][:]) | {
            "accuracy_own": accuracy(latents),
            "accuracy_shuffled": accuracy(shuffled),
        }

    def _latents(self, examples: list[Example]) -> list[Trajectory]:
        # Copied, so that no trajectory keeps or pickles its whole batch's storage.
        return [
            Trajectory(view.token_ids.to("cpu", copy=True), view.weights.to("cpu", copy=True))
            for view in self.model.encode(examples).latents
        ]

    def _is_right(self, examples: list[Example]) -> list[bool]:
        logits = self.model.verdict_logits(examples, [e.latents for e in examples if e.latents]).cpu()
        return (logits.argmax(-1) == torch.tensor([example.winner for example in examples])).tolist()

    def _check(self, metrics: dict[str, float], finished: bool) -> None:
        """Each evaluation set's figures have a prefix of their own."""
        for prefix in [name.removesuffix("top_weight") for name in metrics if name.endswith("top_weight")]:
            health = {name.removeprefix(prefix): value for name, value in metrics.items()}
            check_health(health, self.args.min_distinct_tokens, self.args.phase, finished)

    def write_model(self, folder: str) -> None:
        self.model.save(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.model.load(resume_from_checkpoint)
