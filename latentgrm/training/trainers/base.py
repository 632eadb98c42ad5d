"""What our trainers add to TRL's `SFTTrainer`: examples, per-example losses and sharded validation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from math import ceil
from statistics import fmean
from typing import Any, NoReturn, TypeVar

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftConfig
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import AutoTokenizer
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import create_model_from_path

from latentgrm.chunking import Chunker
from latentgrm.chunking.chunker import Method
from latentgrm.data.markers import fit_settings
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.errors import InputError
from latentgrm.launching.processes import on_main_process, own_share
from latentgrm.protocol import CONFIG_KEY, LOCAL_CODE_ONLY, JudgeSettings
from latentgrm.training.dataset.examples import Example, batches, collate, from_records, with_traces
from latentgrm.training.dataset.surprise import Surprise
from latentgrm.training.dataset.trace_rewards import Reward, resample_by_reward
from latentgrm.training.modeling.autoencoder import TraceAutoencoder
from latentgrm.training.trainers.passes import PassTrainer, counted

T = TypeVar("T")

_OWN_LOSS = "the loss is this trainer's own"
_OWN_ROWS = "rows are built from records, and joined without padding"
_REFUSED_FIELDS = {
    **dict.fromkeys(("loss_type", "label_smoothing_factor", "neftune_noise_alpha"), _OWN_LOSS),
    **dict.fromkeys(("completion_only_loss", "assistant_only_loss"), _OWN_LOSS),
    **dict.fromkeys(("packing", "eval_packing", "padding_free", "dataset_text_field"), _OWN_ROWS),
    **dict.fromkeys(("max_length", "truncation_mode"), "nothing is cut; set the judge's `max_prompt_tokens`"),
    "chat_template_path": "the judge's settings hold its prompt; set the tokenizer's template before",
}
"""Fields of `SFTConfig` that would have no effect."""
_REFUSED_ARGUMENTS = {
    "compute_loss_func": _OWN_LOSS,
    **dict.fromkeys(("data_collator", "formatting_func"), _OWN_ROWS),
    **dict.fromkeys(
        ("compute_metrics", "preprocess_logits_for_metrics"),
        "validation keeps no logits; override `validation_metrics`",
    ),
}


@dataclass
class LatentConfig(SFTConfig):
    """What the configs of all our trainers add to `SFTConfig`. A field that would have no effect is refused.

    Args:
        reward_temperature: How evenly `reward_funcs` weight a pair's traces. 0 keeps the best.
        surprise_weight: How much more a token of a trace counts if the words before do not give it away.
        max_pass_tokens: A step's examples are regrouped into passes of at most so many tokens, and only a
            longer one is checkpointed. By default, as many as a GPU has room for. On a CPU, and always
            under FSDP2 and ZeRO, each batch is one pass.
        compile_layers: Whether training steps run compiled. By default on a GPU, unless it shards the model.
    """

    reward_temperature: float = 0.25
    surprise_weight: float = 0.0
    max_pass_tokens: int | None = None
    compile_layers: bool | None = None
    remove_unused_columns: bool = False
    weight_decay: float = 0.01
    ddp_find_unused_parameters: bool | None = False
    logging_nan_inf_filter: bool = False
    max_length: int | None = None

    def __post_init__(self) -> None:
        for name, reason in _REFUSED_FIELDS.items():
            if getattr(self, name) != getattr(LatentConfig, name):
                raise InputError(f"`{name}` is not supported: {reason}.")
        if not self.surprise_weight >= 0:
            raise InputError(f"surprise_weight must be 0 or more, not {self.surprise_weight}")
        if self.max_pass_tokens is not None and self.max_pass_tokens < 1:
            raise InputError(f"max_pass_tokens must be 1 or more, not {self.max_pass_tokens}")
        super().__post_init__()


def _dataset_may_come_third(init: Callable[..., None]) -> Callable[..., None]:
    """Also accept `Trainer(model, args, train_dataset, ...)`, without a place for the collator."""

    @wraps(init)
    def either_order(self: "LatentTrainer", *args: Any, **kwargs: Any) -> None:
        if len(args) < 3 or not isinstance(args[2], Dataset):
            return init(self, *args, **kwargs)
        names = ("train_dataset", "eval_dataset", "processing_class", *self.later_positionals)
        init(self, *args[:2], **dict(zip(names[: len(args) - 2], args[2:], strict=True)), **kwargs)

    return either_order


class LatentTrainer(PassTrainer, SFTTrainer):
    """An `SFTTrainer` whose loss is the mean over an optimiser step's examples, however they are batched."""

    config_class = LatentConfig
    later_positionals: tuple[str, ...] = ("settings", "chunker")
    """What may follow `processing_class` in a call whose third argument is the dataset."""
    loss_is_scaled_for_ga = True
    validates_on_labels = False
    """Whether `validation_metrics` also gets the pairs that have no trace. The losses never do."""
    eval_dataset: Any
    examples: Dataset
    """The training set as it was given, tokenised and chunked."""
    chunking: Method = "semantic"
    """For records that come without a `chunker`."""

    @_dataset_may_come_third
    def __init__(
        self,
        model: Any,
        args: LatentConfig | None = None,
        data_collator: None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: Any = None,
        *,
        peft_config: PeftConfig | None = None,
        settings: JudgeSettings | None = None,
        chunker: Chunker | None = None,
        reward_funcs: Reward | Sequence[Reward] = (),
        **kwargs: Any,
    ) -> None:
        """The order is `SFTTrainer`'s, but `train_dataset` may also come third. Other keywords go to it.

        Args:
            args: By default the trainer's `config_class`, writing to `trainer_output`, on a GPU if any.
            data_collator: Refused, as the trainer packs its own batches.
            eval_dataset: One set, or a dict of sets whose metrics are logged as `eval_NAME_loss` and so on.
            processing_class: The tokenizer. By default, the model's own.
            peft_config: A LoRA config. Without one, all weights learn.
            settings: The judge's prompt and markers. By default the model's, or `fit_settings(tokenizer)`.
            chunker: Cuts each record's trace into chunks, one for each latent.
            reward_funcs: Weight the traces of any pair that has several. Give them to the first trainer
                alone: its `train_dataset` and the targets exported from it carry the weights on.
        """
        for name in filter((kwargs | {"data_collator": data_collator}).get, _REFUSED_ARGUMENTS):
            raise InputError(f"`{name}` is not supported: {_REFUSED_ARGUMENTS[name]}.")
        if train_dataset is None:
            raise InputError("`train_dataset` is required.")
        has_gpu = torch.cuda.is_available()
        self.args = args = args or self.config_class(use_cpu=not has_gpu, bf16=has_gpu)
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        self.train_dataset: Dataset = train_dataset
        self.eval_dataset, self.processing_class, self.chunker = eval_dataset, processing_class, chunker
        self._loss_parts: dict[str, list[Tensor]] = defaultdict(list)

        model, peft_config = self.prepare_model(model, settings, peft_config)
        self.examples = with_traces(self.as_examples(train_dataset, needs_trace=True))
        self.plan_validation()
        is_autoencoder = isinstance(model, TraceAutoencoder)
        super().__init__(
            model.decoder if is_autoencoder else model,
            args,
            data_collator=collate,
            train_dataset=self.prepare_dataset(self.examples),
            eval_dataset=self._prepare_each(self.eval_dataset),
            processing_class=self.processing_class,
            peft_config=peft_config,
            **kwargs,
        )
        if is_autoencoder:  # TRL sets itself up around a language model, whose place this now takes.
            self.model = self.model_wrapped = self.callback_handler.model = model.to(args.device)
        if reward_funcs:
            encoder = PromptEncoder(self.processing_class, self.settings)
            self.train_dataset = on_main_process(
                lambda: resample_by_reward(self.train_dataset, encoder, reward_funcs, args.reward_temperature)
            )

    def prepare_model(self, model: Any, settings: JudgeSettings | None, peft_config: Any) -> tuple[Any, Any]:
        """The model to train, and any adapter that TRL is to add. Fills in the tokenizer and `settings`."""
        if isinstance(model, str):
            options = LOCAL_CODE_ONLY | {"device_map": None, "trust_remote_code": self.args.trust_remote_code}
            model = create_model_from_path(model, **(options | (self.args.model_init_kwargs or {})))
        self.processing_class = self.processing_class or AutoTokenizer.from_pretrained(
            model.config.name_or_path, trust_remote_code=False
        )
        if settings is None and getattr(model.config, CONFIG_KEY, {}).get("reasoning") == "latent":
            settings = JudgeSettings.from_config(model.config)
        self.settings = settings or fit_settings(self.processing_class)
        self.settings.write_to(model.config)
        return model, peft_config

    def plan_validation(self) -> None:
        """Adjust `args` and `eval_dataset` to each other, before TRL reads them."""

    def example_losses(self, examples: Sequence[Example], epoch: int) -> dict[str, Tensor]:
        """`loss`, and any other figures to log, each [examples]. It calls the layers `in_step`."""
        raise NotImplementedError

    def validation_metrics(self, dataset: Dataset) -> dict[str, float]:
        """Figures beyond the losses, the same on every process."""
        return {}

    def as_examples(self, dataset: Dataset, needs_trace: bool = False) -> Dataset:
        """Records, tokenised and chunked. An earlier trainer's dataset stays as it is."""
        if "prompt_ids" in dataset.column_names:
            return dataset
        self.chunker = self.chunker or Chunker(self.processing_class, method=self.chunking)
        encoder = PromptEncoder(self.processing_class, self.settings)
        return from_records(dataset, encoder, self.chunker, needs_trace, self.learns_grades)

    @property
    def learns_grades(self) -> bool:
        return False

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        """The dataset as `example_losses` reads it."""
        return self.as_examples(dataset)

    def _prepare_each(self, datasets: Dataset | dict[str, Dataset] | None) -> Any:
        if isinstance(datasets, dict):
            return {name: self.prepare_dataset(dataset) for name, dataset in datasets.items()}
        return datasets and self.prepare_dataset(datasets)

    @cached_property
    def surprise(self) -> Surprise:
        return Surprise(self.examples)

    def token_weights(
        self, traces: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], ending: int
    ) -> Tensor | None:
        """Loss weights [all targets' tokens]. A target is the end of its trace, and `ending` more."""
        if not self.args.surprise_weight:
            return None
        surprises = torch.from_numpy(self.surprise(traces)).split(list(map(len, traces)))
        rows = [
            pad(row, (0, ending), value=1)[-len(target) :]
            for row, target in zip(surprises, targets, strict=True)
        ]
        return 1 + self.args.surprise_weight * torch.cat(rows)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        examples, epoch = inputs["examples"], int(self.state.epoch or 0)

        def forward() -> dict[str, Tensor]:
            with self.accelerator.autocast():
                return self.example_losses(examples, epoch)

        losses = self._inside(model, forward)
        losses = {name: values[: counted(inputs)] for name, values in losses.items()}
        per_example = losses.pop("loss")
        for name, values in losses.items():
            self._loss_parts[name].append(values.detach())  # Reading them here would stall the GPU.
        loss = per_example.sum() / (num_items_in_batch or len(examples))
        return (loss, losses) if return_outputs else loss

    def _inside(self, wrapper: Any, function: Callable[[], T]) -> T:
        """DDP, FSDP and DeepSpeed see only the work that is done inside their own forward call."""
        if wrapper is self.model:
            return function()
        forward = self.model.forward

        def redirected(_: int) -> T:
            self.model.forward = forward  # `function` may call the model itself.
            return function()

        self.model.forward = redirected
        return wrapper(0)  # DDP needs an input.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """The loss's parts cover all processes, like the loss."""
        if self.model.training:
            logs |= {
                name: fmean(gather_object(torch.cat(parts).tolist()))
                for name, parts in self._loss_parts.items()
            }
            self._loss_parts.clear()
        super().log(logs, start_time)

    def map_examples(
        self,
        dataset: Dataset,
        function: Callable[[list[Example]], Sequence[T]],
        batch_size: int | None = None,
        in_step: bool = False,
    ) -> list[T]:
        """One result an example, in order and on every process, each having computed its share.

        Under FSDP the model is made whole meanwhile, unless `function` is `in_step`: it runs the same layers
        in the same order, whatever its examples.
        """
        size, count = batch_size or self.args.eval_batch_size, self.args.world_size
        share = own_share(len(dataset))
        wrapper = self.sharded if self.sharded and in_step else self.model
        was_training = self.model.training
        self.model.eval()
        results: list[T] = []
        half = torch.float16 if self.args.mixed_precision == "fp16" else torch.bfloat16
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        with (
            nullcontext() if in_step else self.whole_model(),
            torch.no_grad(),
            # Not accelerate's, which fails once the next stage's config has reset its state.
            torch.autocast(self.args.device.type, half, self.accelerator.native_amp, not self.sharded),
            tqdm(total=len(share), disable=quiet, leave=False, delay=5) as progress,
        ):
            for examples in batches(dataset.select(share), size) if share else ():
                results.extend(self._inside(wrapper, partial(function, examples)))
                progress.update(len(examples))
            # Shares differ by one example at most, and all must join in gathering the layers for it.
            if wrapper is self.sharded and ceil(len(share) / size) < ceil(len(dataset) / count / size):
                self._inside(wrapper, partial(function, next(batches(dataset, 1))))
        self.model.train(was_training)
        return gather_object(results)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "`predict` is not supported: validation keeps no logits. Call `evaluate(dataset)` for metrics, "
            "or open the saved judge with `LatentJudge` for verdicts."
        )

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        """`evaluation_loop` reads only its dataset, and shares that out among the processes itself."""
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("evaluation needs an `eval_dataset`")
        dataset = self.prepare_dataset(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        return DataLoader(dataset, self.args.eval_batch_size, collate_fn=collate)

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
        rows = self.map_examples(traced, losses, in_step=True)
        metrics = {name: fmean(row[name] for row in rows) for name in rows[0]}
        metrics |= self.validation_metrics(dataloader.dataset if self.validates_on_labels else traced)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=len(rows))
