"""For tests only: what the official vLLM wheel needs in order to run on a CPU. See `../../env.sh`.

The scheduler, the model runner and the models are vLLM's own. Three variables bring more of it in:

STANDINS_TRITON=1   its bookkeeping kernels, in Triton's slow interpreter
STANDINS_ASYNC=1    async scheduling, which it otherwise turns off on a CPU
STANDINS_COMPILE=1  tracing by torch.compile
"""

import os

_CACHE_TOKENS, _CACHE_BYTES = 2**15, 2**30


def register():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms.cpu import CpuPlatform

    create_config, check_config = EngineArgs.create_engine_config, CpuPlatform.check_and_update_config

    def create_with_defaults(args, *more, **keywords):
        args.enforce_eager = not os.environ.get("STANDINS_COMPILE")
        args.kernel_config.enable_jit_warmup = False
        args.compilation_config.custom_ops = ["none"]
        args.dtype = "float32" if args.dtype == "auto" else args.dtype
        args.block_size = args.block_size or 32
        return create_config(args, *more, **keywords)

    def check_with_defaults(config):
        check_config(config)
        config.scheduler_config.async_scheduling = bool(os.environ.get("STANDINS_ASYNC"))
        if (model := config.model_config) is not None and config.cache_config.kv_cache_memory_bytes is None:
            heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
            token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
            config.cache_config.kv_cache_memory_bytes = min(_CACHE_TOKENS * token_bytes, _CACHE_BYTES)

    EngineArgs.create_engine_config = create_with_defaults
    CpuPlatform.check_and_update_config = staticmethod(check_with_defaults)
    CpuPlatform.register_triton_kernel_overrides = staticmethod(_install_kernels)


def _install_kernels():
    """Runs in each worker before it starts."""
    import vllm
    import vllm.v1.worker.cpu.shm  # It adapts the GPU runner to the CPU, and must be imported before it.
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.worker.gpu.sample import sampler

    from vllm_cpu_standins import attention, bookkeeping

    attention.install()
    # The interpreter cannot run the Triton version.
    sampler.apply_top_k_top_p = lambda logits, k, p, **_: apply_top_k_top_p_pytorch(logits, k, p)
    # The stand-ins follow the private signatures of the pinned version.
    if vllm.__version_tuple__[:2] == (0, 35) and not os.environ.get("STANDINS_TRITON"):
        bookkeeping.install()
