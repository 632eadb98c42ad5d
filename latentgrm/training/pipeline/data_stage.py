"""The `data` stage: the splits tokenised and chunked, and the files that later stages read them from."""

import logging
from itertools import chain
from pathlib import Path

from datasets import Dataset, concatenate_datasets, load_from_disk

from latentgrm.chunking import Chunker
from latentgrm.consensus import Majority, RadialConsensus, SemanticVoting
from latentgrm.data.files import read_records, read_rows
from latentgrm.data.graded import GradedResponse, parse_graded
from latentgrm.data.prompt.encoder import OverlongError, PromptEncoder
from latentgrm.data.records import Record
from latentgrm.data.writing import write_lines
from latentgrm.description import JudgeDescription
from latentgrm.errors import InputError, caught
from latentgrm.judging.grading import plan_grade
from latentgrm.judging.voting import plan_verdict, shown_pairs
from latentgrm.launching.run_folder import LEFT_OUT_NAME
from latentgrm.protocol import JudgeOptions
from latentgrm.rewards import GroupReward
from latentgrm.training.dataset.examples import LongTraceError, build_dataset, only_pairs, with_traces
from latentgrm.training.dataset.trace_rewards import resample_by_reward
from latentgrm.training.pipeline.recipe import RewardsRecipe
from latentgrm.training.pipeline.splits import Splits, content_draw

logger = logging.getLogger(__name__)

CONSENSUS_METHODS = {"semantic-voting": SemanticVoting, "rcs": RadialConsensus, "majority": Majority}
_FAULTS_SHOWN = 20


def tokenize_splits(splits: Splits, encoder: PromptEncoder, chunker: Chunker) -> dict[str, Dataset]:
    """The training and validation sets. `splits` notes each unfit record, and loses the held-out ones."""
    total, overlong = sum(map(len, splits.by_name().values())), set[str]()
    held_out = splits.validation + splits.test
    long_traces: dict[str, int] = {}

    def leave_out(place: str, fault: InputError) -> None:
        splits.leave_out(place, fault)
        if isinstance(fault, OverlongError):
            overlong.add(place)
        elif isinstance(fault, LongTraceError):
            long_traces[place] = fault.steps

    def is_judgeable(place: str, record: Record) -> bool:
        try:
            plan_verdict(record.pair, encoder, JudgeOptions())
        except InputError as fault:
            leave_out(place, fault)
            return False
        return True

    for records in (splits.validation, splits.test):
        records[:] = [item for item in records if is_judgeable(*item)]
    datasets = {
        name: build_dataset(splits.by_name()[name], encoder, chunker, leave_out, name == "train")
        for name in ("train", "validation")
    }
    others = [fault for fault in splits.left_out if fault[0] not in overlong and fault[0] not in long_traces]
    for place, reason in others[:_FAULTS_SHOWN]:
        logger.warning("Left out %s: %s", place, reason)
    every = chain(splits.train, held_out) if overlong else ()
    needs = {
        "max_prompt_tokens": [
            _prompt_tokens(record, encoder) for place, record in every if place in overlong
        ],
        "max_steps": list(long_traces.values()),
    }
    if causes := [
        f"{len(sizes):,} over `judge.{key}` ({getattr(encoder.settings, key):,}), "
        f"which `--judge.{key} {max(sizes)}` would keep"
        for key, sizes in needs.items()
        if sizes
    ]:
        counts = f"{len(overlong) + len(long_traces):,} of {total:,}"
        logger.warning("%s records are left out for length: %s.", counts, "; ".join(causes))
    return datasets


def add_graded(
    datasets: dict[str, Dataset], splits: Splits, encoder: PromptEncoder, chunker: Chunker
) -> dict[str, Dataset]:
    """With `grading`, each set's pairs and then its single responses. `splits` is treated as for pairs."""
    if not splits.grading:
        return datasets
    encoder, graded, known = encoder.for_grades(), splits.graded, len(splits.left_out)

    def is_gradable(place: str, response: GradedResponse) -> bool:
        if fault := caught(plan_grade, response.pair, encoder, JudgeOptions()):
            splits.leave_out(place, fault)
        return not fault

    for name in ("validation", "test"):
        graded[name] = [item for item in graded[name] if is_gradable(*item)]
    # No more responses than pairs choose the checkpoint. All of them calibrate the judge.
    whole = (item for item in graded["validation"] if len(item[1].met) <= len(encoder.settings.criterion_ids))
    few = sorted(whole, key=content_draw)[: len(splits.validation)]
    added = {
        name: build_dataset(items, encoder, chunker, splits.leave_out, name == "train")
        for name, items in {"train": graded["train"], "validation": few}.items()
    }
    faults = [f"{place}: {reason}" for place, reason in splits.left_out[known:]]
    if not len(added["train"]):
        raise InputError(f"No graded response is left for the train set. The last fault: {faults[-1]}")
    if faults:
        logger.warning("%d graded responses are left out. The first: %s", len(faults), faults[0])
    return {name: concatenate_datasets([pairs, added[name]]) for name, pairs in datasets.items()}


