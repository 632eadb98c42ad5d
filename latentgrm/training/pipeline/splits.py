"""A recipe's records: read, split by instruction, and augmented."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from latentgrm.data.files import read_rows
from latentgrm.data.formats.labels import TieError
from latentgrm.data.graded import GradedResponse, graded_responses, parse_graded
from latentgrm.data.markers import MAX_CRITERIA, fit_settings
from latentgrm.data.records import Record, has_one_response, parse_record
from latentgrm.data.split import instruction_hash, split_by_instruction
from latentgrm.data.swap import swap_record
from latentgrm.data.task import generate_records
from latentgrm.data.task.gaming import maybe_gamed
from latentgrm.data.traces.weights import weigh_rubric
from latentgrm.description import JudgeDescription, LabelSet, labels_of
from latentgrm.errors import InputError, caught
from latentgrm.launching.run_folder import content_key
from latentgrm.protocol import JudgeSettings, draw_key
from latentgrm.training.pipeline.recipe import DataRecipe, GradingRecipe, JudgeRecipe
from latentgrm.training.pipeline.spool import Spool

logger = logging.getLogger(__name__)

Placed = tuple[str, Record]
"""A record and where it came from."""
PlacedResponse = tuple[str, GradedResponse]
Store = Callable[[Iterable[Any]], Sequence[Any]]
"""Makes a list or a `Spool`."""

_RUBRIC_WRITERS = {"OpenRubrics/OpenRubrics": "OpenRubrics/RubricRM-8B-Rubric-v2"}


@dataclass
class Splits:
    description: JudgeDescription | None = None
    grading: GradingRecipe | None = None
    train: Sequence[Placed] = field(default_factory=list)
    validation: list[Placed] = field(default_factory=list)
    test: list[Placed] = field(default_factory=list)
    graded: dict[str, Sequence[PlacedResponse]] = field(default_factory=dict)
    """With `grading`, each split's single responses."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    ties: list[tuple[str, str]] = field(default_factory=list)
    """Left out too, unless a tie is one of the labels, but not faults."""

    rubric_sources: Counter[str] = field(default_factory=Counter)
    """Who wrote the records' rubrics."""

    def judge_settings(self, tokenizer: Any, judge: JudgeRecipe) -> JudgeSettings:
        usual = max(
            self.rubric_sources, key=self.rubric_sources.__getitem__, default=JudgeSettings.rubric_source
        )
        options: dict[str, Any] = dict(judge) | {"rubric_source": judge.rubric_source or usual}
        return fit_settings(tokenizer, **options)

    def texts(self, judge: JudgeRecipe) -> list[str]:
        """What a new tokenizer learns from."""
        prompt = (
            [judge.description.system, judge.description.template] if judge.description else [judge.template]
        )
        texts = [*(text for row in self.rows(self.train) for text in row.values()), *prompt]
        if self.grading:
            known = set(texts)
            for _, each in self.graded["train"]:
                if each.pair.response_a not in known:
                    texts += [each.pair.instruction, each.pair.rubric, each.pair.response_a, each.trace]
            texts.append(self.grading.template)
        return list(filter(None, texts))

    def rows(self, records: Iterable[Placed]) -> Iterator[dict[str, Any]]:
        return (record.to_row(self.description) for _, record in records)

    def lazy_rows(self) -> dict[str, list[Callable[[], dict[str, Any]]]]:
        """Every split's rows, for `content_key`, which makes one at a time."""

        def lazy(part: Sequence[Any], *options: Any) -> list[Callable[[], dict[str, Any]]]:
            return [partial(lambda index: part[index][1].to_row(*options), n) for n in range(len(part))]

        pairs = {name: lazy(part, self.description) for name, part in self.by_name().items()}
        return pairs | {f"{name}_responses": lazy(part) for name, part in self.graded.items()}

    def leave_out(self, place: str, fault: object) -> None:
        (self.ties if isinstance(fault, TieError) else self.left_out).append((place, str(fault)))

    def by_name(self) -> dict[str, Sequence[Placed]]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def read_splits(
    data: DataRecipe,
    description: JudgeDescription | None = None,
    grading: GradingRecipe | None = None,
    folder: Path | None = None,
) -> Splits:
    """With a `folder`, the training records are never in memory together, but in a nameless file there."""
    splits, labels = Splits(description, grading), labels_of(description)
    store: Store = partial(Spool, folder=folder) if folder else list

    def parse(row: dict[str, Any]) -> Any:
        """Single responses stay among the pairs until the splits are made."""
        return parse_graded(row) if grading and has_one_response(row) else parse_record(row, description)

    def read(source: str, split: str | None = None, revision: str | None = None) -> Iterator[Placed]:
        is_empty, last_fault = True, ""
        for row in read_rows(source, data.columns, split, revision):
            place, record = row.location, row.parse(parse)
            if isinstance(record, InputError):
                splits.leave_out(place, record)
                last_fault = f"{place}: {record}"
                if not (grading or description) and has_one_response(row.fields):
                    last_fault = f"{place} holds one response, which needs a `grading` section"
            else:
                is_empty = False
                yield place, record
                writer = row.fields.get("rubric_source") or _RUBRIC_WRITERS.get(source)
                splits.rubric_sources[str(writer or JudgeSettings.rubric_source)] += 1
        if is_empty:
            raise InputError(f"{source} has no usable record. The last fault: {last_fault}")

    def hold_out(source: str | None, fraction: float) -> list[Placed]:
        held = [] if source is None else list(read(source))
        unseen = _held_keys(splits.train, fraction) if source is None else set(map(_key, held))

        def kept() -> Iterator[Placed]:
            for item in splits.train:
                if _key(item) not in unseen:
                    yield item
                elif source is None:
                    held.append(item)
                else:
                    splits.leave_out(item[0], f"its instruction is also in {source}")

        splits.train = store(kept()) if unseen else splits.train
        return held

    if data.train is None:
        rows = enumerate(generate_records(data.generated or 0, seed=0), 1)
        splits.train = store((f"generated row {number}", parse_record(row)) for number, row in rows)
    else:
        splits.train = store(read(data.train, data.split, data.revision))
    splits.test = hold_out(data.test, data.test_fraction)
    splits.validation = hold_out(data.validation, data.validation_fraction)
    for name, mixed in splits.by_name().items() if grading else ():
        keep = store if name == "train" else list
        splits.graded[name] = keep(item for item in mixed if isinstance(item[1], GradedResponse))
        setattr(splits, name, items := keep(item for item in mixed if isinstance(item[1], Record)))
        if splits.graded[name] and not items and name != "test":
            raise InputError(
                f"The {name} set holds single responses and no pair. A judge learns to grade beside "
                "comparing, and is chosen and calibrated on both: add pairs to it."
                + "".join(f" The last bad row is {place}: {fault}" for place, fault in splits.left_out[-1:])
            )
    if data.swap:
        given = splits.train
        swapped = (
            (f"{place}, swapped", twin) for place, record in given if (twin := swap_record(record, labels))
        )
        splits.train = store(chain(given, swapped))
        logger.info(
            "%d of %d training records can be swapped safely", len(splits.train) - len(given), len(given)
        )
    if data.gamed_share:
        splits.train = store((place, _gamed(each, data.gamed_share, labels)) for place, each in splits.train)
    if grading:
        _add_graded(splits, grading.share, store)
    return splits


