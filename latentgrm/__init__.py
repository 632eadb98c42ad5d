"""LLM judges that reason in latent space."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentgrm.judging.judge import LatentJudge as LatentJudge
    from latentgrm.protocol import InputError as InputError
    from latentgrm.protocol import JudgeOptions as JudgeOptions
    from latentgrm.protocol import Pair as Pair
    from latentgrm.protocol import Verdict as Verdict

# Imported on first use: `latentgrm --help` must not load torch, nor judging load TRL.
_HOMES = {
    "InputError": "protocol",
    "JudgeOptions": "protocol",
    "LatentJudge": "judging.judge",
    "Pair": "protocol",
    "Verdict": "protocol",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'latentgrm' has no attribute {name!r}")
    return getattr(import_module(f"latentgrm.{_HOMES[name]}"), name)
