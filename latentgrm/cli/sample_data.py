import argparse
import json

from latentgrm.data.task import generate_records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    for record in generate_records(args.count, args.seed):
        print(json.dumps(record))
