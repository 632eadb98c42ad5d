"""The arguments that the commands share."""

import argparse
import json
from collections.abc import Iterable
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from latentgrm.errors import InputError
from latentgrm.protocol import JudgeOptions

if TYPE_CHECKING:
    from latentgrm.judging.spec import JudgeSpec

T = TypeVar("T")
DTYPES = ["auto", "float32", "bfloat16", "float16"]


def add_input_arguments(parser: argparse.ArgumentParser, otherwise: str = "") -> None:
    """`file`, `columns`, `split` and `revision`, for `read_rows`. With `otherwise`, the file is optional."""
    kinds = "JSON Lines, JSON, CSV, TSV, Parquet, a hub id, or -" + (otherwise and f" (default: {otherwise})")
    parser.add_argument("file", metavar="FILE", nargs="?" if otherwise else None, help=kinds)
    parser.add_argument(
        "--columns",
        metavar="OURS=YOURS,...",
        help="your columns and labels, as in instruction=question,winner=label,A=1,B=2",
    )
    parser.add_argument("--split", help="the split of a hub dataset (default: train)")
    parser.add_argument("--revision", help="the revision of a hub dataset")


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help="write to this .jsonl or .jsonl.gz file")


def add_row_arguments(parser: argparse.ArgumentParser) -> None:
    """The fields of `JobOptions`."""
    add_input_arguments(parser)
    add_output_argument(parser)
    parser.add_argument("--strict", action="store_true", help="do nothing if any row is bad")
    parser.add_argument("--window", type=int, metavar="N", help="rows between two writes")
    parser.epilog = "With -o, the same command resumes a run that was stopped, and retries its bad rows."


def add_rubric_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rubric", metavar="TEXT", help="for the rows that have none")


def add_judge_arguments(parser: argparse.ArgumentParser, with_votes: bool = True) -> None:
    """The options that `judge_spec` reads, beside `model`."""
    parser.add_argument(
        "--rubric-model",
        metavar="MODEL",
        help="writes missing rubrics: a folder, a hub id[@REVISION] or URL[#NAME]",
    )
    parser.add_argument(
        "--rubric-template",
        metavar="FILE",
        type=_template_in,
        help="the rubric model's prompt, with {instruction} in it (default: our own)",
    )
    if with_votes:
        _add_voting_arguments(parser)
    thinking = parser.add_argument_group("reading and thinking")
    thinking.add_argument("--max-steps", type=int, metavar="N", help="lower the judge's cap on latent steps")
    thinking.add_argument(
        "--no-early-stop", dest="early_stop", action="store_false", help="run every rollout to its end"
    )
    thinking.add_argument("--truncate", action="store_true", help="shorten over-long rows, and mark them")
    thinking.add_argument(
        "--keep-reasoning", action="store_true", help="also judge responses' <think> blocks"
    )
    add_backend_arguments(parser)


def _add_voting_arguments(parser: argparse.ArgumentParser) -> None:
    voting = parser.add_argument_group("voting")
    voting.add_argument(
        "--protocol",
        choices=["adaptive", "paper"],
        default=JudgeOptions.protocol,
        help="adaptive (default): more steps, orders and votes for close pairs; paper: a noisy majority",
    )
    voting.add_argument(
        "--votes",
        type=int,
        metavar="N",
        default=JudgeOptions.votes,
        help="the most rollouts in each order (default: %(default)s)",
    )
    voting.add_argument(
        "--both-orders",
        action=argparse.BooleanOptionalAction,
        help="an early exit needs the second order to agree, so that ties show (default: only in select)",
    )
    voting.add_argument("--seed", type=int, default=JudgeOptions.seed, help="of the votes' noise")


def _template_in(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    backend = parser.add_argument_group("backend")
    add_backend_choice(backend)
    backend.add_argument("--dtype", choices=DTYPES)
    backend.add_argument("--device", help="for Transformers and the rubric model: cpu, cuda, cuda:1, ...")


def add_backend_choice(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--backend", choices=["transformers", "vllm"], default="transformers")
    group.add_argument(
        "--backend-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="passed to the backend, as in tensor_parallel_size=2; may be repeated",
    )


def judge_spec(args: argparse.Namespace) -> "JudgeSpec":
    """From `model` and the options above. Those that a command does not offer keep their defaults."""
    from latentgrm.judging.spec import JudgeSpec

    voting = fill(JudgeOptions, args)
    return fill(JudgeSpec, args, options=voting, backend_options=key_values(args.backend_option))


def fill(kind: type[T], args: argparse.Namespace, **others: Any) -> T:
    """A dataclass from the arguments that are named as its fields."""
    names = signature(kind).parameters
    return kind(**{name: value for name, value in vars(args).items() if name in names} | others)


def key_values(entries: Iterable[str]) -> dict[str, Any]:
    """The entries of `--backend-option`. A value is read as JSON if it can be."""
    options = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if not (key and equals):
            raise InputError(f"--backend-option takes KEY=VALUE, not {entry!r}")
        try:
            options[key.replace("-", "_")] = json.loads(
                value.lower() if value in ("True", "False") else value
            )
        except ValueError:
            options[key.replace("-", "_")] = value
    return options
