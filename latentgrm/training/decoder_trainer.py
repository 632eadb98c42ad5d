"""What Stage 2 and the interpreter share: one language model, taught from exported latents."""

from typing import Any

from datasets import Dataset

from latentgrm.protocol import InputError, JudgeSettings
from latentgrm.training.autoencoder import TraceAutoencoder
from latentgrm.training.base_trainer import LatentConfig, LatentTrainer, open_backbone
from latentgrm.training.examples import with_traces
from latentgrm.training.packing import use_packed_attention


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
