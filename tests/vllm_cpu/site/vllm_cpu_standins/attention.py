"""Paged attention in plain torch. A cache is [blocks, heads, block size, head size]."""

import torch
from torch.nn.functional import scaled_dot_product_attention

_DECODE_TOKENS = 2**13
"""Cached tokens gathered at once for requests that each add one token."""


def install():
    from vllm.v1.attention.backend import MultipleOf
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, ops

    # Blocks of 16 are the default on a GPU. Only the real CPU kernels need 32.
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(16)])
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attend


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    (rows,) = torch.where(slot_mapping >= 0)
    block_size = key_cache.shape[2]
    blocks, offsets = slot_mapping[rows] // block_size, slot_mapping[rows] % block_size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"] and not options["softcap"] and options["alibi_slopes"] is None
    counts, window = query_start_loc.diff(), options["sliding_window"]
    decoding = torch.where(counts == 1)[0].split(max(1, _DECODE_TOKENS // int(seq_lens.max())))
    for group in filter(len, (*decoding, *torch.where(counts > 1)[0].split(1))):
        count, lengths = int(counts[group[0]]), seq_lens[group]
        blocks = block_table[group, : -(-int(lengths.max()) // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(1, 2).flatten(2, 3) for cache in (key_cache, value_cache))
        rows = query_start_loc[group, None] + torch.arange(count)
        # [requests, queries, keys]: how far behind each query each key lies.
        behind = (lengths[:, None] - count + torch.arange(count))[..., None] - torch.arange(keys.shape[2])
        visible = (behind >= 0) & (behind < window) if window > 0 else behind >= 0
        output[rows] = scaled_dot_product_attention(
            query[rows].transpose(1, 2),
            keys,
            values,
            visible[:, None],
            scale=options["scale"],
            enable_gqa=True,
        ).transpose(1, 2)
