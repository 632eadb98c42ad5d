"""`latentgrm probe`"""

import argparse
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from latentgrm.cli.judge import backend_options, judge_options, load_judge
from latentgrm.cli.output import Faults, add_input_arguments, add_output_argument, refuse_overwrite
from latentgrm.protocol import InputError

if TYPE_CHECKING:
    from latentgrm.data.files import Row
    from latentgrm.interpretation.edits import Case
    from latentgrm.judging.judge import LatentJudge

_WINDOWS = {"transformers": 8, "vllm": 64}
_OUTPUT_FIELDS = {
    *("log_odds", "cap_hits", "shifts", "left_out_by", "without", "deciding_criterion"),
    *("error", "fingerprint"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a judge's folder or hub id")
    add_input_arguments(parser)
    add_output_argument(parser)
    parser.add_argument(
        "--no-leave-one-out",
        dest="leave_one_out",
        action="store_false",
        help="do not judge each pair again without each of its criteria",
    )
    parser.add_argument("--window", type=int, metavar="N", help="pairs probed between two writes")
    parser.add_argument("--keep-reasoning", action="store_true", help="also judge responses' <think> blocks")
    parser.add_argument("--max-steps", type=int, metavar="N", help="lower the judge's cap on latent steps")
    parser.add_argument("--backend", choices=list(_WINDOWS), default="transformers")
    parser.add_argument(
        "--backend-option", action="append", default=[], metavar="KEY=VALUE", help="as in judge"
    )
    parser.add_argument("--device", help="for Transformers: cpu, cuda, cuda:1, ...")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"])
    parser.set_defaults(rubric_model=None)  # An edit is to a rubric that the row gives.
    parser.epilog = (
        "An edit is given in the columns criterion (its number), paraphrase, edit and favours (A or B). "
        "With -o, the same command resumes a run that was stopped."
    )


def run(args: argparse.Namespace) -> None:
    from latentgrm.data.files import read_rows
    from latentgrm.interpretation.edits import parse_case

    if "://" in args.model:
        raise InputError("a server does not replay thoughts: name the judge's folder")
    if args.window is not None and args.window < 1:
        raise InputError(f"--window must be at least 1, not {args.window}")
    if args.output:
        refuse_overwrite(args.output, [args.file])
    rows, faults = list(read_rows(args.file, args.columns, args.split, args.revision)), Faults()
    cases = [row.parse(parse_case) for row in rows]
    for row, case in zip(rows, cases, strict=True):
        if isinstance(case, InputError):
            faults.add(row.location, case)
    if faults.count == len(rows):
        faults.raise_if_any(len(rows), "Nothing was probed.")
    _probe_and_write(rows, cases, faults, args)
    faults.raise_if_any(len(rows), "Their output lines hold an `error`; every other row is probed.")


def _probe_and_write(
    rows: list["Row"], cases: list["Case | InputError"], faults: Faults, args: argparse.Namespace
) -> None:
    from tqdm import tqdm

    from latentgrm.cli.resume import open_results
    from latentgrm.interpretation.probe import check_case, check_judge
    from latentgrm.interpretation.probe_summary import ProbeSummary
    from latentgrm.judging.identity import judge_identity
    from latentgrm.judging.jobs import short_digest

    backend = backend_options(args)
    numerics = [args.backend, backend.get("dtype", "auto"), backend.get("quantization")]
    job = {
        "another judge": short_digest(judge_identity(args.model)),
        "other options": short_digest([asdict(judge_options(args)), args.leave_one_out, numerics]),
    }
    fingerprints = [job | {"other input": short_digest(row.fields)} for row in rows]
    with open_results(args.output) as results:
        finished = dict(results.finished_rows(fingerprints))
        if pending := {index: case for index, case in enumerate(cases) if index not in finished}:
            check_judge(judge := load_judge(args))
            for index, case in pending.items():
                try:
                    if not isinstance(case, InputError):
                        check_case(judge, case, args.leave_one_out)
                except InputError as error:
                    pending[index] = error
                    faults.add(rows[index].location, error)
            outcomes = _outcomes(judge, pending, args)
            for index, outcome in tqdm(outcomes, total=len(rows), initial=len(finished), unit="pair"):
                results.write(index, _extras(rows[index].fields) | outcome, fingerprints[index])
                finished[index] = outcome
    summary = ProbeSummary()
    for index, case in enumerate(cases):
        if not (isinstance(case, InputError) or "error" in finished[index]):
            summary.add(case.pair.instruction, finished[index])
    print(summary, file=sys.stderr)


def _outcomes(
    judge: "LatentJudge", cases: Mapping[int, "Case | InputError"], args: argparse.Namespace
) -> Iterator[tuple[int, dict[str, Any]]]:
    from latentgrm.interpretation.probe import probe_pairs

    numbered, window = list(cases.items()), args.window or _WINDOWS[args.backend]
    for start in range(0, len(numbered), window):
        batch = numbered[start : start + window]
        sound = [case for _, case in batch if not isinstance(case, InputError)]
        probes = iter(probe_pairs(judge, sound, args.leave_one_out))
        for index, case in batch:
            yield index, {"error": str(case)} if isinstance(case, InputError) else next(probes).to_dict()


def _extras(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own columns. One that has the name of a result is renamed."""
    from latentgrm.data.records import extra_fields
    from latentgrm.interpretation.edits import column_name

    own = {name: value for name, value in extra_fields(fields).items() if not column_name(name)}
    for name in sorted(_OUTPUT_FIELDS & own.keys()):
        free = name
        while free in own:
            free = f"input_{free}"
        own[free] = own.pop(name)
    return own
