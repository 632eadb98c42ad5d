"""The engine core's side: keep each rollout's latents, key the prefix cache by them, and end at the label."""

import hashlib
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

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
        self._step_output: Any = None
        self._step_rows: dict[str, int] = {}

    def add_request(self, request: Request) -> None:
        request.rollout = state = RolloutState.from_params(request.sampling_params)
        if state is not None and request._block_hasher is not None:
            request._block_hasher = _hash_latents(request._block_hasher, state, self.hash_block_size)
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
        self._step_output = model_runner_output
        self._step_rows = {request_id: row for row, request_id in enumerate(model_runner_output.req_ids)}
        return super().update_from_output(scheduler_output, model_runner_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        """Called only for tokens that vLLM accepts. Under async scheduling, it drops some."""
        state: RolloutState | None = request.rollout
        if state is None:
            return super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
        state.closed = state.closed or new_token_ids[0] == self._settings.end_id
        if not state.closed:
            rows, row = self._step_output.logprobs, self._step_rows[request.request_id]
            columns = slice(1, 1 + self._settings.top_k)
            state.token_ids.append(rows.logprob_token_ids[row, columns].tolist())
            state.weights.append(np.exp(rows.logprobs[row, columns]).astype(np.float32).tolist())
        new_token_ids, stopped = super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
        if request.num_tokens > state.start + len(state.token_ids) + len(self._settings.closing_ids):
            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return new_token_ids, stopped


class AsyncLatentScheduler(LatentScheduler, AsyncScheduler):
    pass


def _hash_latents(
    stock: Callable[[Request], list[bytes]], state: RolloutState, block_size: int
) -> Callable[[Request], list[bytes]]:
    """A block hasher under which a block that holds latents is reused only for the very same latents."""

    def hash_new_blocks(request: Request) -> list[bytes]:
        # One block at a time, because vLLM chains each hash to the last one in `block_hashes`.
        while hashes := stock(request):
            first = len(request.block_hashes) * block_size - state.start
            steps = slice(max(first, 0), first + block_size)
            latents = repr((first, state.token_ids[steps], state.weights[steps])).encode()
            request.block_hashes.append(hashlib.sha256(hashes[0] + latents).digest())
        return []

    return hash_new_blocks
