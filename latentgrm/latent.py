"""The latent step and the trajectory it leaves. Training, both backends and the vLLM plugin share it.

Shapes: V is the vocabulary, K the tokens kept per step, N the steps, H the hidden size, L the labels.
Nothing here reads a tensor's value on the host, so a step can be captured in a CUDA graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MASK32 = 0xFFFFFFFF
_BLOCK = 64


@dataclass(frozen=True)
class Trajectory:
    """A rollout's latents: at each step, K token ids and their float32 weights, which sum to one."""

    token_ids: Tensor  # [N, K]
    weights: Tensor  # [N, K]

    def __len__(self) -> int:
        return self.token_ids.shape[0]

    def __getitem__(self, steps: slice) -> "Trajectory":
        return Trajectory(self.token_ids[steps], self.weights[steps])

    @classmethod
    def from_lists(cls, token_ids: list[list[int]], weights: list[list[float]], top_k: int) -> "Trajectory":
        return cls(
            torch.tensor(token_ids, dtype=torch.long).view(len(token_ids), top_k),
            torch.tensor(weights, dtype=torch.float32).view(len(weights), top_k),
        )


def latents_to_bytes(token_ids: Any, weights: Any) -> bytes:
    """Arrays [N, K] as bytes, of which each step has the same number, so that steps join and cut as bytes."""
    return np.hstack(
        [np.asarray(token_ids, np.int32), np.asarray(weights, np.float32).view(np.int32)]
    ).tobytes()


def packed_step_bytes(top_k: int) -> int:
    return 8 * top_k


def latents_from_bytes(packed: bytes | bytearray, top_k: int) -> Trajectory:
    steps = np.frombuffer(packed, np.int32).reshape(-1, 2, top_k)
    token_ids, weights = steps[:, 0].astype(np.int64), steps[:, 1].view(np.float32).copy()
    return Trajectory(torch.from_numpy(token_ids), torch.from_numpy(weights))


class Step(NamedTuple):
    token_ids: Tensor  # [..., K], likeliest first
    weights: Tensor  # [..., K]
    wants_to_stop: Tensor  # [...]


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    if device.type != "cuda" or values.is_cuda:
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


def _scramble(bits: Tensor) -> Tensor:
    # The multiplier has 27 bits, so no product overflows int64.
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _MASK32
    return bits ^ (bits >> 16)


def gumbel_noise(keys: Tensor, steps: Tensor, token_ids: Tensor) -> Tensor:
    """Standard Gumbel noise [..., K] from keys [...], steps [...] and token ids [..., K], with no state.

    It follows the token, not its rank, so two near-equal logits that trade places keep their noise.
    """
    stream = _scramble((_scramble(keys.long()) + steps) & _MASK32)
    bits = _scramble(stream[..., None] ^ _scramble(token_ids.long() + 1))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def top_k_weights(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The K likeliest ids and the float32 log-softmax over them alone, both [..., K]."""
    if logits.shape[-1] % _BLOCK or logits.shape[-1] < 4 * top_k * _BLOCK:
        top_logits, token_ids = logits.topk(top_k, dim=-1)
        return token_ids, top_logits.float().log_softmax(-1)
    # They lie in the K blocks with the highest maxima. Finding those reads the logits once.
    blocks = logits.detach().unflatten(-1, (-1, _BLOCK)).amax(-1).topk(top_k, sorted=False).indices
    candidates = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(-2)
    top_logits, places = logits.gather(-1, candidates).topk(top_k, dim=-1)
    return candidates.gather(-1, places), top_logits.float().log_softmax(-1)


def perturb(log_weights: Tensor, token_ids: Tensor, keys: Tensor, steps: Tensor, scales: Tensor) -> Tensor:
    """Weights [..., K] after Gumbel noise. `keys`, `steps` and `scales` are [...]."""
    return (log_weights + scales[..., None] * gumbel_noise(keys, steps, token_ids)).softmax(-1)


def latent_step(
    logits: Tensor,
    keys: Tensor,
    steps: Tensor,
    noise_scales: Tensor | None,
    *,
    top_k: int,
    end_id: int,
    explicit: bool = False,
) -> Step:
    """Choose the next latent from logits [..., V]. Scales that are all 0 may be None, which saves the draw.

    A latent judge stops when the end marker leads before noise. An explicit judge is the case where the
    heaviest token takes all the weight, which is top-K sampling; it stops when it samples the marker.
    """
    token_ids, log_weights = top_k_weights(logits, top_k)
    weights = (
        log_weights.softmax(-1)
        if noise_scales is None
        else perturb(log_weights, token_ids, keys, steps, noise_scales)
    )
    if not explicit:
        return Step(token_ids, weights, token_ids[..., 0] == end_id)
    sampled = weights.argmax(-1, keepdim=True)
    one_hot = torch.zeros_like(weights).scatter(-1, sampled, 1.0)
    return Step(token_ids, one_hot, token_ids.gather(-1, sampled)[..., 0] == end_id)


def should_stop(wants_to_stop: Tensor, steps: Tensor, min_steps: Tensor, max_steps: Tensor) -> Tensor:
    """Whether a rollout that holds `steps` latents is closed now, in place of taking another."""
    return (wants_to_stop & (steps >= min_steps)) | (steps >= max_steps)


def mix(embed: Callable[[Tensor], Tensor], token_ids: Tensor, weights: Tensor) -> Tensor:
    """The soft embedding [..., H]: the tokens' input embeddings, weighted and summed in float32."""
    embeddings = embed(token_ids.flatten()).unflatten(0, token_ids.shape)  # [..., K, H]
    return (embeddings.float() * weights[..., None]).sum(-2).to(embeddings.dtype)


def label_logits(logits: Tensor, label_ids: Sequence[int]) -> Tensor:
    """The labels' float32 logits [..., L], less the last label's, from those after the closing tokens."""
    chosen = torch.stack([logits[..., label] for label in label_ids], -1).float()
    return chosen - chosen[..., -1:]
