"""Time each command that reads rows, on one row and on many.

    python -m benchmarks.commands runs/demo

Figures are CPU time on one thread. Each command has a fresh process, so its first row includes start-up.
"""

import json
import os
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import parser_for, peak_resident_bytes, print_table, timed
from latentgrm import cli
from latentgrm.data.task import generate_records
from latentgrm.speed.processes import in_new_process

COMMANDS = {
    "chunk rows.jsonl --tokenizer {run}/judge --processes 1": 1000,
    "judge {run}/judge rows.jsonl": 2000,
    "grade {run}/judge rows.jsonl --columns response=response_a,response_b=,judge=,winner=": 2000,
    "explain {run} rows.jsonl": 24,
    "probe {run}/judge rows.jsonl": 16,
    "evaluate {run}/judge --data rows.jsonl": 48,
    "select rows.jsonl --method majority": 2000,
}
"""Each with the rows of its large input."""


def run_command(words: list[str], count: int) -> float:
    with TemporaryDirectory() as folder, chdir(folder):
        with Path("rows.jsonl").open("w") as file:
            for number, row in enumerate(generate_records(count, seed=8191)):
                row["instruction"] += f" {number}"  # So that no prompt repeats.
                candidates = [row["response_a"], row["response_b"]] * 4
                print(json.dumps(row | {"candidates": candidates}), file=file)
        with redirect_stdout(log := StringIO()), redirect_stderr(log):
            status, seconds = timed(lambda: cli.main([*words, "-o", "out.jsonl"]))
    if status:
        raise RuntimeError(f"latentgrm {words[0]} failed:\n{log.getvalue()[-3000:]}")
    return seconds


def time_command(line: str, run: Path) -> tuple[object, ...]:
    words, count = [word.format(run=run) for word in line.split()], COMMANDS[line]
    run_command(words, 1)
    first, peak = time.process_time(), peak_resident_bytes() >> 20
    one, many = run_command(words, 1), run_command(words, count)
    return words[0], f"{first:.2f}", peak, count, f"{1000 * (many - one) / (count - 1):.2f}"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run", type=Path, help="the demo's run folder")
    run = parser.parse_args().run.resolve()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "HF_HUB_OFFLINE"):
        os.environ[name] = "1"
    os.environ.update(TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
    print_table(
        ("Command", "First row, with start-up, s", "Peak MB", "Rows", "Each further row, ms"),
        (in_new_process(time_command, line, run) for line in COMMANDS),
    )


if __name__ == "__main__":
    main()
