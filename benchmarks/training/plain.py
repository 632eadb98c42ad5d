"""Training as the paper runs it: two models, padded batches, a dense mask, and logits at every position."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from latentgrm.latent import mix, top_k_weights
from latentgrm.protocol import JudgeSettings
from latentgrm.training.dataset.examples import Example, answer_ids

_SLOT, _IGNORED = -1, -100


class PlainStage1(nn.Module):
    """A frozen half has no adapter, as if an earlier one had been merged."""

    def __init__(
        self, backbone: Any, settings: JudgeSettings, lora: LoraConfig, phase: str, checkpointing: bool
    ):
        super().__init__()
        self.settings, self.phase = settings, phase
        backbone.requires_grad_(False)
        encoder, decoder = copy.deepcopy(backbone), backbone
        if checkpointing:
            encoder.activation_checkpointing_enable()
            decoder.activation_checkpointing_enable()
        self.encoder = encoder if phase == "decoder" else get_peft_model(encoder, copy.deepcopy(lora))
        self.decoder = decoder if phase == "encoder" else get_peft_model(decoder, copy.deepcopy(lora))
        self.slot = nn.Parameter(
            torch.zeros(backbone.config.hidden_size, device=backbone.device), phase != "decoder"
        )

    def loss(self, examples: list[Example], frontier: Callable[[Example], int], eos_id: int) -> Tensor:
        with torch.set_grad_enabled(self.phase != "decoder"):
            latents = self._latents(examples)
        embed, device = self.decoder.get_input_embeddings(), self.slot.device
        inputs, labels = [], []
        for example, own in zip(examples, latents, strict=True):
            count = frontier(example)
            rest = example.trace_ids[example.boundaries[count - 1] :] + answer_ids(
                example, self.settings, eos_id
            )
            prompt, suffix = (torch.tensor(ids, device=device) for ids in (example.prompt_ids, rest))
            inputs.append(torch.cat([embed(prompt), own[:count], embed(suffix)]))
            labels.append(nn.functional.pad(suffix, (len(prompt) + count, 0), value=_IGNORED))
        # Padding is on the right, so the causal kernel needs no mask.
        logits = self.decoder(inputs_embeds=pad_sequence(inputs, batch_first=True), use_cache=False).logits
        targets = pad_sequence(labels, batch_first=True, padding_value=_IGNORED).roll(-1, 1)
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
        )
        return (losses.view_as(targets).sum(1) / (targets != _IGNORED).sum(1)).mean()

    def _latents(self, examples: list[Example]) -> tuple[Tensor, ...]:
        rows = []
        for example in examples:
            chunks = (
                [*example.trace_ids[start:end], _SLOT] for start, end in pairwise([0, *example.boundaries])
            )
            rows.append(torch.tensor(example.prompt_ids + [token for chunk in chunks for token in chunk]))
        ids = pad_sequence(rows, batch_first=True).to(self.slot.device)
        is_slot, places = ids == _SLOT, torch.arange(ids.shape[1], device=ids.device)
        visible = (places <= places[:, None]) & (~is_slot[:, None] | (places == places[:, None]))
        inputs = self.encoder.get_input_embeddings()(ids.clamp(min=0))
        inputs = torch.where(is_slot[..., None], self.slot.to(inputs.dtype), inputs)
        hidden = self.encoder.get_decoder()(
            inputs_embeds=inputs, attention_mask=visible[:, None], use_cache=False
        )[0]
        logits = self.decoder.get_output_embeddings()(hidden[is_slot])
        logits = logits.index_fill(1, ids.new_tensor([self.settings.end_id]), -torch.inf)
        token_ids, log_weights = top_k_weights(logits, self.settings.top_k)
        latents = mix(self.decoder.get_input_embeddings(), token_ids, log_weights.exp())
        return latents.split([len(example.boundaries) for example in examples])


class PlainStage2(nn.Module):
    def __init__(self, backbone: Any, settings: JudgeSettings, lora: LoraConfig, checkpointing: bool):
        super().__init__()
        if checkpointing:
            backbone.activation_checkpointing_enable()
        self.settings, self.decoder = settings, get_peft_model(backbone, copy.deepcopy(lora))

    def loss(self, examples: list[Example], frontier: Callable[[Example], int], eos_id: int) -> Tensor:
        (example,), embed, device = examples, self.decoder.get_input_embeddings(), self.decoder.device
        token_ids, weights = (each.to(device) for each in vars(example.latents).values())
        weights = nn.functional.gumbel_softmax(weights.log())
        prompt, answer = (
            torch.tensor(ids, device=device)
            for ids in (example.prompt_ids, answer_ids(example, self.settings, eos_id))
        )
        inputs = torch.cat([embed(prompt), mix(embed, token_ids, weights), embed(answer[:-1])])
        logits = (
            self.decoder(inputs_embeds=inputs[None], use_cache=False).logits[0, len(prompt) - 1 :].float()
        )
        predicted = logits[: len(weights)].log_softmax(-1).gather(1, token_ids)
        divergence = (torch.xlogy(weights, weights) - weights * predicted).sum(-1).mean()
        return divergence + nn.functional.cross_entropy(logits[len(weights) :], answer)
