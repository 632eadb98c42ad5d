"""The front end's side: check a latent request, and shape it for the engine.

Whatever passes here is trusted further in, where an exception would end the engine for every client.
"""

from collections.abc import Callable
from copy import copy
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from latentgrm.latent import latents_to_bytes
from latentgrm.protocol import JudgeSettings, draw_key
from vllm_patch.state import RolloutState, filler_id

_Count = Annotated[int, Field(ge=0)]
_Switch = Annotated[int, Field(ge=0, le=1)] | bool

_TOKEN_CONTROLS = (
    "allowed_token_ids",
    "bad_words",
    "logit_bias",
    "logprob_token_ids",
    "min_tokens",
    "prompt_logprob_token_ids",
    "prompt_logprobs",
    "repetition_detection",
    "structured_outputs",
    "thinking_token_budget",
    "trace_decode_token_ids",
)
"""Sampling parameters that promise something which a latent request could not keep."""
_DEFAULTS = SamplingParams()


class LatentArguments(BaseModel):
    """The `vllm_xargs`, or offline the `extra_args`, of a latent request. They are flat, as vLLM requires."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    latent: _Switch
    latent_min_steps: _Count = 0
    latent_max_steps: _Count | None = None
    latent_noise_scale: Annotated[float, Field(ge=0, le=100)] = 0.0
    latent_noise_key: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    latent_add_marker: _Switch = True
    latent_quiet: _Switch = False
    latent_prefix_ids: Annotated[list[_Count], Field(fail_fast=True)] = []
    latent_prefix_weights: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(fail_fast=True)] = []


def admit(
    stock: Callable[..., Any],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`InputProcessor.process_inputs` for a judge."""
    arguments = _read_arguments(params)
    request = stock(processor, request_id, prompt, params, *args, **kwargs)
    if arguments is None:
        return request
    if request.resumable:
        raise VLLMValidationError("A latent request cannot take its prompt as a stream.")
    model = processor.model_config
    if not hasattr(processor, "judge_settings"):  # Reading them takes longer than all the rest here.
        processor.judge_settings = JudgeSettings.from_config(model.hf_config)
    settings = processor.judge_settings
    tokens = list(request.prompt_token_ids)
    if arguments.latent_add_marker:
        tokens += _missing_suffix(tokens, settings.suffix_ids)
    state = _initial_state(arguments, settings, len(tokens), model.get_vocab_size())
    most_tokens = state.max_steps + len(settings.closing_ids) + 1
    if len(tokens) + most_tokens > model.max_model_len:
        raise VLLMValidationError(
            f"The prompt's {len(tokens):,} tokens, {state.max_steps} latent steps and the verdict "
            f"exceed max_model_len, which is {model.max_model_len:,}."
        )

    request.sampling_params = params = copy(request.sampling_params)
    key = arguments.latent_noise_key
    # vLLM numbers the seeds of `n` samples consecutively. Hashing keeps two requests' numbers apart.
    params.seed = draw_key(params.seed or 0, tuple(tokens)) if key is None else key
    params.extra_args = state.to_args()
    # The scheduler ends the request at its label. No placeholder or end marker may do so sooner.
    placeholders = _placeholders(arguments, settings)
    params.max_tokens = most_tokens - len(placeholders)
    params.stop, params.stop_token_ids, params.ignore_eos = [], [], True
    params._eos_token_id, params._stop_token_ids_set = None, frozenset()
    params.include_stop_str_in_output = True
    request.prompt_token_ids = tokens + placeholders
    return request


def _placeholders(arguments: LatentArguments, settings: JudgeSettings) -> list[int]:
    """Given latents are prefilled with the prompt, each in the place of its heaviest token."""
    ids, weights, top_k = arguments.latent_prefix_ids, arguments.latent_prefix_weights, settings.top_k
    places = (
        max(range(first, first + top_k), key=weights.__getitem__) for first in range(0, len(ids), top_k)
    )
    return [filler_id(settings) if ids[place] == settings.end_id else ids[place] for place in places]


def _read_arguments(params: Any) -> LatentArguments | None:
    if not isinstance(params, SamplingParams):
        return None
    given = params.extra_args or {}
    ours = {name: value for name, value in given.items() if str(name).lstrip("_").startswith("latent")}
    if not ours:
        return None
    try:
        arguments = LatentArguments.model_validate(ours)
    except ValidationError as error:
        causes = {str(fault["loc"][0])[:40]: fault["msg"] for fault in error.errors()[:5]}
        summary = "; ".join(f"{name}: {cause}" for name, cause in causes.items())
        raise VLLMValidationError(f"Bad latent arguments. {summary}", parameter="vllm_xargs") from None
    if not arguments.latent:
        return None
    if arguments.latent_quiet and (params.detokenize or params.logprobs is not None or params.n > 1):
        raise VLLMValidationError("latent_quiet is for LatentGRM's own requests.", parameter="vllm_xargs")
    for name in _TOKEN_CONTROLS:
        value = getattr(params, name)
        if value is not getattr(_DEFAULTS, name) and not (isinstance(value, list | dict) and not value):
            raise VLLMValidationError(f"{name} cannot be used in a latent request.", parameter=name)
    return arguments


def _missing_suffix(tokens: list[int], suffix: tuple[int, ...]) -> tuple[int, ...]:
    """What a prompt lacks of the judge's own ending. A chat template often stops short of the marker."""
    present = next((n for n in range(len(suffix), 0, -1) if tuple(tokens[-n:]) == suffix[:n]), 0)
    return suffix[present:]


def _initial_state(
    arguments: LatentArguments, settings: JudgeSettings, start: int, vocab_size: int
) -> RolloutState:
    max_steps = settings.max_steps if arguments.latent_max_steps is None else arguments.latent_max_steps
    ids, weights, top_k = arguments.latent_prefix_ids, arguments.latent_prefix_weights, settings.top_k
    if max(max_steps, arguments.latent_min_steps) > settings.max_steps:
        raise VLLMValidationError(f"This judge takes at most {settings.max_steps} steps.")
    if len(ids) != len(weights) or len(ids) % top_k or len(ids) > max_steps * top_k:
        raise VLLMValidationError(
            f"latent_prefix_ids and latent_prefix_weights need {top_k} values each for every step, "
            f"and {max_steps} steps at most."
        )
    if max(ids, default=0) >= vocab_size:
        raise VLLMValidationError(f"latent_prefix_ids must be below the vocabulary's size, {vocab_size:,}.")
    latents = latents_to_bytes(np.reshape(ids, (-1, top_k)), np.reshape(weights, (-1, top_k))) if ids else b""
    limits = arguments.latent_min_steps, max_steps, arguments.latent_noise_scale
    return RolloutState(start, *limits, bytearray(latents), bool(arguments.latent_quiet))
