"""The vLLM plugin. It edits none of vLLM's files, and acts only on a model that is a LatentGRM judge.

A latent request passes through `admission` in the front end, `scheduler` in the engine core, and `worker`
on each device, where `votes` share the reading of their prompt. `routes` adds
`/v1/judge`, `/v1/grade` and the like to the server.
"""

from collections.abc import Callable
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any

from latentgrm.protocol import CONFIG_KEY

SUPPORTED_VERSIONS = ((0, 35), (0, 36))
INTERPRETER_VARIABLE, INTERPRETER_DEVICE_VARIABLE = "LATENTGRM_INTERPRETER", "LATENTGRM_INTERPRETER_DEVICE"
"""How `latentgrm serve` names an interpreter to the plugin, which can add no flags to vLLM's."""


def is_judge(model_config: Any) -> bool:
    return (
        model_config is not None
        and model_config.runner_type == "generate"
        and getattr(model_config.hf_config, CONFIG_KEY, None) is not None
    )


@cache
def register() -> None:
    """The entry point that every vLLM process calls. The rest of the plugin is imported for a judge only."""
    import vllm
    from vllm.config import VllmConfig

    _hook(VllmConfig, "try_verify_and_update_config", "vllm_patch.config:configure")
    # Other versions may lack these methods. There, `configure` refuses a judge, and other models run as ever.
    if vllm.__version_tuple__[:2] in SUPPORTED_VERSIONS:
        from vllm.v1.engine.input_processor import InputProcessor
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        _hook(InputProcessor, "process_inputs", "vllm_patch.admission:admit")
        _hook(WorkerWrapperBase, "init_device", "vllm_patch.worker:init_device")


def _hook(owner: type, method: str, handler: str) -> None:
    """For a judge, `owner.method(*args)` becomes `handler(stock_method, self, *args)`."""
    stock = getattr(owner, method)
    load: Callable[[], Any] = cache(lambda: resolve_name(handler))

    @wraps(stock)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_judge(getattr(self, "vllm_config", self).model_config):
            return load()(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    setattr(owner, method, hooked)
