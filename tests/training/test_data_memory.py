"""The data stage holds a few records at a time, and writes what it would if it held them all."""

import hashlib
import json
import random
import tracemalloc

import pytest
from datasets import Dataset, load_from_disk

from latentgrm.chunking import Chunker
from latentgrm.data import task
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.launching.run_folder import content_key
from latentgrm.training.dataset import examples
from latentgrm.training.dataset.columns import Columns
from latentgrm.training.dataset.examples import batches, build_dataset, with_latents
from latentgrm.training.pipeline.recipe import DataRecipe, GradingRecipe
from latentgrm.training.pipeline.splits import read_splits
from tests.tiny import task_settings
from tests.training.helpers import ragged_dataset, write_rows


def with_peak(work):
    """Its result, and the most bytes that it had Python hold."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("count", "met"), [(0, []), (1, []), (70, [1, 0.5, -1.0])])
def test_columns_save_the_files_of_a_dataset_from_a_dict(tmp_path, count, met):
    """Seventy rows pass the size from which pickle writes a buffer outside its frames."""
    draws, features = random.Random(0), examples._FEATURES
    rows = [
        (draws.getrandbits(32), draws.choices(range(99), k=301), [7] * (index % 3), [index], index % 2, met)
        for index in range(count)
    ]
    columns = Columns(features)
    for row in rows:
        columns.append(row)
    columns.finish().save_to_disk(tmp_path / "ours")
    plain = {name: [row[place] for row in rows] for place, name in enumerate(features)}
    Dataset.from_dict(plain, features=features).save_to_disk(tmp_path / "theirs")
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "theirs")


def test_a_key_is_that_of_the_whole_json_and_holds_one_part_of_it(tmp_path):
    def row():
        return {"z": "\u2019" * 10_000, "a": [0.1, None, tmp_path]}

    whole = json.dumps([row()] * 100, sort_keys=True, default=str).encode()
    key, peak = with_peak(lambda: content_key([row] * 100))
    assert key == hashlib.sha256(whole).hexdigest() and peak < len(whole) / 10


def test_spooled_splits_are_the_same_and_leave_memory_and_the_folder_empty(tmp_path):
    rows = [row | {"response_a": row["response_a"] + " x" * 10_000} for row in task.generate_records(150, 3)]
    data = DataRecipe(train=write_rows(tmp_path / "rows.jsonl", rows), swap=True, gamed_share=0.2)
    held, most = with_peak(lambda: read_splits(data, None, GradingRecipe()))
    (folder := tmp_path / "run").mkdir()
    spooled, peak = with_peak(lambda: read_splits(data, None, GradingRecipe(), folder))
    assert list(spooled.train) == held.train and list(spooled.graded["train"]) == held.graded["train"] != []
    assert spooled.validation == held.validation and peak < most / 2 and not files_of(folder)


def test_tokenising_takes_a_few_bytes_a_token(tokenizer, monkeypatch):
    monkeypatch.setattr(examples, "_RECORDS_AT_ONCE", 8)
    monkeypatch.setattr("latentgrm.chunking.chunker._BATCH_CHARACTERS", 5000)
    records = read_splits(DataRecipe(generated=600)).train
    encoder, chunker = PromptEncoder(tokenizer, task_settings(max_steps=99)), Chunker(tokenizer, 8, "fixed")
    dataset, peak = with_peak(lambda: build_dataset(records, encoder, chunker, print))
    assert len(dataset) == len(records) and peak < 2.5 * dataset.data.nbytes


def test_adding_latents_to_some_mapped_rows_writes_nothing_beside_them(tmp_path):
    ragged_dataset().save_to_disk(tmp_path)
    before, chosen = files_of(tmp_path), load_from_disk(tmp_path).select([3, 0])
    latents = [example.latents for example in next(batches(chosen, 2))]
    assert with_latents(chosen, latents)[:] == chosen[:] and files_of(tmp_path) == before
