"""Put `attend_in_groups` into the layers that run on FlashAttention 3."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode

from latentgrm.errors import InputError
from vllm_patch.votes.groups import attend_in_groups


def share_prompts(config: Any) -> bool:
    """Whether it was asked for. Attention of another kind than the plain one is refused."""
    if not (isinstance(config.additional_config, dict) and config.additional_config.get("share_votes")):
        return False
    layers = config.compilation_config.static_forward_context.values()
    impls = [layer.impl for layer in layers if hasattr(layer, "impl")]
    is_plain = all(
        type(impl).__name__ == "FlashAttentionImpl"
        and (impl.vllm_flash_attn_version, impl.sliding_window, impl.dcp_world_size) == (3, (-1, -1), 1)
        and impl.kv_cache_dtype in ("auto", "bfloat16", "float16")
        and impl.sinks is None
        for impl in impls
    )
    graphs_prefill = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    # Micro-batches would share one set of buffers.
    if (
        not (impls and is_plain)
        or graphs_prefill
        or envs.VLLM_BATCH_INVARIANT
        or config.parallel_config.use_ubatching
    ):
        raise InputError(
            "share_votes needs FlashAttention 3, a 16-bit cache and no sliding window, and goes with neither "
            "batch invariance, micro-batches nor full CUDA graphs of prefills."
        )
    for impl in impls:
        impl.forward = partial(_forward, impl, impl.forward)
    return True


def _forward(
    impl: Any,
    stock: Any,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: Any,
    **outputs: Any,
) -> Tensor:
    if getattr(batch, "shared_prompts", None) is None or outputs.get("output_scale") is not None:
        return stock(layer, query, key, value, cache, batch, **outputs)
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    keys, values = map(
        flash_attn.canonicalize_singleton_dim_strides, cache.transpose(1, 2).split(impl.head_size, -1)
    )
    options = {"softmax_scale": impl.scale, "softcap": impl.logits_soft_cap, "fa_version": 3}
    flash = partial(flash_attn.flash_attn_varlen_func, k=keys, v=values, **options)
    attend_in_groups(flash, merge_attn_states, query, outputs["output"], batch)
    return outputs["output"]
