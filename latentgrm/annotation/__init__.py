"""From preference pairs to training records: a teacher writes the rubrics and the traces."""

from typing import TYPE_CHECKING, Any

from latentgrm.annotation.options import AnnotationOptions

if TYPE_CHECKING:
    from latentgrm.annotation.job import annotate

__all__ = ["AnnotationOptions", "annotate"]


def __getattr__(name: str) -> Any:
    """`latentgrm --help` reads the options, and should load no more."""
    if name != "annotate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from latentgrm.annotation.job import annotate

    return annotate
