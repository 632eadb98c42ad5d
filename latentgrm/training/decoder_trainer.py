"""What Stage 2 and the interpreter share: one language model, taught from exported latents."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from latentgrm.latent import Trajectory, perturb
from latentgrm.protocol import InputError, JudgeSettings
from latentgrm.training.autoencoder import TraceAutoencoder
from latentgrm.training.base_trainer import LatentConfig, LatentTrainer, open_backbone
from latentgrm.training.examples import with_traces
from latentgrm.training.packing import use_packed_attention


def noisy_weights(thoughts: Sequence[Trajectory], keys: Sequence[int], scale: float) -> Tensor:
    """The weights [all steps, K] of stored thoughts after Gumbel noise, each thought drawn by its key."""
    token_ids = torch.cat([thought.token_ids for thought in thoughts])
    log_weights = (torch.cat([thought.weights for thought in thoughts]) + 1e-10).log()
    step_keys = torch.tensor(keys).repeat_interleave(torch.tensor([len(thought) for thought in thoughts]))
    steps = torch.cat([torch.arange(len(thought)) for thought in thoughts])
    return perturb(log_weights, token_ids, step_keys, steps, torch.tensor(scale))


class DecoderTrainer(LatentTrainer):
    def __init__(
        self,
        model: Any,
        args: LatentConfig,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        processing_class: Any = None,
        settings: JudgeSettings | None = None,
        **kwargs: Any,
    ) -> None:
        self._prepare_dataset(train_dataset)  # Before the autoencoder is used up.
        if eval_dataset is not None:
            self._prepare_dataset(eval_dataset)
            self.plan_validation(args)
        if isinstance(model, TraceAutoencoder):
            model = model.to(args.device).into_decoder()  # On the host, each process would merge a copy.
        model, processing_class, settings = open_backbone(model, args, processing_class, settings)
        use_packed_attention(model)
        super().__init__(
            model,
            args,
            settings,
            train_dataset=with_traces(train_dataset),
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            **kwargs,
        )

    def plan_validation(self, args: Any) -> None:
        """Adjust `args` to there being an `eval_dataset`."""

    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        if "latent_ids" not in dataset.column_names:
            raise InputError("This stage learns from latents: pass `stage1_trainer.export_targets(dataset)`.")
        return dataset
