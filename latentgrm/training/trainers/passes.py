"""Cut an optimiser step into forward passes by their tokens, so that few of them need checkpointing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from latentgrm.judging.transformers_backend.backend import TransformersBackend, free_gpu_bytes
from latentgrm.judging.transformers_backend.decoder import compiled, layers_of
from latentgrm.launching.cluster_trainer import ClusterTrainer
from latentgrm.training.dataset.examples import Example
from latentgrm.training.modeling.packing import Branch, PackedRow, hidden_states

_PROBE_TOKENS = (128, 384)
_SHARE = 0.8
"""Of the free memory. The rest is for the head, the backward pass and fragmentation."""
_MOST_TOKENS = 32768
"""A longer pass is no faster."""


class PassTrainer(ClusterTrainer):
    """A batch holds `examples`, of which only the first `count` teach anything."""

    args: Any
    maybe_activation_offload_context: Any
    _budget: int | None = None

    def example_tokens(self, example: Example) -> int:
        """The tokens whose activations the backward pass needs."""
        return len(example.prompt_ids) + len(example.trace_ids) + 2 * len(example.boundaries)

    @property
    def learning_model(self) -> Any:
        return self.model

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # PEFT copies each adapter's input to float32, for autocast to copy it back and keep it for backward.
        with disable_input_dtype_casting(self.model, active=self.accelerator.native_amp):
            self._layers, is_whole = layers_of(self.model), not (self.sharded or self.is_deepspeed_enabled)
            # Sharded processes must all make the same passes.
            self._budget = (
                (self._budget or self.args.max_pass_tokens or self._fit_budget()) if is_whole else None
            )
            if (compiles := self.args.compile_layers) is None:
                compiles = is_whole and TransformersBackend.best_options(self.learning_model)["compile"]
            # A layer's parts, and not the layer: the compiler cannot see through its checkpointing.
            self._to_compile = [part for layer in self._layers for part in layer.children() if compiles]
            super()._run_epoch(*args, **kwargs)

    def _fit_budget(self) -> int | None:
        if self.args.device.type != "cuda":
            return None
        self.model.train()
        with self.accelerator.autocast():
            learned = sum(weight.nbytes for weight in self.model.parameters() if weight.requires_grad)
            return tokens_that_fit(self.learning_model, learned)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> Any:
        """The step's batches, and their mean number of examples a process, as DDP averages gradients."""
        samples, progress = list(islice(epoch_iterator, num_batches)), self.accelerator.gradient_state
        # To give every process a whole last batch, accelerate repeats the epoch's first examples.
        if self.args.world_size > 1 and progress.end_of_dataloader and progress.remainder > 0:
            size = progress.active_dataloader.total_batch_size // self.args.world_size
            samples[-1]["count"] = max(0, progress.remainder - size * self.args.process_index)
        count = float(sum(map(counted, samples)))
        if self.args.world_size > 1:
            count = self.accelerator.reduce(torch.tensor(count, device=device), "mean").item()
        if not (self._budget and samples):
            return samples, count
        # `Trainer` counts batches, so their number stays, and the last takes the whole step.
        examples = [each for sample in samples for each in sample["examples"][: counted(sample)]]
        passes = fill_passes(list(map(self.example_tokens, examples)), self._budget)
        batches = [{"examples": [examples[index] for index in indices]} for indices in passes]
        return [*[{"passes": []}] * (len(samples) - 1), {"passes": batches or samples[-1:]}], count

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        total, passes = torch.zeros((), device=self.args.device), inputs.get("passes", [inputs])
        if not passes:
            return total
        if len(passes) > 1:
            model.train()
        with compiled(self._to_compile):
            for batch in passes[:-1]:
                with (
                    self.accelerator.no_sync(model),
                    self._checkpointing(batch),
                    self.maybe_activation_offload_context,
                ):
                    loss = self.compute_loss(model, batch, num_items_in_batch=num_items_in_batch)
                    self.accelerator.backward(loss)
                total += loss.detach()
            self._loss_sum = self._loss_sum + total
            with self._checkpointing(passes[-1]):
                return total + super().training_step(model, passes[-1], num_items_in_batch)

    def _checkpointing(self, batch: dict[str, Any]) -> AbstractContextManager:
        fits = self._budget and sum(map(self.example_tokens, batch["examples"])) <= self._budget
        return without_checkpointing(self._layers if fits else ())


def counted(batch: dict[str, Any]) -> int:
    return batch.get("count", len(batch["examples"]))


def fill_passes(tokens: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, longest first, each in the first pass that has room. One over the budget comes alone."""
    passes: list[list[int]] = []
    for index in sorted(range(len(tokens)), key=lambda index: -tokens[index]):
        fitting = (each for each in passes if sum(tokens[other] for other in (*each, index)) <= budget)
        if (chosen := next(fitting, None)) is None:
            passes.append(chosen := [])
        chosen.append(index)
    return passes


def tokens_that_fit(model: Any, learned_bytes: int) -> int:
    """How many tokens' activations the GPU has room for, beside the gradients and two moments to come."""
    device = model.get_input_embeddings().weight.device

    def kept_bytes(count: int) -> int:
        row = PackedRow([0] * (count - 1), [Branch([0], 1)])
        before = torch.cuda.memory_allocated(device)
        states = hidden_states(model, [row], torch.zeros(0, device=device, requires_grad=True))
        return torch.cuda.memory_allocated(device) - before + states[0].nbytes

    few, many = _PROBE_TOKENS
    with without_checkpointing(layers_of(model)), torch.random.fork_rng([device]):
        kept_bytes(few)  # Autocast's copies of the weights, and the kernels' workspaces, come once.
        each = (kept_bytes(many) - kept_bytes(few)) / (many - few)
        room = _SHARE * (free_gpu_bytes(device) - 3 * learned_bytes)
    return max(1, min(_MOST_TOKENS, int(room / each)))


@contextmanager
def without_checkpointing(layers: Sequence[Any]) -> Iterator[None]:
    checkpointed = [layer for layer in layers if layer.gradient_checkpointing]
    try:
        for layer in checkpointed:
            layer.gradient_checkpointing = False
        yield
    finally:
        for layer in checkpointed:
            layer.gradient_checkpointing = True
