"""`latentgrm select`"""

import argparse
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentgrm.cli.row_job import Result, RowJob, add_row_arguments
from latentgrm.cli.select_methods import add_method_arguments, method_digest, method_options, open_method
from latentgrm.protocol import InputError

if TYPE_CHECKING:
    from latentgrm.consensus import Group

_CANDIDATES_OF_A_ROW = 64
"""A row with more counts as several, so that a batch's memory is bounded."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_row_arguments(parser)
    add_method_arguments(parser)


def run(args: argparse.Namespace) -> None:
    _Selecting(args).run()


class _Selecting(RowJob["Group"]):
    done, window = "scored", 256
    output_fields = ("index", "scores", "selected", "details")

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        method_options(args)
        self.scored = self.unchosen = 0

    def parse(self, fields: Result) -> "Group":
        from latentgrm.consensus import Group

        args = self.args
        group = Group.from_row(fields, args.rubric)
        if (args.model or args.chat_judge or args.rater) and not group.prompt.strip():
            raise InputError(
                "missing prompt, which a judge needs. Name your column with `--columns prompt=NAME`"
            )
        return group

    def extras(self, fields: Result) -> Result:
        return self.renamed(
            {name: value for name, value in fields.items() if name not in ("candidates", "logprobs")}
        )

    def identify(self) -> dict[str, str]:
        return {"another method or other options": method_digest(self.args)}

    def load(self) -> None:
        self.method = open_method(self.args)

    def check(self, task: "Group") -> None:
        """A method refuses a row only as it scores it."""

    def size(self, task: "Group") -> int:
        return max(1, len(task.candidates) // _CANDIDATES_OF_A_ROW)

    def answer(self, tasks: list["Group"]) -> list[Result | InputError]:
        """Halving finds the rows that the method refuses."""
        from latentgrm.consensus import Group

        try:
            selections = self.method.select_many(tasks)
        except InputError as error:
            self.method.select_many(
                [Group(["-", "+"], "-", "-", [0, 0])]
            )  # If this fails too, no row is at fault.
            half = len(tasks) // 2
            return self.answer(tasks[:half]) + self.answer(tasks[half:]) if half else [error]
        return [
            {
                "index": made.index,
                "scores": made.scores,
                "selected": None if made.index is None else group.candidates[made.index],
                "details": made.details,
            }
            for group, made in zip(tasks, selections, strict=True)
        ]

    def count(self, task: "Group", result: Mapping[str, Any], location: str) -> None:
        self.scored += 1
        self.unchosen += result["index"] is None

    def finish(self) -> None:
        if self.unchosen:
            rows = f"{self.unchosen:,} of {self.scored:,} rows"
            print(f"No choice in {rows}: no answer was found, or rcs abstained.", file=sys.stderr)
