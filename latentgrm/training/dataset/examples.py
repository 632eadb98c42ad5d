"""Records as token ids and chunk boundaries: the dataset that the trainers read."""

import hashlib
import logging
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset, Features, List, Value, concatenate_datasets
from tqdm.auto import tqdm

from latentgrm.chunking import Chunker
from latentgrm.data.graded import GradedResponse, graded_responses, parse_graded
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import Record, has_one_response, parse_record
from latentgrm.errors import InputError, attempt
from latentgrm.judging.grading import rubric_parts
from latentgrm.judging.plan import Rollout
from latentgrm.judging.pooling import softmax, support
from latentgrm.judging.voting import judged_text
from latentgrm.latent import Trajectory, upload
from latentgrm.protocol import JudgeOptions, JudgeSettings, Pair, draw_key
from latentgrm.training.dataset.columns import Columns

logger = logging.getLogger(__name__)

_FEATURES = Features(
    key=Value("int64"),
    prompt_ids=List(Value("int32")),
    trace_ids=List(Value("int32")),
    boundaries=List(Value("int32")),
    winner=Value("int8"),
    met=List(Value("float32")),
)
_RECORDS_AT_ONCE = 128


class LongTraceError(InputError):
    """A trace with more chunks than the judge may take steps."""

    steps: int

    @classmethod
    def of(cls, steps: int, cap: int) -> "LongTraceError":
        error = cls(f"the trace needs {steps} latent steps; `max_steps` is {cap}")
        error.steps = steps
        return error


@dataclass(frozen=True)
class Example:
    key: int
    """Stands for the record's content in random draws."""
    prompt_ids: list[int]
    trace_ids: list[int]
    """Empty, like the boundaries and the latents, for a validation pair that has only its label."""
    boundaries: list[int]
    """The index in `trace_ids` of each chunk's end."""
    winner: int
    """The index of its label, as 0 for A and 1 for B."""
    latents: Trajectory | None = None
    """The noise-free targets, one a chunk, once they are made."""
    met: Sequence[float] = ()
    """For a response to grade, in place of `winner`: each criterion's state, or -1 if it is not known."""


def answer_ids(example: Example, settings: JudgeSettings, eos_id: int) -> list[int]:
    """What follows the latents: the closing tokens, the winner's label unless it is a grade, and the end."""
    return [*settings.closing_ids, *([] if example.met else [settings.label_ids[example.winner]]), eos_id]


def credence(example: Example, rollout: Rollout) -> tuple[bool, float]:
    """Whether a rollout gives the example's label, or every criterion's state, and its chance for that."""
    if not example.met:
        return support(rollout.logits, example.winner) > 0, softmax(rollout.logits)[example.winner]
    states = zip(example.met, rollout.criteria, strict=False)
    chances = [softmax([0, odds])[int(met)] for met, odds in states if met in (0, 1)]
    return all(chance > 0.5 for chance in chances), math.prod(chances)


def chunk_sizes(examples: Sequence[Example]) -> list[int]:
    return [end - start for example in examples for start, end in pairwise([0, *example.boundaries])]


def joined(trajectories: Sequence[Trajectory], device: torch.device | None = None) -> Trajectory:
    """All their latents, end to end."""
    token_ids = torch.cat([trajectory.token_ids for trajectory in trajectories])
    weights = torch.cat([trajectory.weights for trajectory in trajectories])
    return Trajectory(*(upload(each, device or each.device) for each in (token_ids, weights)))


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, list[Example]]:
    """No tensors yet: what an example feeds the model depends on the epoch's draws."""
    return {"examples": [_example(row) for row in rows]}


