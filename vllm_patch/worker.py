"""The worker's side: a model state that feeds the latents, and a sampler that makes them."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu import model_runner, model_states
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from latentgrm.errors import InputError
from latentgrm.latent import upload
from latentgrm.protocol import JudgeSettings
from vllm_patch import is_judge
from vllm_patch.state import RolloutState
from vllm_patch.table import NEVER, RolloutTable, widen
from vllm_patch.votes.groups import FEWEST_ROWS, VoteGroups
from vllm_patch.votes.layers import share_prompts

_MIX_ROWS = 512
"""Latents mixed at once. Each gathers K embeddings, in memory that vLLM's profiling run does not count."""


def init_device(stock: Callable[[Any], None], worker: Any) -> None:
    """Have the model runner take our state, whatever the architecture, when it loads the model."""
    stock(worker)
    model_runner.init_model_state = _init_model_state


def _init_model_state(vllm_config: Any, model: Any, *args: Any) -> Any:
    if not is_judge(vllm_config.model_config):
        return model_states.init_model_state(vllm_config, model, *args)
    if model_states.resolve_model_state_cls(vllm_config, model) is not DefaultModelState:
        raise InputError(f"A LatentGRM judge cannot run on {type(model).__name__}, which has its own state.")
    return LatentModelState(vllm_config, model, *args)


class LatentModelState(DefaultModelState):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        settings = JudgeSettings.from_config(self.model_config.hf_config)
        self.table = RolloutTable(settings, self.max_num_reqs, self.device)
        self.starts = np.full(self.max_num_reqs, NEVER)
        self.is_noisy = np.zeros(self.max_num_reqs, bool)
        self._arrivals: dict[int, tuple[RolloutState, int] | None] = {}
        # The model always reads this buffer, so that CUDA graphs find their input at one address.
        shape = (self.max_num_tokens, self.inputs_embeds_size)
        self._inputs = torch.zeros(shape, dtype=self.dtype, device=self.device)
        self._shares_prompts = share_prompts(self.vllm_config)
        self._prompt_keys = np.zeros(self.max_num_reqs, "S16")
        self._groups: VoteGroups | None = None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        params = new_req_data.sampling_params
        state = RolloutState.from_params(params)
        self.starts[req_index] = NEVER if state is None else state.start
        self.is_noisy[req_index] = bool(state and state.noise_scale)
        self._arrivals[req_index] = None if state is None else (state, params.seed % 2**32)
        if state is not None and self._shares_prompts:
            prompt = np.array(new_req_data.prefill_token_ids[: state.start], np.int32)
            self._prompt_keys[req_index] = hashlib.sha256(prompt.data).digest()[:16]

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self._arrivals:
            self.table.load(self._arrivals)
            self._arrivals = {}

    def prepare_attn(self, batch: Any, graphs: CUDAGraphMode, *args: Any, **kwargs: Any) -> dict[str, Any]:
        by_layer = super().prepare_attn(batch, graphs, *args, **kwargs)
        # A graph holds the grouped kernels or it does not, by its size alone.
        in_graph = graphs == CUDAGraphMode.FULL or kwargs.get("for_capture", False)
        if not (self._shares_prompts and len({id(each) for each in by_layer.values()}) == 1):
            return by_layer
        metadata = next(iter(by_layer.values()))
        decoding = int(np.cumprod(batch.num_scheduled_tokens == 1).sum())  # They come first.
        if (rows := len(metadata.seq_lens) if in_graph else decoding) < FEWEST_ROWS:
            return by_layer
        if self._groups is None:
            layer = self.vllm_config.compilation_config.static_forward_context[next(iter(by_layer))]
            self._groups = VoteGroups(self.max_num_reqs, layer.kv_cache.shape[2], self.device)
        slots = batch.idx_mapping_np[:decoding]
        keys, prompt_tokens, starts = np.zeros(rows, "S16"), np.zeros(rows, np.int64), self.starts[slots]
        keys[:decoding] = self._prompt_keys[slots]
        prompt_tokens[:decoding] = np.where(batch.num_computed_tokens_np[:decoding] >= starts, starts, 0)
        metadata.shared_prompts = self._groups.prepare(
            keys, prompt_tokens, metadata.seq_lens, metadata.block_table[: len(metadata.seq_lens)], in_graph
        )
        return by_layer

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        embed, inputs = self.model.embed_input_ids, self._inputs[: input_batch.num_tokens_after_padding]
        # A CUDA graph's padding too. Models add to their input in place, so old rows would grow to infinity.
        inputs.copy_(embed(input_batch.input_ids))
        # The host knows which rows lie past a prompt. Only the device knows where each trajectory ends.
        counts = input_batch.num_scheduled_tokens
        offsets = input_batch.num_computed_tokens_np - input_batch.query_start_loc_np[: len(counts)]
        slots = np.repeat(input_batch.idx_mapping_np, counts)
        rows = np.arange(len(slots))
        positions = rows + np.repeat(offsets, counts)
        places = np.stack([rows, slots, positions], 1)[positions >= self.starts[slots]]
        if len(places):
            for chunk in upload(torch.from_numpy(places), self.device).split(_MIX_ROWS):
                chunk_rows, chunk_slots, chunk_positions = chunk.unbind(1)
                inputs[chunk_rows] = self.table.feed(embed, chunk_slots, chunk_positions, inputs[chunk_rows])
        stock = super().prepare_inputs(input_batch, req_states)
        return stock | {"input_ids": None, "inputs_embeds": inputs}

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        stock = super().prepare_dummy_inputs(num_reqs, num_tokens)
        return stock | {"input_ids": None, "inputs_embeds": self._inputs[:num_tokens]}

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return LatentSampler(sampler, self), None


