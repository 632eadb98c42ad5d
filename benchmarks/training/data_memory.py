"""Peak resident memory and time of the `data` and direct `targets` stages, on synthetic records.

    python -m benchmarks.training.data_memory [--records 35000] [--tokens 6000]
    torchrun --standalone --nproc_per_node 2 -m benchmarks.training.data_memory

A record is random words, a quarter of them in its trace. Memory counts the pages of mapped files too.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from accelerate.utils import gather_object
from transformers import AutoTokenizer

from benchmarks.common import SMOLLM2, parser_for, peak_resident_bytes, print_table
from latentgrm.data.writing import json_line
from latentgrm.launching.launch import start_run
from latentgrm.launching.processes import on_main_process
from latentgrm.training.pipeline.judge_stages import JudgeStages
from latentgrm.training.pipeline.recipe import Recipe
from latentgrm.training.pipeline.run import opened

SHARES = {"instruction": 0.1, "rubric": 0.05, "response_a": 0.3, "response_b": 0.3, "judge": 0.25}
WIDE_SHARE = 0.6
"""Of the texts. One curly quote doubles a Python string, and OpenRubrics' take 1.6 bytes a character."""


class Reached(Exception):
    pass


class UpToTargets(JudgeStages):
    def trained(self, *args: Any) -> NoReturn:
        raise Reached


def synthetic_rows(model: str, count: int, tokens: int) -> Iterator[dict[str, str]]:
    """Words of one token each, by Zipf's law."""
    tokenizer, draws = AutoTokenizer.from_pretrained(model), np.random.default_rng(0)
    pieces = (tokenizer.decode([index]) for index in range(len(tokenizer)))
    words = np.array([piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha()], object)
    words = words[[word.isascii() for word in words]]
    for _ in range(count):
        row = {}
        for name, share in SHARES.items():
            ranks = (len(words) ** draws.random(int(share * tokens))).astype(int) - 1
            row[name] = "".join(words[ranks].tolist()).strip() + (
                "\u2019" if draws.random() < WIDE_SHARE else "."
            )
        yield row | {"judge": f"{row['judge']}\nWinner: Response A", "winner": "A"}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--records", type=int, default=35_000)
    parser.add_argument("--tokens", type=int, default=6000, help="in each record")
    parser.add_argument("--model", default=SMOLLM2, help="for its tokenizer")
    parser.add_argument("--folder", type=Path, help="to work in and keep; by default a temporary one")
    args, state = parser.parse_args(), start_run()
    folder = args.folder or Path(on_main_process(tempfile.mkdtemp))

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "records.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(map(json_line, synthetic_rows(args.model, args.records, args.tokens)))

    def measure(what: str) -> None:
        nonlocal start
        peak, now = f"{peak_resident_bytes() / 1e9:.2f}", time.perf_counter()
        rows.append([state.process_index, what, peak, f"{now - start:.0f}"])
        start = now

    on_main_process(write)
    recipe = Recipe.model_validate(
        {
            "output_dir": folder / "run",
            "model": args.model,
            "data": {"train": str(folder / "records.jsonl")},
            "chunking": {"method": "fixed", "rate": 10},
            "targets": "direct",
        }
    )
    rows: list[list[object]] = []
    start = time.perf_counter()
    with opened(UpToTargets, recipe, overwrite=False) as stages:
        measure("start")
        stages.run.before_stage = lambda name: measure("reading" if name == "data" else "data")
        stages.prepare()
        with suppress(Reached):
            stages.run_stages()
        measure("targets")
    rows = gather_object(rows)
    on_main_process(lambda: print_table(["Process", "After", "Peak so far, GB", "Seconds"], rows))
    if not args.folder:
        on_main_process(lambda: shutil.rmtree(folder))


if __name__ == "__main__":
    main()
