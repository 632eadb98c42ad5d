"""`latentgrm bench`"""

import argparse
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from latentgrm.cli.arguments import (
    add_backend_arguments,
    add_input_arguments,
    add_output_argument,
    judge_spec,
)
from latentgrm.data.files import Row, read_rows
from latentgrm.data.output import open_output, rows_that
from latentgrm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a judge's folder, its hub id, or a server's URL")
    add_input_arguments(parser, otherwise="the held-out pairs of the judge's run, or else generated ones")
    add_output_argument(parser)
    parser.add_argument("--plot", metavar="FILE", default="bench.png", help="default: %(default)s")
    parser.add_argument("--pairs", type=int, metavar="N", help="default: as many as a steady figure needs")
    parser.add_argument("--repeats", type=int, metavar="N", default=3, help="default: %(default)s")
    parser.add_argument(
        "--methods", nargs="+", metavar="NAME", help="only these, by their names in the results"
    )
    parser.add_argument(
        "--explicit-tokens",
        type=int,
        metavar="N",
        help="what the explicit judge writes (default: each row's trace, or 8.8 tokens for each latent)",
    )
    add_backend_arguments(parser)


def run(args: argparse.Namespace) -> None:
    for name in ("pairs", "repeats", "explicit_tokens"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    from latentgrm.evaluation.report.plot import check_plot_path
    from latentgrm.speed.bench import MOST_PAIRS, Bench
    from latentgrm.speed.methods import LATENT, TITLES
    from latentgrm.speed.report import plot_speeds, print_speeds

    if unknown := set(args.methods or ()) - set(TITLES):
        raise InputError(f"there is no method {min(unknown)!r}; there are {', '.join(TITLES)}")
    check_plot_path(args.plot)
    source, rows = _rows(args, len(LATENT) * args.pairs if args.pairs else MOST_PAIRS)
    bench = Bench(
        judge_spec(args), rows, args.methods or tuple(TITLES), args.pairs, args.explicit_tokens, args.repeats
    )
    is_speed = rows_that(lambda row: row.keys() >= {"method", "pairs_per_second"})
    with open_output(args.output, is_speed, args.file, args.model) as write:
        speeds = bench.run()
        for speed in speeds:
            write(asdict(speed))
    print_speeds(speeds, title := f"{args.model}, on {speeds[0].pairs:,} pairs of {source}")
    plot_speeds(speeds, title, args.plot)


def _rows(args: argparse.Namespace, most: int) -> tuple[str, list[Row]]:
    """Where they come from, and the first rows."""
    from latentgrm.data.task import generate_records

    held_out = (Path(args.model).parent / "data" / name for name in ("test.jsonl", "validation.jsonl"))
    if file := args.file or next(
        (str(path) for path in held_out if Path(args.model).is_dir() and path.is_file()), None
    ):
        return file, list(islice(read_rows(file, args.columns, args.split, args.revision), most))
    rows = enumerate(generate_records(most, seed=1), 1)
    return "the generated task", [Row(row, f"generated row {number} (give a FILE)") for number, row in rows]