def batches(dataset: Dataset, size: int) -> Iterator[list[Example]]:
    for columns in dataset.iter(size):
        yield [_example(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def with_traces(dataset: Dataset, otherwise: Dataset | None = None) -> Dataset:
    """The examples that have a trace. If none has, as many of `otherwise` as were offered."""
    chunks = pc.list_value_length(dataset.with_format("arrow")["boundaries"]).to_numpy()
    if chunks.all():
        return dataset
    if otherwise is None or chunks.any():
        return dataset.select(np.flatnonzero(chunks), keep_in_memory=True)
    return otherwise.select(range(min(len(dataset), len(otherwise))))


def is_graded(dataset: Dataset) -> np.ndarray:
    """Whether each example is one response to grade, and not a pair."""
    if "met" not in dataset.column_names:
        return np.zeros(len(dataset), bool)
    return pc.list_value_length(dataset.with_format("arrow")["met"]).to_numpy() > 0


def only_pairs(dataset: Dataset) -> Dataset:
    graded = is_graded(dataset)
    return dataset.select(np.flatnonzero(~graded), keep_in_memory=True) if graded.any() else dataset


def _example(row: dict[str, Any]) -> Example:
    latents = None
    if "latent_ids" in row:
        latents = Trajectory(torch.tensor(row["latent_ids"]), torch.tensor(row["latent_weights"]))
    return Example(**{name: row[name] for name in _FEATURES if name in row}, latents=latents)


def with_latents(dataset: Dataset, latents: Sequence[Trajectory]) -> Dataset:
    every = joined(latents)
    return with_steps(dataset, list(map(len, latents)), every.token_ids.int().numpy(), every.weights.numpy())


def with_steps(
    dataset: Dataset, counts: Iterable[int], token_ids: np.ndarray, weights: np.ndarray
) -> Dataset:
    """`with_latents`, from each example's number of latents and all of them end to end, [steps, K]."""
    starts = np.cumsum([0, *counts])
    dataset = dataset.select_columns([name for name in _FEATURES if name in dataset.column_names])
    fingerprint = dataset._fingerprint
    if dataset._indices is not None:  # `add_column` would write the chosen rows beside a mapped file.
        dataset = dataset.flatten_indices(keep_in_memory=True, new_fingerprint=fingerprint)
    for name, values in {"latent_ids": token_ids, "latent_weights": weights}.items():
        steps = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        # Without a fingerprint, `datasets` would pickle the column to make one.
        digest = hashlib.sha256(fingerprint.encode())
        digest.update(values.ravel().data)
        fingerprint = digest.hexdigest()[:16]
        dataset = dataset.add_column(
            name, pa.ListArray.from_arrays(starts, steps), new_fingerprint=fingerprint
        )
    return dataset


def build_dataset(
    records: Sequence[tuple[str, Record | GradedResponse]],
    encoder: PromptEncoder,
    chunker: Chunker,
    on_fault: Callable[[str, InputError], None],
    needs_trace: bool = True,
) -> Dataset:
    """Tokenise and chunk records, each given with its place. An unfit one goes to `on_fault` instead.

    Unless it `needs_trace`, a record whose trace is missing or too long is kept for its label. Graded
    responses come with `encoder.for_grades()`.
    """
    waiting: deque[tuple[str, int, array, tuple[int, list[float]]]] = deque()  # The chunker reads ahead.

    def traces() -> Iterator[str]:
        for place, record, prompt in _prompts(tqdm(records, "Chunking", delay=2), encoder, needs_trace):
            if isinstance(prompt, InputError):
                on_fault(place, prompt)
                continue
            key, targets = draw_key(prompt, record.trace), _targets(record, encoder.settings)
            waiting.append((place, key, array("I", prompt), targets))
            yield record.trace or ""

    columns, too_long = Columns(_FEATURES), []
    for trace in chunker.chunk_many(traces()):
        place, key, prompt, targets = waiting.popleft()
        fits = (steps := len(trace.boundaries)) <= (cap := encoder.settings.max_steps)
        if needs_trace and not fits:
            too_long.append((place, LongTraceError.of(steps, cap)))
            continue
        chunks = (trace.token_ids, trace.boundaries) if fits else ([], [])
        columns.append((key, prompt, *chunks, *targets))
    for place, fault in too_long:  # Last, so that the order does not depend on how far the chunker reads.
        on_fault(place, fault)
    return columns.finish()


def _prompts(
    records: Iterable[tuple[str, Record | GradedResponse]], encoder: PromptEncoder, needs_trace: bool
) -> Iterator[tuple[str, Record | GradedResponse, tuple[int, ...] | InputError]]:
    """Each record with its prompt, or with its fault."""
    rest = iter(records)
    while batch := list(islice(rest, _RECORDS_AT_ONCE)):
        shown = [attempt(_shown, record, encoder.settings) for _, record in batch]
        ready = encoder.ready_for(pair for pair in shown if isinstance(pair, Pair))
        for (place, record), pair in zip(batch, shown, strict=True):
            if isinstance(pair, InputError):
                yield place, record, pair
            elif needs_trace and not record.trace:
                yield place, record, InputError("no trace in the `judge` column")
            else:
                yield place, record, attempt(ready.encode, pair)


def _shown(record: Record | GradedResponse, settings: JudgeSettings) -> Pair:
    if isinstance(record, Record):
        return judged_text(record.pair, JudgeOptions())
    if len(record.met) > (most := len(settings.criterion_ids)):
        raise InputError(f"the rubric has {len(record.met)} criteria; the grading's `max_criteria` is {most}")
    return rubric_parts(record.pair, settings, JudgeOptions())[0]


def _targets(record: Record | GradedResponse, settings: JudgeSettings) -> tuple[int, list[float]]:
    """`winner` and `met`."""
    if isinstance(record, Record):
        return settings.labels.names.index(record.winner), []
    return 0, [-1.0 if state is None else state for state in record.met]


def from_records(
    dataset: Dataset, encoder: PromptEncoder, chunker: Chunker, needs_trace: bool, grades: bool = False
) -> Dataset:
    """`build_dataset` for a user's `Dataset`. The log names each row that is left out.

    With `grades`, a row may hold one response, and each pair also gives the responses that its trace grades.
    """

    def report(place: str, fault: InputError) -> None:
        logger.warning("Left out %s: %s", place, fault)

    pairs: list[tuple[str, Record]] = []
    graded: list[tuple[str, GradedResponse]] = []
    for index, row in enumerate(dataset):
        try:
            if grades and has_one_response(row):
                graded.append((f"row {index}", parse_graded(row)))
            else:
                pairs.append((f"row {index}", parse_record(row, encoder.settings.description)))
        except InputError as fault:
            report(f"row {index}", fault)
    prepared = build_dataset(pairs, encoder, chunker, report, needs_trace)
    if grades:
        graded += [(place, each) for place, record in pairs for each in graded_responses(record)]
        responses = build_dataset(graded, encoder.for_grades(), chunker, report, needs_trace)
        prepared = concatenate_datasets([prepared, responses])
    if not len(prepared):
        raise InputError("None of the dataset's rows can be trained on; the log names each one's fault.")
    return prepared
