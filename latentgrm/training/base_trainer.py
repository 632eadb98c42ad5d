"""What both stages add to TRL's `SFTTrainer`: examples, per-example losses and sharded validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoTokenizer
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTConfig, SFTTrainer
from trl.models.utils import _ForwardRedirection
from trl.trainer.utils import create_model_from_path

from latentgrm.data.markers import fit_settings
from latentgrm.data.prompt import PromptEncoder
from latentgrm.protocol import CONFIG_KEY, LOCAL_CODE_ONLY, InputError, JudgeSettings
from latentgrm.training.examples import Example, batches, collate, with_traces
from latentgrm.training.run_folder import on_main_process
from latentgrm.training.trace_rewards import Reward, resample_by_reward

T = TypeVar("T")


@dataclass
class LatentConfig(SFTConfig):
    reward_temperature: float = field(
        default=0.25, metadata={"help": "How evenly `reward_funcs` weight a pair's traces. 0 keeps the best."}
    )
    remove_unused_columns: bool = False
    weight_decay: float = 0.01
    ddp_find_unused_parameters: bool | None = False
    logging_nan_inf_filter: bool = False


def open_backbone(
    model: Any, args: SFTConfig, tokenizer: Any, settings: JudgeSettings | None
) -> tuple[Any, Any, JudgeSettings]:
    """The model, its tokenizer and the judge's settings, filling in what the caller left out."""
    if isinstance(model, str):
        options = LOCAL_CODE_ONLY | {"device_map": None, "trust_remote_code": args.trust_remote_code}
        model = create_model_from_path(model, **(options | (args.model_init_kwargs or {})))
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=False)
    if settings is None:
        is_judge = getattr(model.config, CONFIG_KEY, {}).get("reasoning") == "latent"
        settings = JudgeSettings.from_config(model.config) if is_judge else fit_settings(tokenizer)
    settings.write_to(model.config)
    return model, tokenizer, settings


class LatentTrainer(SFTTrainer):
    """The loss is a mean over all examples of an optimiser step, however they are split into batches.

    `reward_funcs` weight the traces of any pair that has several. Give them to the first trainer alone: its
    `train_dataset` and the targets exported from it carry the weights on.
    """

    loss_is_scaled_for_ga = True
    validates_on_labels = False
    """Whether `validation_metrics` also gets the pairs that have no trace. The losses never do."""

    def __init__(
        self,
        model: Any,
        args: LatentConfig,
        settings: JudgeSettings,
        reward_funcs: Reward | Sequence[Reward] = (),
        **kwargs: Any,
    ) -> None:
        self.settings = settings
        super().__init__(model, args, data_collator=collate, **kwargs)
        if reward_funcs:
            encoder = PromptEncoder(self.processing_class, settings)
            self.train_dataset: Dataset = on_main_process(
                lambda: resample_by_reward(self.train_dataset, encoder, reward_funcs, args.reward_temperature)
            )
        zero = self.accelerator.state.deepspeed_plugin
        if self.is_fsdp_enabled or (zero and zero.zero_stage == 3):
            raise InputError("Sharded weights (FSDP, ZeRO-3) are not supported. Launch with DDP.")

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        """`loss`, and any other figures to log, each [examples]."""
        raise NotImplementedError

    def validation_metrics(self, dataset: Dataset) -> dict[str, float]:
        """Figures beyond the losses, the same on every process."""
        raise NotImplementedError

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # PEFT copies each adapter's input to float32, for autocast to copy it back and keep it for backward.
        with disable_input_dtype_casting(self.model, active=self.accelerator.native_amp):
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        examples, epoch = inputs["examples"], int(self.state.epoch or 0)

        def forward(epoch: int) -> dict[str, Tensor]:
            with self.accelerator.autocast():
                return self.example_losses(examples, epoch)

        # DDP synchronises gradients only for work done inside its own forward call.
        losses = (
            forward(epoch)
            if model is self.model
            else _ForwardRedirection()(model, self.model, forward, epoch)
        )
        per_example = losses.pop("loss")
        if not per_example.isfinite().all():
            raise FloatingPointError(
                f"The loss is not finite at step {self.state.global_step}: lower the rate."
            )
        for name, values in losses.items():
            self._metrics["train"][name].extend(values.tolist())
        loss = per_example.sum() / (num_items_in_batch or len(examples))
        return (loss, losses) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """The loss's parts cover all processes, like the loss."""
        for values in self._metrics["train"].values() if self.model.training else ():
            values[:] = gather_object(values)
        super().log(logs, start_time)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> float:
        """Examples in this step for each process, as DDP averages gradients over processes."""
        count = torch.tensor(float(sum(len(batch["examples"]) for batch in batch_samples)), device=device)
        return self.accelerator.reduce(count, "mean").item()

    def map_examples(
        self,
        dataset: Dataset,
        function: Callable[[list[Example]], Sequence[T]],
        batch_size: int | None = None,
    ) -> list[T]:
        """One result an example, in order and on every process, each having computed its share."""
        edges = [len(dataset) * rank // self.args.world_size for rank in range(self.args.world_size + 1)]
        share = range(edges[self.args.process_index], edges[self.args.process_index + 1])
        was_training = self.model.training
        self.model.eval()
        results: list[T] = []
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        with (
            torch.no_grad(),
            self.accelerator.autocast(),
            tqdm(total=len(share), disable=quiet, leave=False, delay=5) as progress,
        ):
            for examples in (
                batches(dataset.select(share), batch_size or self.args.eval_batch_size) if share else ()
            ):
                results.extend(function(examples))
                progress.update(len(examples))
        self.model.train(was_training)
        return gather_object(results)

    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        def losses(examples: list[Example]) -> list[dict[str, float]]:
            columns = {
                name: values.tolist() for name, values in self.example_losses(examples, epoch=0).items()
            }
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

        self.model.eval()
        traced = with_traces(dataloader.dataset, otherwise=self.train_dataset)
        rows = self.map_examples(traced, losses)
        metrics = {name: fmean(row[name] for row in rows) for name in rows[0]}
        metrics |= self.validation_metrics(dataloader.dataset if self.validates_on_labels else traced)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=len(rows))

    def _send_telemetry(self) -> None:
        """TRL would report this run to the Hub."""
