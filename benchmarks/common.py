"""Arguments, clocks, processes and tables. It imports no torch, so that start-up can be timed."""

import argparse
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Work, Clock = Callable[[], Any], Callable[[], float]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def timed(work: Work, clock: Clock = time.process_time) -> tuple[Any, float]:
    start = clock()
    return work(), clock() - start


def peak_resident_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, each row as soon as it is measured."""
    print(f"| {' | '.join(headings)} |\n| --- |" + " ---: |" * (len(headings) - 1))
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
