"""`latentgrm judge`"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

from latentgrm.cli.output import (
    Faults,
    add_input_arguments,
    add_output_argument,
    key_values,
    refuse_overwrite,
)
from latentgrm.protocol import InputError, JudgeOptions

if TYPE_CHECKING:
    from latentgrm.judging.jobs import Item, Spool
    from latentgrm.judging.judge import LatentJudge

# Pairs in a batch, and batches under way. A server merges many small requests, and each is saved as it ends.
_PACE = {"transformers": (64, 1), "vllm": (512, 1), "server": (4, 32)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a judge's folder, its hub id, or a server's URL")
    add_input_arguments(parser)
    add_output_argument(parser)
    parser.add_argument("--strict", action="store_true", help="judge nothing if any row is bad")
    parser.add_argument("--window", type=int, metavar="N", help="pairs judged between two writes")
    parser.add_argument("--trajectories", action="store_true", help="also save the thoughts, for `explain`")
    add_judge_arguments(parser)
    parser.epilog = "With -o, the same command resumes a run that was stopped, and retries its bad rows."


def add_judge_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `load_judge` reads, beside `model`."""
    parser.add_argument(
        "--rubric-model",
        metavar="MODEL",
        help="writes missing rubrics: a folder, a hub id or URL[#NAME] (default: the judge's recorded one)",
    )
    voting = parser.add_argument_group("voting")
    voting.add_argument(
        "--protocol",
        choices=["adaptive", "paper"],
        default=JudgeOptions.protocol,
        help="adaptive (default): both orders, more thought for close pairs; paper: a majority in one order",
    )
    voting.add_argument(
        "--votes",
        type=int,
        metavar="N",
        default=JudgeOptions.votes,
        help="the most rollouts in each order (default: %(default)s)",
    )
    voting.add_argument("--seed", type=int, default=JudgeOptions.seed, help="of the votes' noise")
    voting.add_argument("--max-steps", type=int, metavar="N", help="lower the judge's cap on latent steps")
    voting.add_argument(
        "--no-early-stop", dest="early_stop", action="store_false", help="run every vote to its end"
    )
    voting.add_argument("--truncate", action="store_true", help="shorten over-long pairs, and mark them")
    voting.add_argument("--keep-reasoning", action="store_true", help="also judge responses' <think> blocks")
    backend = parser.add_argument_group("backend")
    backend.add_argument("--backend", choices=["transformers", "vllm"], default="transformers")
    backend.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"])
    backend.add_argument("--device", help="for Transformers: cpu, cuda, cuda:1, ...")
    backend.add_argument(
        "--backend-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="passed to the backend, as in tensor_parallel_size=2; may be repeated",
    )


def judge_options(args: argparse.Namespace) -> JudgeOptions:
    names = {field.name for field in fields(JudgeOptions)}
    return JudgeOptions(**{name: value for name, value in vars(args).items() if name in names})


def backend_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in ("dtype", "device") if (value := getattr(args, name))}
    return options | key_values(args.backend_option)


def load_judge(args: argparse.Namespace) -> "LatentJudge":
    from latentgrm.judging.judge import LatentJudge
    from latentgrm.judging.loading import open_source

    options = backend_options(args)
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for results, whatever a backend logs.
            source = open_source(args.model, args.backend, options)
        return LatentJudge(source, judge_options(args), args.rubric_model, args.device)
    except TypeError as error:
        if unknown := [key for key in options if f"'{key}'" in str(error)]:
            raise InputError(f"this backend has no option {unknown[0]!r}") from None
        raise


def run(args: argparse.Namespace) -> None:
    from latentgrm.data.files import read_rows
    from latentgrm.judging.jobs import Item, spooled

    settings = _settings_digest(args)
    if args.window is not None and args.window < 1:
        raise InputError(f"--window must be at least 1, not {args.window}")
    if args.output:
        refuse_overwrite(args.output, [args.file])
    faults = Faults()
    rows = read_rows(args.file, args.columns, args.split, args.revision)
    with spooled(_reported((Item.from_row(*row) for row in enumerate(rows)), faults)) as items:
        _stop_early(faults, len(items), args.strict)
        _judge_and_write(items, settings, faults, args)
    faults.raise_if_any(len(items), "Their output lines hold an `error`; every other row is judged.")


def _judge_and_write(items: "Spool[Item]", settings: str, faults: Faults, args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from latentgrm.cli.resume import Fingerprint, open_results
    from latentgrm.judging.identity import judge_identity
    from latentgrm.judging.jobs import SOUND_PAIR, Tally, check_items, judge_items, short_digest, spooled

    # Only a server's answer tells which judge it runs. A local judge is loaded if there is work for it.
    server: Any = load_judge(args) if "://" in args.model else None
    if server:
        server.compare_many([SOUND_PAIR])
    served = server and server.source.identity
    identity, options = served or judge_identity(args.model), judge_options(args)
    job = {"another judge": short_digest(identity), "other options": settings}

    def fingerprint(item: "Item") -> Fingerprint:
        writer = args.rubric_model if item.pair and not item.pair.rubric else None
        return {**job, "other input": item.digest(), "another --rubric-model": short_digest(writer)}

    total, tally, finished = len(items), Tally(), bytearray(len(items))
    written: dict[int, str] = {}
    with ExitStack() as stack:
        results = stack.enter_context(open_results(args.output))
        for index, result in results.finished_rows(map(fingerprint, items)):
            if result["truncated"] and not args.truncate:
                raise InputError(f"{args.output} was made with --truncate. Give that option again")
            finished[index] = True
            if "rubric" in result:
                written[index] = sys.intern(result["rubric"])
            tally.add(result)
        done = sum(finished)
        pending: Iterable[Item] = (item for item in items if not finished[item.index])
        if done + faults.count < total:
            judge = server or load_judge(args)
            for item in items if written else ():
                if item.pair and item.index in written:
                    judge.rubrics.remember(item.pair.instruction, written[item.index])
            checked = stack.enter_context(spooled(_reported(check_items(judge, pending), faults)))
            _stop_early(faults, total, args.strict)
            batch_size, workers = _PACE["server" if server else args.backend]
            pending = _reported(judge_items(judge, checked, args.window or batch_size, workers), faults)
        for item in tqdm(pending, total=total, initial=done, unit="pair", smoothing=0, disable=done == total):
            if server and server.source.identity != served:
                raise ConnectionError(f"{args.model} came back with another judge")
            result = item.result(identity, options)
            results.write(item.index, result, fingerprint(item))
            tally.add(result)
    print(tally, file=sys.stderr)


def _settings_digest(args: argparse.Namespace) -> str:
    """Of what decides a verdict. Memory limits and devices may change between runs, and so may `truncate`."""
    from latentgrm.judging.jobs import short_digest

    backend = backend_options(args)
    numerics = [args.backend, backend.get("dtype", "auto"), backend.get("quantization")]
    return short_digest([asdict(replace(judge_options(args), truncate=False)), numerics])


def _reported(items: Iterable["Item"], faults: Faults) -> Iterator["Item"]:
    for item in items:
        if item.error:
            faults.add(item.location, item.error)
        yield item


def _stop_early(faults: Faults, total: int, strict: bool) -> None:
    if strict or faults.count == total:
        faults.raise_if_any(total, "Nothing was judged.")