class LatentSampler:
    """vLLM's sampler for ordinary requests, and the latent step for the others."""

    def __init__(self, stock: Any, state: LatentModelState) -> None:
        self._stock, self._state = stock, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(self, logits: Tensor, batch: Any) -> SamplerOutput:
        is_latent = self._state.starts[batch.idx_mapping_np] != NEVER
        if not is_latent.any():
            return self._stock(logits, batch)
        slots, seq_lens = batch.idx_mapping, batch.seq_lens[: batch.num_reqs]
        sampling = seq_lens >= self._stock.req_states.prefill_len.gpu[slots]
        rows = self._state.table.advance(
            logits, slots, seq_lens, sampling, self._state.is_noisy[batch.idx_mapping_np].any()
        )
        tokens = rows.token_ids[:, :1].contiguous()
        logprobs = LogprobsTensors(rows.token_ids, rows.logprobs, torch.ones_like(slots))
        if is_latent.all() and not self._stock.compute_nans:
            num_sampled = sampling.to(seq_lens.dtype)
            return SamplerOutput(tokens, logprobs, None, num_sampled, torch.zeros_like(num_sampled))
        output = self._stock(logits, batch)
        if output.logprobs_tensors is not None:
            logprobs = _merge(rows.is_latent, logprobs, output.logprobs_tensors)
        tokens = torch.where(rows.is_latent[:, None], tokens, output.sampled_token_ids)
        return replace(output, sampled_token_ids=tokens, logprobs_tensors=logprobs)


def _merge(is_latent: Tensor, ours: LogprobsTensors, stock: LogprobsTensors) -> LogprobsTensors:
    """Rows of both kinds at one width. The front end cuts each to the width that its request asked for."""
    width = max(ours.logprobs.shape[1], stock.logprobs.shape[1])
    token_ids, logprobs = (
        torch.where(is_latent[:, None], widen(ours[part], width), widen(stock[part], width))
        for part in (0, 1)
    )
    ranks = torch.where(is_latent, ours.selected_token_ranks, stock.selected_token_ranks)
    return LogprobsTensors(token_ids, logprobs, ranks)
