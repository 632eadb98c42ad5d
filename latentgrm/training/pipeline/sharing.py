"""A judge or an interpreter that is open on every process, each of which does its share of a call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from latentgrm.interpretation.explaining.interpreter import Interpreter
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.plan import Plan, T
from latentgrm.launching.processes import in_shares, together


class SharedBackend:
    """All processes must make the same calls with the same plans, and all get every result."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def check(self, plan: Plan[Any]) -> None:
        self.own.check(plan)

    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        return in_shares(self.own.run, plans)


def open_shared(kind: type[LatentJudge | Interpreter], folder: Path) -> Any:
    """All processes call it, and each loads the weights onto its own device."""
    with together():
        opened: Any = kind.from_pretrained(folder, device=PartialState().device)
    opened.source.backend = SharedBackend(opened.source.backend)
    return opened
