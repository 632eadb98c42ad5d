"""What the engine knows of one latent request, as it travels from front end to scheduler to worker."""

from dataclasses import dataclass
from typing import Any

from latentgrm.protocol import JudgeSettings

STATE_KEY = "_latent_state"
"""Where it rides in `SamplingParams.extra_args`. Admission refuses a request that sets this itself."""


def filler_id(settings: JudgeSettings) -> int:
    """A latent's placeholder is its heaviest token, or this one where that would be the end marker."""
    return next(
        token for token in (*settings.suffix_ids[-1:], *settings.label_ids) if token != settings.end_id
    )


@dataclass
class RolloutState:
    start: int
    """The position of the first latent. The noise key is the request's seed, which differs by sample."""
    min_steps: int
    max_steps: int
    noise_scale: float
    latents: bytearray
    """The steps so far, from `latents_to_bytes`."""
    is_quiet: bool = False
    """Whether the request has one output, which carries the whole rollout."""
    ended: bool | None = None
    """Once the end marker has followed those steps: whether the judge wanted it there."""

    def to_args(self) -> dict[str, Any]:
        return {STATE_KEY: vars(self) | {"latents": bytes(self.latents)}}

    @classmethod
    def from_params(cls, params: Any) -> "RolloutState | None":
        """None for an ordinary request."""
        if params is None or not params.extra_args or STATE_KEY not in params.extra_args:
            return None
        fields = params.extra_args[STATE_KEY]
        # The samples of one request share their parameters, and must not share their latents.
        return cls(**fields | {"latents": bytearray(fields["latents"])})
