"""Keywords for a judge: those about voting, and those for its backend."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from latentgrm.protocol import JudgeOptions


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of `JudgeOptions`, and the rest."""
    rest = dict(keywords)
    return {field.name: rest.pop(field.name) for field in fields(JudgeOptions) if field.name in rest}, rest
