"""A job that answers each row of a file: all are checked first, then answered a few at a time.

Memory stays bounded, results are written as they come, and with an output a rerun does only what is missing.
"""

import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import tee
from tempfile import TemporaryFile
from typing import IO, Any, Generic, TypeVar

from tqdm import tqdm

from latentgrm.data.faults import Faults
from latentgrm.data.files import Row, read_rows
from latentgrm.data.output import check_results_name, refuse_overwrite
from latentgrm.data.records import chosen_side, extra_fields, parse_labelled, rubric_text, without_clashes
from latentgrm.data.resume import Fingerprint, ResumableFile, Stream, open_results
from latentgrm.description import JudgeDescription
from latentgrm.errors import InputError, for_sound_items
from latentgrm.judging.identity import short_digest
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.spec import JudgeSpec
from latentgrm.protocol import Pair

T = TypeVar("T")
Result = dict[str, Any]


@dataclass(frozen=True)
class JobOptions:
    """Where a job reads and writes. The first four are the arguments of `read_rows`."""

    file: str
    columns: str | None = None
    split: str | None = None
    revision: str | None = None
    output: str | None = None
    strict: bool = False
    """Answer nothing if any row is bad."""
    window: int | None = None
    """Rows between two writes, in place of the job's own choice."""
    rubric: str | None = None
    """For the rows that have none."""

    def rows(self) -> Iterator[Row]:
        return read_rows(self.file, self.columns, self.split, self.revision)


@dataclass(frozen=True)
class _Item(Generic[T]):
    """One input row on its way to one output row."""

    index: int
    location: str
    extras: Result
    task: T | InputError


