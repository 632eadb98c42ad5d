"""One judge's outcomes on the benchmarks: those in its verdicts folder, then those still missing."""

import json
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from dataclasses import asdict, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from latentgrm.data.files import read_rows
from latentgrm.data.resume import Fingerprint, ResumableFile, Stream, open_results
from latentgrm.description import JudgeDescription, labels_of
from latentgrm.errors import InputError, caught
from latentgrm.evaluation.benchmarks.loading import DOMAINS, BadRow, Benchmark, BenchmarkPair
from latentgrm.evaluation.benchmarks.rubrics import RUBRICS_SUFFIX
from latentgrm.evaluation.judges.adapters import Adapter, ByScores, LatentAdapter
from latentgrm.evaluation.judges.named import NamedJudge
from latentgrm.evaluation.outcomes import Outcome, Run
from latentgrm.generation import RubricWriter
from latentgrm.judging.identity import short_digest
from latentgrm.judging.rubrics import RubricSupply
from latentgrm.judging.sources.local import LocalSource
from latentgrm.protocol import Pair

_Line = BenchmarkPair | BadRow
_Rubrics = dict[str, str | InputError]
"""By instruction: its rubric, or why none was written."""

_VERDICTS, _DESCRIPTION = ".jsonl", "description.json"
_WINDOW, _ENGINE_WINDOW = 64, 512
"""Pairs that are judged in one call. vLLM and servers need many under way to be busy."""
_PAIRS_OF_A_PROMPT = 9


def is_verdicts_folder(name: str) -> bool:
    has_verdicts = any(Path(name, domain + _VERDICTS).exists() for domain in DOMAINS)
    return has_verdicts and not Path(name, "config.json").exists()


def saved_description(folder: Path) -> JudgeDescription | None:
    """That of the judge whose verdicts these are, by which its data is read again."""
    if not (path := folder / _DESCRIPTION).exists():
        return None
    try:
        return JudgeDescription.from_dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_run(folder: Path, benchmarks: Sequence[Benchmark]) -> Run:
    """Verdicts are found by their pairs' text, so the folder may hold more of them, in any order."""
    judges, outcomes = set(), {}
    for benchmark in benchmarks:
        # A pair may come under several rubrics.
        saved: dict[str, deque[Outcome | InputError]] = defaultdict(deque)
        for row in read_rows(path := folder / (benchmark.name + _VERDICTS)):
            fields = row.fields
            try:
                if "error" in fields:
                    saved[fields["pair"]].append(InputError(fields["error"]))
                else:
                    saved[fields["pair"]].append(Outcome.from_row(fields))
                    judges.add((fields["fingerprint"].rpartition("-")[0], fields["judge"]))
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
    return Run(min(judges)[1] if judges else str(folder), outcomes, _saved_rubrics(folder))


def _saved_rubrics(folder: Path | None, benchmark: str = "*") -> list[dict[str, Any]]:
    paths = folder.glob(benchmark + RUBRICS_SUFFIX) if folder else ()
    rows = (row.fields for path in paths if path.stat().st_size for row in read_rows(path))
    return [row for row in rows if "rubric_source" in row]


