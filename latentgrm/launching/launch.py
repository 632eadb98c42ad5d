"""How the processes were launched, and what each launcher cannot do."""

import logging
import os
from datetime import timedelta
from typing import Any

import datasets
import huggingface_hub
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DistributedType, compare_versions, is_deepspeed_available, parse_flag_from_env

from latentgrm.errors import InputError

_LONGEST_WAIT = timedelta(hours=1)
"""In a collective, which then counts as hung. Waiting for `on_main_process` is not one."""
_OLDEST_DEEPSPEED = "0.20.4"
"""The one that was tested. It keeps rotary frequencies in float32, which not every release did."""
_ELEMENTWISE_OPTIMISERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_REFUSED_FLAGS = {
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor and context parallelism are not supported",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported",
}
_REFUSED_FSDP_FLAGS = {
    "FSDP_OFFLOAD_PARAMS": "set `fsdp_offload_params: false`",
    # Transformers would leave the weights of all processes but the first empty.
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "set `fsdp_cpu_ram_efficient_loading: false`",
}


def uses_fsdp() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")


def uses_deepspeed() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")


def start_run() -> PartialState:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # Stock TRL trainers would report to the Hub.
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    _check_launcher()
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)
    if uses_deepspeed() and state.distributed_type != DistributedType.DEEPSPEED:
        raise InputError("accelerate runs DeepSpeed on GPUs only. On CPUs, launch with DDP or FSDP2.")
    if not state.is_main_process:
        logging.getLogger("latentgrm").setLevel(logging.ERROR)
    return state


def check_config(args: Any) -> None:
    """Refuse a trainer's config that would fail, or train wrongly, as the processes were launched."""
    _check_launcher()
    if args.fsdp or args.parallelism_config:
        raise InputError("choose FSDP2 with `accelerate launch --config_file`, not in the trainer's config")
    if zero := args.deepspeed_plugin:
        if zero.zero_stage != 2:
            raise InputError(
                f"ZeRO-{zero.zero_stage} is not supported: use ZeRO-2, or FSDP2 to shard weights"
            )
        ours = {
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": args.max_grad_norm,
        }
        for name, value in ours.items():
            if (theirs := zero.deepspeed_config.get(name, 0)) not in ("auto", value):
                raise InputError(
                    f"DeepSpeed's `{name}` is {theirs} and the trainer's {value}: set it to auto"
                )
    if (zero or uses_fsdp()) and args.optim not in _ELEMENTWISE_OPTIMISERS:
        raise InputError(
            f"sharded training needs one of these as `optim`: {', '.join(_ELEMENTWISE_OPTIMISERS)}"
        )
    if uses_fsdp() and (args.fp16 or args.auto_find_batch_size or args.torch_compile):
        raise InputError("FSDP2 does not go with `fp16`, `auto_find_batch_size` or `torch_compile`")


def _check_launcher() -> None:
    for flag, fault in _REFUSED_FLAGS.items():
        if parse_flag_from_env(flag):
            raise InputError(f"{fault}. Launch with DDP, FSDP2 or ZeRO-2.")
    if uses_deepspeed() and not (
        is_deepspeed_available() and compare_versions("deepspeed", ">=", _OLDEST_DEEPSPEED)
    ):
        raise InputError(f"DeepSpeed is missing or too old: `pip install 'deepspeed>={_OLDEST_DEEPSPEED}'`.")
    if uses_fsdp():
        fixes = [fix for flag, fix in _REFUSED_FSDP_FLAGS.items() if parse_flag_from_env(flag)]
        fixes += ["set `fsdp_version: 2`"] if os.environ.get("FSDP_VERSION", "2") != "2" else []
        if fixes:
            raise InputError(f"In accelerate's FSDP config, {' and '.join(fixes)}.")