class _Spool(Generic[T]):
    """Values in a nameless file, to go through again. The source is read once, so it may be a pipe."""

    def __init__(self, values: Iterable[T], file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        for value in values:
            pickle.dump(value, file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


class RowJob(ABC, Generic[T]):
    """A task is a dataclass of all that the row gives."""

    done: str
    """As in "Nothing was judged"."""
    judge_spec: JudgeSpec | None = None
    """The judge for which the rows are read."""
    window: int
    """Rows in a batch, unless the options give another number."""
    workers = 1
    """Batches under way at a time."""

    def __init__(self, options: JobOptions) -> None:
        if options.window is not None and options.window < 1:
            raise InputError(f"--window must be at least 1, not {options.window}")
        if options.output:
            refuse_overwrite(options.output, [options.file])
            check_results_name(options.output)
        self.options, self._faults = options, Faults()

    @property
    def description(self) -> JudgeDescription | None:
        return self.judge_spec.description if self.judge_spec else None

    def description_of(self, fields: Result) -> JudgeDescription | None:
        """By which this row is read."""
        return self.description

    @abstractmethod
    def output_fields(self) -> Collection[str]:
        """A user's column with one of these names is renamed."""

    @abstractmethod
    def parse(self, fields: Result) -> T: ...

    @abstractmethod
    def identify(self) -> dict[str, str]:
        """Digests of all that decides a result beside its row, as in `{"another judge": "3fa9"}`."""

    @abstractmethod
    def load(self) -> None:
        """Called once, and only if a row is left to answer."""

    @abstractmethod
    def answer(self, tasks: list[T]) -> Iterable[Result | InputError]: ...

    def check(self, task: T) -> InputError | None:
        """The task's fault, found without answering it. A fault that is not the row's is raised."""
        return None

    def labelled_pair(self, fields: Result) -> tuple[Pair, Any]:
        pair, label = parse_labelled(fields, self.description_of(fields))
        return replace(pair, rubric=pair.rubric or rubric_text(self.options.rubric)), label

    def check_rubric_is_read(self, judge: LatentJudge) -> None:
        if self.options.rubric and judge.source.rubric_source is None:
            raise InputError("this judge's prompt has no rubric, so --rubric would change nothing")

    def extras(self, fields: Result) -> Result:
        """The user's own columns and, as results speak of A and B, the side that `chosen` was put on."""
        side: Result = {}
        with suppress(InputError):  # `parse` reports it.
            side = {"chosen_side": chosen} if (chosen := chosen_side(fields, self.description)) else {}
        return self.renamed(extra_fields(fields, self.description), *side) | side

    def renamed(self, fields: Result, *taken: str) -> Result:
        return without_clashes(fields, {*self.output_fields(), *taken, "error", "fingerprint"})

    def size(self, task: T) -> int:
        """How much of a window it fills."""
        return 1

    def identify_row(self, task: T | None) -> dict[str, str]:
        """Digests of the options that matter to some rows only."""
        return {}

    def remember(self, task: T, result: Result) -> None:
        """Tell the models, once they are loaded, of an earlier run's result."""

    def count(self, task: T, result: Result, location: str) -> None:
        """Take note of a result, of this run or an earlier one, for `finish`."""

    def finish(self) -> None:
        """Called once every row has its output."""

    def run(self) -> None:
        """Raises `InputError` at the end if any row was bad."""
        with ExitStack() as stack:
            items = self._spooled(self._parsed(), stack)
            self._stop_early(len(items))
            # Only a file is resumed, and the digest of a large model's weights takes many seconds.
            self._job = self.identify() if self.options.output not in (None, "-") else {}
            self._complete(items, stack.enter_context(open_results(self.options.output)), stack)
        self.finish()
        outcome = f"Their output lines hold an `error`; every other row is {self.done}."
        self._faults.raise_if_any(len(items), outcome)

    def _parsed(self) -> Iterator[_Item[T]]:
        for index, row in enumerate(self.options.rows()):
            self.description  # noqa: B018  A wrong judge is named after a missing file, and is no row's fault.
            yield _Item(index, row.location, self.extras(row.fields), row.parse(self.parse))

    def _complete(self, items: _Spool[_Item[T]], results: ResumableFile | Stream, stack: ExitStack) -> None:
        total, finished = len(items), bytearray(len(items))
        for item, result in self._earlier(items, results):
            finished[item.index] = True
            self.count(item.task, result, item.location)
        done = sum(finished)
        pending: Iterable[_Item[T]] = (item for item in items if not finished[item.index])
        if done + self._faults.count < total:
            self.load()
            for item, result in self._earlier(items, results):
                self.remember(item.task, result)
            pending = self._spooled(map(self._checked, pending), stack)
            self._stop_early(total)
        answered = self._answered(pending)
        for item, outcome in tqdm(
            answered, total=total, initial=done, unit="row", smoothing=0, disable=done == total
        ):
            if isinstance(outcome, InputError):
                row = item.extras | {"error": str(outcome)}
                results.write(item.index, row, self._fingerprint(replace(item, task=outcome)))
                self._faults.add(item.location, outcome)
                self._faults.report()
            else:
                results.write(item.index, row := item.extras | outcome, self._fingerprint(item))
                self.count(item.task, row, item.location)

    def _earlier(
        self, items: Iterable[_Item[T]], results: ResumableFile | Stream
    ) -> Iterator[tuple[Any, Result]]:
        """The items that an earlier run finished, with their results."""
        ahead, behind = tee(items)
        for index, result in results.finished_rows(map(self._fingerprint, ahead)):
            yield next(item for item in behind if item.index == index), result

    def _fingerprint(self, item: _Item[T]) -> Fingerprint:
        task = None if isinstance(item.task, InputError) else item.task
        return self._job | {"other input": short_digest([item.extras, task])} | self.identify_row(task)

    def _checked(self, item: _Item[T]) -> _Item[T]:
        fault = None if isinstance(item.task, InputError) else self.check(item.task)
        return replace(item, task=fault) if fault else item

    def _answered(self, items: Iterable[_Item[T]]) -> Iterator[tuple[Any, Result | InputError]]:
        if self.workers == 1:
            for batch in self._batches(items):
                yield from self._answer_batch(batch)
            return
        with ThreadPoolExecutor(self.workers) as pool:
            running: deque[Future[Any]] = deque()
            for batch in self._batches(items):
                running.append(pool.submit(self._answer_batch, batch))
                if len(running) == self.workers:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()

    def _batches(self, items: Iterable[_Item[T]]) -> Iterator[list[_Item[T]]]:
        batch, filled = [], 0
        for item in items:
            batch.append(item)
            filled += 1 if isinstance(item.task, InputError) else self.size(item.task)
            if filled >= (self.options.window or self.window):
                yield batch
                batch, filled = [], 0
        if batch:
            yield batch

    def _answer_batch(self, batch: list[_Item[T]]) -> Iterable[tuple[_Item[T], Result | InputError]]:
        # If no row is sound, the models may not have been loaded.
        outcomes = for_sound_items(lambda tasks: self.answer(tasks) if tasks else (), [i.task for i in batch])
        return zip(batch, outcomes, strict=True)

    def _spooled(self, items: Iterable[_Item[T]], stack: ExitStack) -> _Spool[_Item[T]]:
        def noting_faults(item: _Item[T]) -> _Item[T]:
            if not isinstance(item.task, InputError):
                return item
            self._faults.add(item.location, item.task)
            return replace(item, task=InputError(str(item.task)))  # A subclass may not unpickle.

        return _Spool(map(noting_faults, items), stack.enter_context(TemporaryFile()))

    def _stop_early(self, total: int) -> None:
        if self.options.strict or self._faults.count == total:
            self._faults.raise_if_any(total, f"Nothing was {self.done}.")
        self._faults.report()