class LiveRun:
    """Judges the pairs that `folder` has no verdict for. A named judge is loaded only if there are some."""

    def __init__(self, judge: NamedJudge | Adapter, folder: Path | None, window: int | None) -> None:
        self.judge, self.folder = judge, folder
        self.named = judge if isinstance(judge, NamedJudge) else None
        if folder and not self.named:
            raise InputError("to keep verdicts, give the judge by its name or as a `JudgeSpec`")
        self._has_own_window = window is not None
        self.window = window or (_ENGINE_WINDOW if self.named and self.named.is_engine else _WINDOW)
        # The digests read every weight, so they are made only for a folder.
        self._job, self._rubric_job = self.named.fingerprints() if self.named and folder else ({}, {})
        self._rubric_rows: list[dict[str, Any]] = []

    def complete(self, benchmarks: Sequence[Benchmark], after: Run | None = None) -> Run:
        """The rubrics of the run `after` are used again if the same model would write them."""
        lines = {benchmark.name: _lines(benchmark) for benchmark in benchmarks}
        made: dict[str, dict[int, Outcome | InputError]] = {name: {} for name in lines}
        with ExitStack() as stack:
            files = {name: stack.enter_context(self._results(name + _VERDICTS)) for name in lines}
            pending: dict[str, dict[int, _Line]] = {}
            for name, file in files.items():
                for index, row in file.finished_rows(map(self._fingerprint, lines[name])):
                    if self.named:
                        self.named.spec.check_truncation(row, self.folder)
                    made[name][index] = Outcome.from_row(row)
                pending[name] = {n: line for n, line in enumerate(lines[name]) if n not in made[name]}
            if self.folder and (description := self.judge.description) and any(pending.values()):
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / _DESCRIPTION).write_text(json.dumps(asdict(description)), encoding="utf-8")
            # Standard output is for results, whatever a backend logs.
            stack.enter_context(redirect_stdout(sys.stderr))
            outcomes = self._judge(benchmarks, [_cases(rest.values()) for rest in pending.values()], after)
            for name, rest in pending.items():
                for index, line in rest.items():
                    row = {"judge": self.judge.name, "row": line.row}
                    if isinstance(line, BenchmarkPair):
                        made[name][index] = outcome = next(outcomes)
                        row |= {"id": line.id, "subset": line.subset, "pair": line.key}
                        row |= outcome.to_row() if isinstance(outcome, Outcome) else {"error": str(outcome)}
                    else:
                        row |= {"pair": None, "error": line.cause}
                    files[name].write(index, row, self._fingerprint(line))
            deque(outcomes, maxlen=0)  # Closes the progress bar.
        in_order = {name: [part[index] for index in sorted(part)] for name, part in made.items()}
        return Run(self.judge.name, in_order, _saved_rubrics(self.folder) or self._rubric_rows)

    def _judge(
        self, benchmarks: Sequence[Benchmark], pending: Sequence[Sequence[BenchmarkPair]], after: Run | None
    ) -> Iterator[Outcome | InputError]:
        """Write all missing rubrics, check every pair, and only then judge."""
        if not any(pending):
            return
        judge = self.judge.open() if isinstance(self.judge, NamedJudge) else self.judge
        judge.warm_up()
        source = judge.judge.source if isinstance(judge, LatentAdapter) else None
        if isinstance(source, LocalSource) and not self._has_own_window:
            self.window = max(_WINDOW, source.window // 2)  # Each pair is read in both orders.
        prepared, rates = [], not labels_of(judge.description).is_pairwise
        judges = [ByScores(judge) if rates and each.is_pairwise else judge for each in benchmarks]
        for judge, benchmark, cases in zip(judges, benchmarks, pending, strict=True):
            bare = any(not case.pair.rubric for case in cases)
            rubrics = self._write_rubrics(judge.rubrics, benchmark, after) if bare and judge.rubrics else {}
            prepared.append([_checked(judge, case.pair, rubrics) for case in cases])
        for judge, benchmark, items in zip(judges, benchmarks, prepared, strict=True):
            windows = _windows([item for item in items if isinstance(item, Pair)], self.window)
            outcomes = chain.from_iterable(map(judge.outcomes, windows))
            done = len(benchmark.cases) - len(items)
            bar = tqdm(items, benchmark.name, len(benchmark.cases), initial=done, unit="pair", smoothing=0)
            yield from (item if isinstance(item, InputError) else next(outcomes) for item in bar)

    def _write_rubrics(self, supply: RubricSupply, benchmark: Benchmark, after: Run | None) -> _Rubrics:
        """They are saved too: writing them can take longer than judging."""
        if not isinstance(writer := supply.open(), RubricWriter):
            return {}
        for row in after.rubrics if after else ():
            if "rubric" in row and row["rubric_source"] == writer.chat.source:
                supply.remember(row["instruction"], row["rubric"])
        wanted = {case.pair.instruction: case.pair for case in benchmark.cases if not case.pair.rubric}
        with self._results(benchmark.name + RUBRICS_SUFFIX) as file:
            # The saved ones keep their lines, though a mended row may bring an instruction in between.
            saved = (row["instruction"] for row in _saved_rubrics(self.folder, benchmark.name))
            order = list(dict.fromkeys([*saved, *wanted]))
            fingerprints = [self._rubric_job | {"other input": short_digest(each)} for each in order]
            rubrics = {row["instruction"]: row["rubric"] for _, row in file.finished_rows(fingerprints)}
            missing = {
                n: wanted[each] for n, each in enumerate(order) if each in wanted and each not in rubrics
            }
            filled = chain.from_iterable(map(supply.fill, _windows([*missing.values()], self.window)))
            bar = tqdm(filled, benchmark.name, len(wanted), initial=len(wanted) - len(missing), unit="rubric")
            for pair, index in zip(bar, missing, strict=True):
                row = {"instruction": order[index], "rubric_source": writer.chat.source}
                row |= {"rubric": pair.rubric} if isinstance(pair, Pair) else {"error": str(pair)}
                file.write(index, row, fingerprints[index])
                self._rubric_rows.append(row)
                rubrics[order[index]] = row.get("rubric", pair)
        return rubrics

    def _results(self, file_name: str) -> AbstractContextManager[ResumableFile | Stream]:
        if self.folder:
            return open_results(str(self.folder / file_name))
        return nullcontext(Stream(lambda row: None))

    def _fingerprint(self, line: _Line) -> Fingerprint:
        pair = line.pair.to_dict() if isinstance(line, BenchmarkPair) else None
        return self._job | {"other input": short_digest(pair)}


def _lines(benchmark: Benchmark) -> list[_Line]:
    """A bad row keeps a line of the file, so that it can be mended in place."""
    return sorted([*benchmark.cases, *benchmark.bad_rows], key=attrgetter("row"))


def _cases(lines: Iterable[_Line]) -> list[BenchmarkPair]:
    return [line for line in lines if isinstance(line, BenchmarkPair)]


def _checked(judge: Adapter, pair: Pair, rubrics: _Rubrics) -> Pair | InputError:
    """The pair as it will be judged, or why it will not be."""
    if isinstance(rubric := pair.rubric or rubrics.get(pair.instruction), InputError):
        return rubric
    pair = replace(pair, rubric=rubric)
    return caught(judge.check, pair) or pair


def _windows(pairs: Sequence[Pair], window: int) -> Iterator[Sequence[Pair]]:
    """A window runs on to the end of its last prompt, whose pairs have much of their text in common."""
    start = 0
    while start < len(pairs):
        end, latest = start + window, min(len(pairs), start + window + _PAIRS_OF_A_PROMPT)
        while end < latest and pairs[end].instruction == pairs[end - 1].instruction:
            end += 1
        yield pairs[start:end]
        start = end
