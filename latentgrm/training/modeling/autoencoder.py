"""Stage 1's model: an encoder that turns each chunk of a trace into a latent, and their decoder."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from latentgrm.errors import InputError
from latentgrm.latent import Trajectory, label_logits, mix, top_k_weights, upload
from latentgrm.protocol import JudgeSettings
from latentgrm.training.dataset.examples import Example, answer_ids, chunk_sizes, joined
from latentgrm.training.judge_folder import merged
from latentgrm.training.modeling.backbones import fitted_lora
from latentgrm.training.modeling.head import cross_entropy, row_means
from latentgrm.training.modeling.packing import (
    SOFT,
    Branch,
    PackedRow,
    hidden_states,
    hidden_states_after,
    use_packed_attention,
)

WEIGHTS_NAME = "autoencoder.safetensors"


class Encoded(NamedTuple):
    latents: list[Trajectory]
    logits: Tensor  # [all slots, V]


class TraceAutoencoder(nn.Module):
    """With `peft_config`, encoder and decoder are two adapters over one set of frozen weights.

    They are separate modules that share tensors, so no adapter is ever switched: a switch between the
    forward and backward passes would corrupt checkpointed gradients.
    """

    def __init__(self, backbone: Any, settings: JudgeSettings, peft_config: PeftConfig | None = None) -> None:
        super().__init__()
        self.settings = settings
        use_packed_attention(backbone)
        backbone.requires_grad_(True)
        shared = backbone.parameters() if peft_config else ()
        self.encoder = copy.deepcopy(backbone, {id(weight): weight for weight in shared})
        self.decoder = backbone
        if peft_config:
            self.encoder, self.decoder = (
                get_peft_model(model, copy.deepcopy(fitted_lora(peft_config, model)))
                for model in (self.encoder, backbone)
            )
        # The slot's input is a vector of its own, so the judge's vocabulary stays the backbone's.
        # It starts as the mean embedding at a token's usual length: a short one would get huge gradients.
        table = backbone.get_input_embeddings().weight.detach()
        mean = table.mean(0, dtype=torch.float32)
        self.slot = nn.Parameter(mean * table.norm(dim=1).float().mean() / mean.norm())
        head = self.encoder.get_output_embeddings().weight
        if head is not self.encoder.get_input_embeddings().weight:
            head.requires_grad_(False)  # Unused: latents are projected through the decoder's head.
        self._learned = [name for name, weight in self.named_parameters() if weight.requires_grad]
        self.trains_encoder = self.trains_decoder = True

    @property
    def config(self) -> Any:
        return self.decoder.config

    def activation_checkpointing_enable(self, **kwargs: Any) -> None:
        self.encoder.activation_checkpointing_enable(**kwargs)
        self.decoder.activation_checkpointing_enable(**kwargs)

    def learned_weights(self) -> dict[str, nn.Parameter]:
        """Everything that any phase trains."""
        return {name: self.get_parameter(name) for name in self._learned}

    def choose_trained(self, *, encoder: bool, decoder: bool) -> None:
        self.trains_encoder, self.trains_decoder = encoder, decoder
        for layer in self.decoder.modules():
            if isinstance(layer, LoraLayer):  # An adapter that has yet to learn adds nothing but time.
                adds_nothing = (
                    not decoder and layer.lora_B and not any(b.weight.any() for b in layer.lora_B.values())
                )
                layer.enable_adapters(not adds_nothing)
        for name, weight in self.learned_weights().items():
            weight.requires_grad_(decoder if name.startswith("decoder.") else encoder)
        self.train(self.training)

    def train(self, mode: bool = True) -> "TraceAutoencoder":
        """A frozen half never applies dropout."""
        self.training = mode
        self.encoder.train(mode and self.trains_encoder)
        self.decoder.train(mode and self.trains_decoder)
        # Gradients pass through a frozen decoder, whose layers are checkpointed only in training mode.
        # Their parts stay as they are. The few kinds of layer that apply dropout themselves are left out.
        for layer in self.decoder.modules():
            if isinstance(layer, GradientCheckpointingLayer) and not getattr(layer, "dropout", 0):
                layer.training = mode
        return self

    def encode(self, examples: Sequence[Example], counts: Sequence[int] | None = None) -> Encoded:
        """The first `counts[i]` latents of each example, by default all. Later chunks are not read."""
        counts = counts or [len(example.boundaries) for example in examples]
        rows = [_encoder_row(example, count) for example, count in zip(examples, counts, strict=True)]
        # Checkpointing makes embeddings ask for a gradient, which would keep a frozen encoder's activations.
        with torch.set_grad_enabled(self.trains_encoder and torch.is_grad_enabled()):
            states = hidden_states(self.encoder, rows, self.slot.expand(sum(counts), -1))
        slots = torch.cat([hidden[-count:] for hidden, count in zip(states, counts, strict=True)])
        head = self.decoder.get_output_embeddings()
        logits = nn.functional.linear(
            slots, head.weight.detach(), None if head.bias is None else head.bias.detach()
        )
        # A latent led by the end marker would teach the judge to stop too early.
        end = upload(torch.tensor([self.settings.end_id]), logits.device)
        token_ids, log_weights = top_k_weights(logits.index_fill(1, end, -torch.inf), self.settings.top_k)
        parts = zip(token_ids.split(list(counts)), log_weights.exp().split(list(counts)), strict=True)
        return Encoded([Trajectory(*part) for part in parts], logits)

    def anchor_loss(self, examples: Sequence[Example], logits: Tensor) -> Tensor:
        """Cross-entropy [examples] from each slot's distribution to its chunk's tokens, over all slots."""
        sizes = chunk_sizes(examples)
        tokens = torch.tensor(list(chain.from_iterable(example.trace_ids for example in examples)))
        slots = torch.repeat_interleave(torch.tensor(sizes))
        per_token = -logits.float().log_softmax(-1)[
            upload(slots, logits.device), upload(tokens, logits.device)
        ]
        return row_means(row_means(per_token, sizes), [len(example.boundaries) for example in examples])

    def reconstruction_loss(
        self,
        examples: Sequence[Example],
        latents: Sequence[Trajectory],
        eos_id: int,
        weigh: Callable[..., Tensor | None] | None = None,
    ) -> Tensor:
        """Cross-entropy [examples] of the rest of the trace and the answer, after the given first latents."""
        targets = [
            example.trace_ids[example.boundaries[len(given) - 1] :]
            + answer_ids(example, self.settings, eos_id)
            for example, given in zip(examples, latents, strict=True)
        ]
        states = self._decode(examples, latents, [target[:-1] for target in targets])
        ending = len(answer_ids(examples[0], self.settings, eos_id))
        weights = weigh([example.trace_ids for example in examples], targets, ending) if weigh else None
        return cross_entropy(self.decoder, states, targets, weights)

    def verdict_logits(self, examples: Sequence[Example], latents: Sequence[Trajectory]) -> Tensor:
        """The decoder's label logits [examples, labels], read straight after the given latents."""
        states = self._decode(examples, latents, [self.settings.closing_ids] * len(examples))
        logits = self.decoder.get_output_embeddings()(torch.stack([hidden[-1] for hidden in states]))
        return label_logits(logits, self.settings.label_ids)

    def _decode(
        self, examples: Sequence[Example], latents: Sequence[Trajectory], endings: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        embed, every = self.decoder.get_input_embeddings(), joined(latents, self.slot.device)
        soft = mix(lambda ids: embed(ids).detach(), every.token_ids, every.weights)
        prompts = [example.prompt_ids for example in examples]
        rests = [[SOFT] * len(given) + list(ending) for given, ending in zip(latents, endings, strict=True)]
        if not self.trains_decoder:
            return hidden_states_after(self.decoder, prompts, rests, soft)
        return hidden_states(
            self.decoder, [PackedRow(p + rest) for p, rest in zip(prompts, rests, strict=True)], soft
        )

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(
            {name: weight.data for name, weight in self.learned_weights().items()}, Path(folder, WEIGHTS_NAME)
        )

    def load(self, folder: str | Path) -> None:
        saved = load_file(Path(folder, WEIGHTS_NAME))
        if saved.keys() != set(self._learned):
            raise InputError(f"{folder} was trained with another backbone or other LoRA settings.")
        self.load_state_dict(saved, strict=False)
        self.choose_trained(encoder=self.trains_encoder, decoder=self.trains_decoder)

    def into_decoder(self) -> Any:
        """The decoder as a plain model, for Stage 2. This uses the autoencoder up: export targets first."""
        decoder = self.decoder
        del self.encoder, self.decoder  # Merging writes to the weights that the encoder shares.
        decoder = merged(decoder).requires_grad_(True)
        self.settings.write_to(decoder.config)
        return decoder


def _encoder_row(example: Example, count: int) -> PackedRow:
    """The prompt and the first chunks, each with a slot. Slots take up positions, but no text sees them."""
    start, ends = len(example.prompt_ids), example.boundaries[:count]
    positions = list(range(start))
    for slots_before, (begin, end) in enumerate(pairwise([0, *ends])):
        positions.extend(range(start + begin + slots_before, start + end + slots_before))
    slots = [Branch([SOFT], start + end) for end in ends]
    return PackedRow(example.prompt_ids + example.trace_ids[: ends[-1]], slots, positions)