def _held_keys(items: Sequence[Placed], fraction: float) -> set[float]:
    """Pairs fall as they would alone. A single response goes with the pairs of its instruction, if any."""
    pairs: list[str] = []
    singles: list[str] = []
    for _, each in items if fraction else ():
        (pairs if isinstance(each, Record) else singles).append(each.pair.instruction)
    paired = set(map(instruction_hash, pairs))
    parts = (pairs, [text for text in singles if instruction_hash(text) not in paired])
    return {instruction_hash(text) for part in parts for text in split_by_instruction(part, fraction, str)[1]}


def content_draw(item: PlacedResponse) -> float:
    """A number in [0, 1) that depends on the response and its request alone."""
    return draw_key(item[1].pair, "graded") / 2**32


def _add_graded(splits: Splits, share: float, store: Store) -> None:
    """The responses that the pairs' traces grade. One that several pairs grade alike counts once."""

    def found(records: Sequence[Placed]) -> Iterator[PlacedResponse]:
        known = set()
        for place, record in records:
            for each in graded_responses(record):
                if (key := content_key(each)) not in known:
                    known.add(key)
                    side = "A" if each.pair.response_a == record.pair.response_a else "B"
                    yield f"{place}, response {side}", each

    def weighable(items: Iterable[PlacedResponse]) -> Iterator[PlacedResponse]:
        for place, each in items:
            if fault := caught(weigh_rubric, each.pair.rubric, MAX_CRITERIA):
                splits.leave_out(place, fault)
            else:
                yield place, each

    for name, records in splits.by_name().items():
        chosen = (item for item in found(records) if name != "train" or content_draw(item) < share)
        keep = store if name == "train" else list
        splits.graded[name] = keep(weighable(chain(splits.graded[name], chosen)))
    if not any(each.trace for _, each in splits.graded["train"]):
        raise InputError(
            "`grading` has no response to learn from. It needs traces that mark each criterion of a response "
            "as met or not: a pair's, with `grading.share` above 0, or that of a row with one `response`."
        )


def _gamed(record: Record, share: float, labels: LabelSet) -> Record:
    """A tie has no loser to carry a trick."""
    side = labels.side(record.winner)
    return replace(record, pair=maybe_gamed(replace(record, winner=side), share).pair) if side else record


def _key(item: Placed) -> float:
    return instruction_hash(item[1].pair.instruction)
