"""The engine core's side: keep each rollout's latents, key the prefix cache by them, and end at the label."""

import hashlib
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from latentgrm.judging.vllm_backend.requests import QuietOutput
from latentgrm.latent import latents_to_bytes, packed_step_bytes
from latentgrm.protocol import JudgeSettings
from vllm_patch.config import check_engine
from vllm_patch.state import RolloutState


class LatentScheduler(Scheduler):
    """A rollout's state hangs on its request, so it is freed with it however the request ends."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "LatentScheduler":
        # vLLM settles on async scheduling only after the plugin has had to name this class.
        return object.__new__(AsyncLatentScheduler if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_engine(vllm_config)  # Again, for the settings that vLLM derives from others.
        super().__init__(vllm_config, *args, **kwargs)
        self._settings = JudgeSettings.from_config(vllm_config.model_config.hf_config)
        self._end_id, self._step_bytes = self._settings.end_id, packed_step_bytes(self._settings.top_k)
        self._finished: dict[str, dict[str, Any]] = {}
        self._step_rows: dict[str, int] = {}

    def add_request(self, request: Request) -> None:
        request.rollout = state = RolloutState.from_params(request.sampling_params)
        if state is not None and request._block_hasher is not None:
            request._block_hasher = _hash_latents(
                request._block_hasher, state, self.hash_block_size, self._step_bytes
            )
            del request.block_hashes[state.start // self.hash_block_size :]
            request.update_block_hashes()
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        # A worker forgets a preempted request. It comes back as a new one, with its latents so far.
        for new in output.scheduled_new_reqs:
            request = self.requests[new.req_id]
            if request.rollout is not None and request.num_output_tokens:
                new.sampling_params = copy(new.sampling_params)
                new.sampling_params.extra_args = request.rollout.to_args()
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Whatever can be is done once for the step: vLLM is bound by the work for each request."""
        self._step_rows = {request_id: row for row, request_id in enumerate(model_runner_output.req_ids)}
        if (rows := model_runner_output.logprobs) is not None:
            columns, self._step_logprobs = slice(1, 1 + self._settings.top_k), rows.logprobs
            self._step_latents = latents_to_bytes(
                rows.logprob_token_ids[:, columns], np.exp(rows.logprobs[:, columns])
            )
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        if self._finished:
            for output in (output for each in by_client.values() for output in each.outputs):
                output.kv_transfer_params = self._finished.pop(output.request_id, output.kv_transfer_params)
        return by_client

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        """Called only for tokens that vLLM accepts. Under async scheduling, it drops some."""
        state: RolloutState | None = request.rollout
        if state is not None and state.ended is None:
            row, size = self._step_rows[request.request_id], self._step_bytes
            if new_token_ids[0] != self._end_id:
                state.latents += self._step_latents[row * size : (row + 1) * size]
            else:
                state.ended = bool(self._step_logprobs[row, 0] == 0)
                # Knowing where the label will stand, async scheduling takes no step past it.
                request.max_tokens = request.num_output_tokens + len(self._settings.closing_ids) + 1
        new_token_ids, stopped = super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
        if state is None:
            return new_token_ids, stopped
        if not stopped:
            return [] if state.is_quiet else new_token_ids, False
        request.status = RequestStatus.FINISHED_STOPPED
        if not state.is_quiet:
            return new_token_ids, True
        readout = self._step_logprobs[self._step_rows[request.request_id], 1:].tolist()
        self._finished[request.request_id] = QuietOutput(
            bytes(state.latents), bool(state.ended), readout
        )._asdict()
        return list(request.output_token_ids), True


class AsyncLatentScheduler(LatentScheduler, AsyncScheduler):
    pass


def _hash_latents(
    stock: Callable[[Request], list[bytes]], state: RolloutState, block_size: int, step_bytes: int
) -> Callable[[Request], list[bytes]]:
    """A block hasher under which a block that holds latents is reused only for the very same latents."""

    def hash_new_blocks(request: Request) -> list[bytes]:
        # One block at a time, because vLLM chains each hash to the last one in `block_hashes`.
        while hashes := stock(request):
            first = len(request.block_hashes) * block_size - state.start
            latents = state.latents[max(first, 0) * step_bytes : (first + block_size) * step_bytes]
            request.block_hashes.append(hashlib.sha256(hashes[0] + b"%d:" % first + latents).digest())
        return []

    return hash_new_blocks
