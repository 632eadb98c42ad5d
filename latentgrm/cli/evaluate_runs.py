"""A judge's outcomes for `latentgrm evaluate`: those in its verdicts folder, then those still missing."""

import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from latentgrm.cli.judge_arguments import (
    backend_options,
    check_truncation,
    judge_options,
    load_judge,
    options_digest,
)
from latentgrm.cli.resume import Fingerprint, ResumableFile, Stream, open_results
from latentgrm.data.files import read_rows
from latentgrm.evaluation.benchmarks import DOMAINS, RUBRICS_SUFFIX, Benchmark, Case
from latentgrm.evaluation.examining import (
    WINDOW,
    Examinee,
    Written,
    examine,
    examinee,
    prepare,
    without_rubric,
    written_rubrics,
)
from latentgrm.evaluation.outcomes import Outcome, Run
from latentgrm.evaluation.prompted import TEMPLATE, is_chat_model, prompted_judge
from latentgrm.generation import ChatJudge, RubricWriter, Sampling
from latentgrm.judging.each import served_identity
from latentgrm.judging.identity import judge_identity, name_or_identity, short_digest
from latentgrm.protocol import InputError, is_url

_CHAT = "chat:"
_VERDICTS = ".jsonl"
_ENGINE_WINDOW = 512
"""vLLM and servers need many pairs under way to be busy."""


def open_run(
    model: str, benchmarks: Sequence[Benchmark], folder: Path | None, args: Namespace
) -> "SavedRun | LiveRun":
    if not (Path(model) / "config.json").exists() and any(
        Path(model, name + _VERDICTS).exists() for name in DOMAINS
    ):
        return SavedRun(Path(model), benchmarks)
    return LiveRun(model, benchmarks, folder, args)


def _recall_rubrics(folder: Path | None, written: Written) -> None:
    for path in folder.glob(f"*{RUBRICS_SUFFIX}") if folder else ():
        for row in (row.fields for row in read_rows(path) if not row.error) if path.stat().st_size else ():
            written[row["rubric_source"], row["instruction"]] = row["rubric"]


class SavedRun:
    """Verdicts are found by their pairs' text, so the folder may hold more of them, in any order."""

    loads_weights = False

    def __init__(self, folder: Path, benchmarks: Sequence[Benchmark]) -> None:
        self._folder = folder
        judges, outcomes = set(), {}
        for benchmark in benchmarks:
            saved: dict[str, deque[Outcome]] = defaultdict(deque)  # A pair may come under several rubrics.
            path = folder / (benchmark.name + _VERDICTS)
            for row in read_rows(path):
                try:
                    saved[row.fields["pair"]].append(Outcome.from_row(row.fields))
                    judges.add((row.fields["fingerprint"].rpartition("-")[0], row.fields["judge"]))
                except (KeyError, TypeError):
                    raise InputError(f"{row.location}: not a whole verdict of `latentgrm evaluate`") from None
            found = [saved[case.key].popleft() if saved[case.key] else None for case in benchmark.cases]
            if missing := [case for case, outcome in zip(benchmark.cases, found, strict=True) if not outcome]:
                raise InputError(
                    f"{path} lacks {len(missing):,} of the {len(benchmark.cases):,} pairs, such as "
                    f"{missing[0].location}. Finish that run, on the same data"
                )
            outcomes[benchmark.name] = list(filter(None, found))
        if len({job for job, _ in judges}) > 1:
            raise InputError(f"{folder} holds verdicts of several judges, or made with different options")
        self._run = Run(min(judges)[1], outcomes)

    def complete(self, written: Written) -> Run:
        _recall_rubrics(self._folder, written)
        return self._run


