"""The backend: its options, their defaults, and the way from plans to batches."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from copy import copy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM

from latentgrm.errors import InputError, all_or_raise, attempt
from latentgrm.judging.plan import ENGINE_WINDOW, Plan, Progress, T, run_in_rounds
from latentgrm.judging.transformers_backend.batch import Batch
from latentgrm.judging.transformers_backend.batching import CPU_SCHEDULER, GPU_SCHEDULER, Budget
from latentgrm.judging.transformers_backend.decoder import Decoder, UnsharableError, evaluating
from latentgrm.judging.transformers_backend.graphs import GraphRunner
from latentgrm.judging.transformers_backend.labels import exact_labels
from latentgrm.judging.transformers_backend.rows import roll_in_rows
from latentgrm.protocol import LOCAL_CODE_ONLY, JudgeSettings

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _check_options(token_budget: int | None = None, **options: Any) -> None:
    if unknown := set(options) - {"compile", "cuda_graphs"}:
        raise InputError(
            f"the Transformers backend has no option {min(unknown)!r}. It takes token_budget, compile and "
            "cuda_graphs, and when it loads the model, dtype and device."
        )
    if token_budget is not None and (not isinstance(token_budget, int) or token_budget < 1):
        raise InputError(f"token_budget must be a positive whole number, not {token_budget!r}")


def has_experts(model: Any) -> bool:
    return any("experts" in name for name, _ in model.named_modules())


def has_per_layer_embeddings(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "hidden_size_per_layer_input", 0))


def _rope_limit(model: Any) -> int | None:
    """The length past which the model's rotary frequencies change with the longest sequence in a batch."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def triton_can_build() -> bool:
    """On first use it compiles a C extension, and many hosts have Python without its headers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    return bool(find_spec("triton")) and any(map(shutil.which, compilers)) and header.exists()


def is_fast_on_cpu(dtype: torch.dtype) -> bool:
    """Without instructions for them, 16-bit products are several times slower than float32 ones."""
    needs = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16", "fp16_arith")}
    return dtype not in needs or any(map(torch.cpu.get_capabilities().get, needs[dtype]))


def free_gpu_bytes(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _default_budget(decoder: Decoder) -> int:
    if (device := decoder.device).type == "cuda":
        room = 0.6 * free_gpu_bytes(device)
    else:
        room = max(2**30, sum(weight.nbytes for weight in decoder.model.parameters()) / 4)
    # Rounded down coarsely, so that small changes in free memory leave the batches as they were.
    tokens = max(8, int(room / decoder.bytes_per_token))
    return tokens - tokens % 2 ** (tokens.bit_length() - 3)


class TransformersBackend:
    """Runs a model as it is, even in the middle of training, and leaves it as it was.

    `token_budget` is the most tokens whose keys and values are held at once. By default they may fill
    60% of a GPU's free memory; elsewhere 1 GiB, or a quarter of the weights' size if that is more.
    """

    def __init__(
        self,
        model: Any,
        settings: JudgeSettings,
        *,
        token_budget: int | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        **unknown: Any,
    ) -> None:
        _check_options(token_budget, **unknown)
        if has_per_layer_embeddings(model.config):
            raise InputError("this model cannot read a soft embedding: each of its layers looks up token ids")
        self.model, self.settings, self.token_budget = model, settings, token_budget
        self._rope_limit = _rope_limit(model)
        self._decoder: Decoder | None = None
        try:
            self._decoder = Decoder(model, compile)
        except UnsharableError as reason:
            logger.warning("This judge's votes cannot share a cache, so it will be slow: %s.", reason)
        device = model.get_input_embeddings().weight.device
        if cuda_graphs and device.type != "cuda":
            raise InputError(f"cuda_graphs needs a GPU, and the model is on {device}")
        self._graphs = GraphRunner(device) if cuda_graphs else None
        self.scheduler = CPU_SCHEDULER if device.type == "cpu" else GPU_SCHEDULER

    @classmethod
    def load(
        cls,
        path: str,
        settings: JudgeSettings,
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> "TransformersBackend":
        """Open a checkpoint: by default on a GPU if there is one, with `best_options`, in a fast dtype."""
        _check_options(**options)
        if dtype not in (None, "auto", *_DTYPES, *_DTYPES.values()):
            raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
        try:
            device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"cannot use the device {device!r}: {error}") from None
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                path, dtype=dtype or "auto", **LOCAL_CODE_ONLY, output_loading_info=True
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot load the weights of {path}: {error}") from None
        if missing := report["missing_keys"]:  # Transformers would leave them random.
            raise InputError(f"{path} lacks {len(missing)} of its weights, such as {min(missing)}")
        if dtype is None and device.type == "cpu" and not is_fast_on_cpu(model.dtype):
            model = model.float()
        return cls(model.to(device), settings, **(cls.best_options(model) | options))

    @staticmethod
    def best_options(model: Any) -> dict[str, Any]:
        """Graphs and compilation, where they pay and can work, for a model that does nothing but judge."""
        # Routing to experts and rescaling the rotary frequencies may read tensors on the host.
        static = model.device.type == "cuda" and model._can_compile_fullgraph
        static = static and not has_experts(model) and not _rope_limit(model)
        return {"cuda_graphs": static, "compile": static and triton_can_build()}

    def with_settings(self, settings: JudgeSettings) -> "TransformersBackend":
        """On the same model, with the same options."""
        other = copy(self)
        other.settings = settings
        return other

    @property
    def window(self) -> int:
        """On a CPU, a large model would take many minutes for a window that a small one needs."""
        return (
            ENGINE_WINDOW
            if self.model.device.type != "cpu"
            else min(max(64, 2**34 // self.model.num_parameters()), 1024)
        )

    def check(self, plan: Plan[Any]) -> None:
        longest = plan.prompt_tokens + plan.max_steps + len(self.settings.closing_ids)
        if self._rope_limit and longest > self._rope_limit:
            raise InputError(
                f"a prompt and its latents may pass {self._rope_limit:,} tokens, where this model rescales "
                "its positions, so that a verdict would depend on the other pairs in its batch"
            )

    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        all_or_raise(attempt(self.check, plan) for plan in plans)
        with evaluating(self.model), exact_labels(self.model, self.settings.readout_ids):
            if self._decoder is None:
                budget = self.token_budget or self.scheduler.max_num_batched_tokens
                return run_in_rounds(plans, partial(roll_in_rows, self.model, self.settings, budget))
            with self._decoder.plugged_in():
                tokens = self.token_budget or _default_budget(self._decoder)
                return self._run(self._decoder, Budget(tokens, self.scheduler, self.settings), plans)

    def _run(self, decoder: Decoder, budget: Budget, plans: Sequence[Plan[T]]) -> list[T]:
        progress = Progress(plans)
        jobs = [
            job for index in range(len(plans)) for job in budget.jobs(progress, index, progress.start(index))
        ]
        while jobs:
            batch = Batch(decoder, budget, self._graphs, *budget.take_alike(jobs))
            jobs += batch.run(progress)
            del batch  # Before the next cache is made.
        return progress.results()
