"""Judge the rows of a file: all are checked first, then judged a few at a time, in bounded memory."""

import hashlib
import json
import pickle
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Any, Generic, TypeVar

from latentgrm.data.files import Row
from latentgrm.data.records import Label, is_preference, parse_labelled, passed_through
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.rubrics import lacks_rubric
from latentgrm.judging.trajectories import COLUMN, SavedVerdict
from latentgrm.protocol import InputError, JudgeOptions, Pair, Verdict

T = TypeVar("T")

_OUTPUT_FIELDS = {
    *Verdict.__annotations__,
    COLUMN,
    "expected",
    "correct",
    "chosen_side",
    "error",
    "fingerprint",
}
SOUND_PAIR = Pair("-", "-", "-", "-")
"""If a judge refuses this, the fault lies in the options or the connection, and in no row."""


@dataclass(frozen=True)
class Item:
    """One input row on its way to one output row. It has a pair or an error."""

    index: int
    location: str
    extras: dict[str, Any]
    pair: Pair | None = None
    label: Label | None = None
    is_preference: bool = False
    error: str | None = None
    verdict: Verdict | None = None

    @classmethod
    def from_row(cls, index: int, row: Row) -> "Item":
        extras = passed_through(row.fields, _OUTPUT_FIELDS)
        parsed = row.parse(parse_labelled)
        if isinstance(parsed, InputError):
            return cls(index, row.location, extras, error=str(parsed))
        return cls(index, row.location, extras, *parsed, is_preference(row.fields))

    def refused(self, error: InputError) -> "Item":
        return replace(self, pair=None, error=str(error).removeprefix("pair 0: "))

    def digest(self) -> str:
        return short_digest([self.extras, self.pair and asdict(self.pair), self.label, self.is_preference])

    def result(self, identity: str, options: JudgeOptions) -> dict[str, Any]:
        """`identity` and `options` are the judge's, which saved thoughts record."""
        if self.verdict is None:
            return {**self.extras, "error": self.error}
        if self.pair and options.trajectories:
            result = self.extras | SavedVerdict.of(identity, self.pair, self.verdict, options).to_row()
        else:
            result = self.extras | self.verdict.to_dict()
        if self.is_preference:
            result["chosen_side"] = self.label
        if self.label:
            result["expected"] = self.label
            result["correct"] = None if self.label == "tie" else self.verdict.winner == self.label
        return result


def short_digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=5).hexdigest()


class Spool(Generic[T]):
    """Items in a file, which can be gone through again, one pass at a time."""

    def __init__(self, items: Iterable[T], file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        for item in items:
            pickle.dump(item, file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


@contextmanager
def spooled(items: Iterable[T]) -> Iterator[Spool[T]]:
    """Keep items in a nameless temporary file. The source is read once, so it may be a pipe, or change."""
    with TemporaryFile() as file:
        yield Spool(items, file)


def check_items(judge: LatentJudge, items: Iterable[Item]) -> Iterator[Item]:
    """The items, with an error on each that the judge can tell to be unfit without judging it."""
    for item in items:
        if item.pair and lacks_rubric(item.pair):
            judge.rubrics.open()  # A model that the user misnamed is the fault of no row.
        try:
            if item.pair:
                judge.rubrics.check(item.pair, judge.options)
        except InputError as error:
            judge.source.check(SOUND_PAIR, judge.options)
            item = item.refused(error)
        yield item


def judge_items(
    judge: LatentJudge, items: Iterable[Item], batch_size: int, workers: int = 1
) -> Iterator[Item]:
    """The items in order, each with its verdict or its error. `workers` batches are under way at a time."""
    rest = iter(items)
    batches = iter(lambda: list(islice(rest, batch_size)), [])
    if workers == 1:
        for batch in batches:
            yield from _judge_batch(judge, batch)
        return
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[list[Item]]] = deque()
        for batch in batches:
            running.append(pool.submit(_judge_batch, judge, batch))
            if len(running) == workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _judge_batch(judge: LatentJudge, batch: list[Item]) -> list[Item]:
    outcomes = iter(judge.rubrics.fill([item.pair for item in batch if item.pair]))
    supplied = [
        item.refused(outcome) if item.pair and isinstance(outcome := next(outcomes), InputError) else item
        for item in batch
    ]
    return _judge_supplied(judge, supplied)


def _judge_supplied(judge: LatentJudge, batch: list[Item]) -> list[Item]:
    pairs = [item.pair for item in batch if item.pair]
    try:
        verdicts = iter(judge.compare_many(pairs) if pairs else [])
    except InputError as error:
        # A pair may turn out too long for a server, or with its new rubric. Halving finds such pairs.
        if len(batch) > 1:
            half = len(batch) // 2
            return _judge_supplied(judge, batch[:half]) + _judge_supplied(judge, batch[half:])
        judge.source.decide([SOUND_PAIR], judge.options)
        return [batch[0].refused(error)]
    return [replace(item, verdict=next(verdicts)) if item.pair else item for item in batch]


class Tally:
    """Totals over output rows, for the line that ends a run."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, result: Mapping[str, Any]) -> None:
        if "error" in result:
            return
        self._counts["judged"] += 1
        self._counts["labelled"] += result.get("correct") is not None
        self._counts["correct"] += bool(result.get("correct"))
        self._counts["Labelled as ties, and not scored"] += result.get("expected") == "tie"
        self._counts["Given a written rubric"] += "rubric" in result
        self._counts["Shortened to fit"] += result["truncated"]
        self._counts["Closed at the step cap"] += result["cap_hits"] > 0

    def __str__(self) -> str:
        counts = self._counts.copy()
        judged, labelled, correct = (counts.pop(name, 0) for name in ("judged", "labelled", "correct"))
        sentences = [f"Pairs judged: {judged:,}."]
        if labelled:
            sentences.append(f"Accuracy: {correct / labelled:.1%} ({correct:,} of {labelled:,}).")
        return " ".join(sentences + [f"{name}: {count:,}." for name, count in counts.items() if count])