def _prompt_tokens(record: Record, encoder: PromptEncoder) -> int:
    """In the order that takes more."""
    settings = encoder.settings
    messages = map(encoder.render, shown_pairs(record.pair, settings, JudgeOptions()))
    return len(settings.prefix_ids + settings.suffix_ids) + max(len(encoder.encode_text(m)) for m in messages)


def refuse_empty(datasets: dict[str, Dataset], hint: str = "") -> None:
    for name, dataset in datasets.items():
        if not len(dataset):
            raise InputError(f"No record is left for the {name} set{hint}")


def save_splits(
    splits: Splits, encoder: PromptEncoder, chunker: Chunker, rewards: RewardsRecipe | None, folder: Path
) -> None:
    """Datasets for the trainers, and the held-out records as files that `latentgrm judge` reads."""
    reward_funcs = _reward_funcs(rewards) if rewards else []
    datasets = tokenize_splits(splits, encoder, chunker)
    for name in ("validation", "test"):
        if records := splits.by_name()[name]:
            write_lines(folder / f"{name}.jsonl", splits.rows(records))
    _save_left_out(splits, folder)
    refuse_empty(datasets, f"; see {folder / LEFT_OUT_NAME}.")
    if rewards:
        datasets["train"] = resample_by_reward(datasets["train"], encoder, reward_funcs, rewards.temperature)
    mixed = add_graded(datasets, splits, encoder, chunker)
    for name, dataset in mixed.items():
        dataset.save_to_disk(folder / name)
    traced = with_traces(datasets["validation"])
    logger.info(
        "%d records to train on, %d to validate (%d with a trace), %d to test. "
        "Left out: %d ties and %d bad rows (data/%s)",
        *map(len, [*datasets.values(), traced, splits.test, splits.ties, splits.left_out]),
        LEFT_OUT_NAME,
    )
    if splits.grading:
        _save_left_out(splits, folder)
        held_out = {name: [each for _, each in splits.graded[name]] for name in ("validation", "test")}
        for name, responses in held_out.items():
            save_responses(responses, folder, name)
        learnt = len(mixed["train"]) - len(datasets["train"])
        logger.info(
            "%d graded responses to train on, %d to validate, %d to test.",
            learnt,
            *map(len, held_out.values()),
        )


def _save_left_out(splits: Splits, folder: Path) -> None:
    left_out = [{"row": place, "fault": fault} for place, fault in splits.left_out + splits.ties]
    write_lines(folder / LEFT_OUT_NAME, left_out)


def load_datasets(folder: Path, graded: bool = True) -> dict[str, Dataset]:
    """As keyword arguments of a trainer. They are mapped, so the processes of a machine share one copy."""
    names = {"train_dataset": "train", "eval_dataset": "validation"}
    loaded = {argument: load_from_disk(folder / name) for argument, name in names.items()}
    return loaded if graded else {argument: only_pairs(dataset) for argument, dataset in loaded.items()}


def save_responses(responses: list[GradedResponse], folder: Path, split: str) -> None:
    """As a file that `latentgrm grade` reads."""
    if responses:
        write_lines(folder / f"{split}_responses.jsonl", [each.to_row() for each in responses])


def load_responses(folder: Path, split: str) -> list[GradedResponse]:
    path = folder / f"{split}_responses.jsonl"
    parsed = (row.parse(parse_graded) for row in (read_rows(path) if path.exists() else ()))
    return [each for each in parsed if isinstance(each, GradedResponse)]


def load_records(path: Path, description: JudgeDescription | None = None) -> list[Record]:
    return [record for _, record in read_records(path, description=description) if isinstance(record, Record)]


def _reward_funcs(rewards: RewardsRecipe) -> list[GroupReward]:
    try:
        return [GroupReward(CONSENSUS_METHODS[name](**options)) for name, options in rewards.funcs.items()]
    except TypeError as error:
        raise InputError(f"rewards.funcs: {error}") from None
