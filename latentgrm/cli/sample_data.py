"""`latentgrm sample-data`"""

import argparse

from latentgrm.cli.output import add_output_argument, write_rows
from latentgrm.data.records import parse_pair
from latentgrm.data.task import generate_records, probe_columns
from latentgrm.protocol import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=100, help="how many records (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same records")
    parser.add_argument("--edits", action="store_true", help="add the columns that `latentgrm probe` reads")
    add_output_argument(parser)


def run(args: argparse.Namespace) -> None:
    if args.count < 1:
        raise InputError(f"--count must be at least 1, not {args.count}")
    rows = generate_records(args.count, args.seed)
    write_rows((row | probe_columns(parse_pair(row)) for row in rows) if args.edits else rows, args.output)
