"""Open a judge on the backend that was asked for, importing only that one."""

from typing import Any

from latentgrm.judging.judge import VerdictSource
from latentgrm.protocol import InputError, JudgeSettings


def read_settings(model: str, revision: str | None = None) -> JudgeSettings:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{model} is not a judge's folder, hub id or URL: {error}") from None
    return JudgeSettings.from_config(config)


def open_source(model: str, backend: str, backend_options: dict[str, Any]) -> VerdictSource:
    if model.startswith(("http://", "https://")):
        from latentgrm.judging.http import HttpSource

        return HttpSource(model, **backend_options)
    if backend not in ("transformers", "vllm"):
        raise InputError(f"backend must be 'transformers' or 'vllm', not {backend!r}")

    from transformers import AutoTokenizer

    from latentgrm.data.prompt import PromptEncoder
    from latentgrm.judging.local import LocalSource

    settings = read_settings(model)
    encoder = PromptEncoder(AutoTokenizer.from_pretrained(model, trust_remote_code=False), settings)
    if backend == "vllm":
        from latentgrm.judging.vllm_backend import VllmBackend

        return LocalSource(encoder, VllmBackend.load(model, settings, **backend_options))
    from latentgrm.judging.transformers_backend import TransformersBackend

    return LocalSource(encoder, TransformersBackend.load(model, settings, **backend_options))
