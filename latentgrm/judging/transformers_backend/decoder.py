"""A Transformers model, borrowed: its own layers run, with our attention plugged in."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from latentgrm.judging.transformers_backend.attention import ForwardPass

_NAME = "latentgrm"
# cuDNN is left out: it builds a kernel for each new shape.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]
_current = threading.local()


class UnsharableError(Exception):
    """The model mixes tokens in a way that the shared cache does not reproduce."""


class _CacheFilled(Exception):
    """Leaves the model once its last layer's keys and values are stored."""


@torch.library.custom_op("latentgrm::attend", mutates_args=())
def _opaque_attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """Hides the cache from the compiler, so that one compiled layer serves every depth and batch shape."""
    return _current.attend(query, key, value, scale, window).contiguous()


@_opaque_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    position_ids: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if extras.get("softcap") or any(isinstance(each, Tensor) for each in (attention_mask, *extras.values())):
        raise UnsharableError("its attention scores are capped or biased")
    # Under autocast, norms return float32 queries and keys.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    attend = _opaque_attend if torch.compiler.is_compiling() else _current.attend
    return attend(query, key, value, scaling or query.shape[2] ** -0.5, sliding_window)[None], None


AttentionInterface.register(_NAME, _attention)


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@cache
def _compiled_forward(module_class: Any) -> Callable[..., Any]:
    return torch.compile(module_class.forward, dynamic=True)


@contextmanager
def compiled(modules: Iterable[Any]) -> Iterator[None]:
    """Modules of one class share their compiled code. One with a `forward` of its own is left as it is."""
    plain = [module for module in modules if "forward" not in vars(module)]
    try:
        for module in plain:
            vars(module)["forward"] = MethodType(_compiled_forward(module.__class__), module)
        # Each stage, and each half of Stage 1, is another variant of the same code.
        with torch._dynamo.config.patch(recompile_limit=32) if plain else nullcontext():
            yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout, checkpointing or gradients. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
        # Weights that autocast converted without gradients must not be reused by a training step.
        torch.clear_autocast_cache()


class Decoder:
    """Raises `UnsharableError` for a model that it would run wrongly."""

    def __init__(self, model: Any, compile: bool) -> None:
        self.model, self.embed = model, model.get_input_embeddings()
        self.config = config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"}:
            raise UnsharableError("some of its layers are not plain attention")
        if not model.is_backend_compatible():
            raise UnsharableError("its attention cannot be replaced")
        if len({weight.device for weight in model.parameters()}) > 1:
            raise UnsharableError("it is spread over several devices")
        self._to_compile: list[Any] = []
        token_bytes, windows = [], []

        def measure(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            token_bytes.append(key[0].nbytes + value[0].nbytes)
            windows.append(window)
            return query.new_zeros(*query.shape[:2], value.shape[2])

        with evaluating(model), self.plugged_in():
            positions = torch.arange(2, device=self.device)
            inputs = self.embed(positions)
            inputs[0] = torch.nan  # With attention silenced, it must not reach the next token.
            if self._call(inputs, positions, measure)[1].isnan().any():
                raise UnsharableError("it carries a state from token to token")
        self.num_layers, self.bytes_per_token = len(token_bytes), sum(token_bytes)
        slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
        if not token_bytes or (slides and not any(windows)):
            raise UnsharableError("it does not describe its attention to a replacement")
        if compile:
            self._to_compile = layers_of(model)

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @contextmanager
    def plugged_in(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(SDPA_KERNELS))
            stack.callback(setattr, self.config, "_attn_implementation", self.config._attn_implementation)
            self.config._attn_implementation = _NAME
            stack.enter_context(compiled(self._to_compile))
            yield

    def prefill(self, inputs: Tensor, positions: Tensor, forward_pass: ForwardPass) -> None:
        """Fill the cache from inputs [N, hidden], skipping all that only their outputs would need."""
        with suppress(_CacheFilled):
            self._call(inputs, positions, self._through(forward_pass, last_layer=self.num_layers - 1))

    def logits(self, inputs: Tensor, positions: Tensor, forward_pass: ForwardPass) -> Tensor:
        return self._call(inputs, positions, self._through(forward_pass, last_layer=None))

    def _through(self, forward_pass: ForwardPass, last_layer: int | None) -> _Attend:
        layers = iter(range(self.num_layers))

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            forward_pass.store(layer := next(layers), key, value)
            if layer == last_layer:
                raise _CacheFilled
            return forward_pass.attend(layer, query, scale, window)

        return attend

    def _call(self, inputs: Tensor, positions: Tensor, attend: _Attend) -> Tensor:
        # Copies, because a compiled layer is compiled again for an input that is a view.
        inputs, positions = inputs[None].clone(), positions[None].clone()
        _current.attend = attend
        try:
            return self.model(inputs_embeds=inputs, position_ids=positions, use_cache=False).logits[0]
        finally:
            del _current.attend