class LiveRun:
    """The judge is loaded only if a verdict is missing."""

    def __init__(
        self, name: str, benchmarks: Sequence[Benchmark], folder: Path | None, args: Namespace
    ) -> None:
        self.name, self.folder = name, folder
        self.cases = {benchmark.name: benchmark.cases for benchmark in benchmarks}
        model, self.writes = name.removeprefix(_CHAT), name.startswith(_CHAT)
        self.loads_weights = not is_url(model)
        # Beside a URL, these two are meant for the other judge or for the rubric model.
        local = {} if self.loads_weights else {"dtype": None, "device": None}
        self.args = args = Namespace(**vars(args) | {"model": model} | local)
        self.is_prompted = self.writes or is_chat_model(model)
        in_process = self.loads_weights and args.backend == "transformers"
        self.window = args.window or (WINDOW if in_process else _ENGINE_WINDOW)
        self.server: Any = None
        if self.loads_weights:
            self.identity = judge_identity(model)
        elif self.writes:
            self.identity = self._chat_judge().chat.source
        else:  # Only a server's answer tells which judge it runs.
            self.server = load_judge(args)
            self.identity = served_identity(self.server)
        prompting = [TEMPLATE, self.writes and args.reply_tokens] if self.is_prompted else None
        self.job = {
            "another judge": short_digest(self.identity),
            "other options": short_digest(
                [options_digest(args), prompting, name_or_identity(args.rubric_model)]
            ),
        }

    def complete(self, written: Written) -> Run:
        outcomes: dict[str, list[Outcome]] = {name: [] for name in self.cases}
        with ExitStack() as stack:
            files = {name: stack.enter_context(self._results(name + _VERDICTS)) for name in self.cases}
            for name, file in files.items():
                for _, row in file.finished_rows(map(self._fingerprint, self.cases[name])):
                    check_truncation(self.args, row, self.folder)
                    outcomes[name].append(Outcome.from_row(row))
            pending = {
                name: rest for name, cases in self.cases.items() if (rest := cases[len(outcomes[name]) :])
            }
            # Standard output is for results, whatever a backend logs.
            stack.enter_context(redirect_stdout(sys.stderr))
            for name, case, outcome in self._judge(pending, written) if pending else ():
                source = {"row": case.row, "id": case.id, "subset": case.subset, "pair": case.key}
                row = {"judge": self.name, **source, **asdict(outcome)}
                files[name].write(len(outcomes[name]), row, self._fingerprint(case))
                outcomes[name].append(outcome)
        _recall_rubrics(self.folder, written)
        return Run(self.name, outcomes)

    def _judge(
        self, pending: Mapping[str, Sequence[Case]], written: Written
    ) -> Iterator[tuple[str, Case, Outcome]]:
        judge = self._open()
        for name, cases in prepare(judge, pending, partial(self._rubrics, judge, written)).items():
            total, made = len(self.cases[name]), examine(judge, cases, self.window)
            bar = tqdm(made, name, total, initial=total - len(cases), unit="pair", smoothing=0)
            for outcome, case in zip(bar, pending[name], strict=True):
                if self.server and self.server.source.identity != self.identity:
                    raise ConnectionError(f"{self.name} came back with another judge")
                yield name, case, outcome

    def _rubrics(self, judge: Examinee, written: Written, name: str) -> dict[str, str]:
        """They are saved too: writing them can take longer than judging."""
        cases = without_rubric(self.cases[name])
        writer = {
            "another rubric model": short_digest(name_or_identity(self.args.rubric_model) or self.identity)
        }
        fingerprints = [writer | {"other input": short_digest(case.pair.instruction)} for case in cases]
        with self._results(name + RUBRICS_SUFFIX) as file:
            rubrics = {row["instruction"]: row["rubric"] for _, row in file.finished_rows(fingerprints)}
            made = written_rubrics(judge, cases[len(rubrics) :], written, self.window)
            for instruction, rubric in tqdm(made, name, len(cases), initial=len(rubrics), unit="rubric"):
                row = {"instruction": instruction, "rubric": rubric, "rubric_source": judge.rubric_source()}
                file.write(len(rubrics), row, fingerprints[len(rubrics)])
                rubrics[instruction] = rubric
        return rubrics

    def _open(self) -> Examinee:
        args, options = self.args, backend_options(self.args)
        if not self.is_prompted:
            return examinee(self.server or load_judge(args))
        if not self.writes:
            voting = replace(judge_options(args), max_steps=None)  # A cap is meant for the other judge.
            return examinee(prompted_judge(args.model, args.backend, voting, args.rubric_model, **options))
        return examinee(self._chat_judge(), args.rubric_model and RubricWriter(args.rubric_model))

    def _chat_judge(self) -> ChatJudge:
        args = self.args
        sampling = Sampling(max_tokens=args.reply_tokens, seed=args.seed)
        try:
            return ChatJudge(args.model, sampling, backend=args.backend, **backend_options(args))
        except TypeError as error:
            raise InputError(f"--backend-option does not suit {self.name}: {error}") from None

    def _results(self, file_name: str) -> AbstractContextManager[ResumableFile | Stream]:
        return (
            open_results(str(self.folder / file_name))
            if self.folder
            else nullcontext(Stream(lambda row: None))
        )

    def _fingerprint(self, case: Case) -> Fingerprint:
        return {**self.job, "other input": short_digest(asdict(case.pair))}
