"""`latentgrm bench`: what each method is made to do. How long that takes is no test's business."""

import json
import shutil
from pathlib import Path

import pytest

from latentgrm.cli import main
from latentgrm.data.task import generate_records
from latentgrm.judging.loading import open_source
from latentgrm.speed import timing
from latentgrm.speed.methods import TITLES, Case, Outcome
from tests.training.helpers import write_rows

JUDGE = Path(__file__).parents[1] / "fixtures/demo_judge"
ROWS = list(generate_records(6, seed=5))


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, judge=JUDGE):
        status = main(["bench", str(judge), *map(str, words), "--repeats", "1"])
        text, log = capsys.readouterr()
        return status, {row["method"]: row for row in map(json.loads, text.splitlines())}, log

    return run


def test_every_method_runs_on_the_same_pairs_and_is_drawn(bench):
    status, rows, log = bench(write_rows(Path("pairs.jsonl"), ROWS))
    encoder = open_source(str(JUDGE), "transformers", {}).encoder
    written = sum(len(encoder.encode_text(row["judge"])) for row in ROWS) / len(ROWS)
    assert (status, list(rows), {row["pairs"] for row in rows.values()}) == (0, list(TITLES), {6})
    steps = {name: row["steps_per_pair"] for name, row in rows.items()}
    assert [steps[name] / written for name in list(TITLES)[-3:]] == pytest.approx([1, 2, 5])
    assert 0 == steps["one_token"] == steps["scalar"] < steps["default"] < steps["in_full"] < steps["paper"]
    assert (rows["in_full"]["accuracy"], rows["explicit"]["accuracy"]) == (1, None)
    assert min(rows[name]["reads"] for name in ("one_token", "scalar")) == 1
    assert "Scalar reward model" in log and Path("bench.png").read_bytes().startswith(b"\x89PNG")


def test_without_traces_the_explicit_judge_writes_in_the_papers_proportion(bench):
    file = write_rows(Path("pairs.jsonl"), [row | {"judge": None} for row in ROWS])
    _, rows, _ = bench(file, "--methods", "paper", "explicit")
    assert rows["explicit"]["steps_per_pair"] == round(660 / 75 * rows["paper"]["steps_per_pair"] / 5)
    assert bench(file, "--methods", "explicit", "--explicit-tokens", 3)[1]["explicit"]["steps_per_pair"] == 3


def test_without_a_file_it_takes_the_runs_own_pairs(bench):
    assert "3 pairs of the generated task" in bench("--pairs", 3, "--methods", "one_token")[2]
    judge = shutil.copytree(JUDGE, "run/judge")
    Path("run/data").mkdir()
    write_rows(Path("run/data/validation.jsonl"), [row | {"rubric": "Be kind."} for row in ROWS[:2]])
    log = bench("--methods", "default", judge=judge)[2]
    assert "2 pairs of run/data/validation.jsonl" in log and "100% of these pairs are unlike" in log


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pairs", 0], "--pairs must be at least 1"),
        (["--methods", "fastest"], "there is no method 'fastest'"),
        (["--plot", "pairs.jsonl"], "must end in one of"),
        (["--plot", "photo.png"], "photo.png"),
        (["-o", "pairs.jsonl"], "pairs.jsonl"),
        ([], "pairs.jsonl, row 2"),
    ],
)
def test_bad_input_is_named_and_nothing_is_replaced(bench, words, cause):
    write_rows(Path("pairs.jsonl"), [ROWS[0], ROWS[1] | {"rubric": None}])
    Path("photo.png").write_bytes(b"\x89PNG mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, rows, log = bench("pairs.jsonl", *words)
    assert (status, rows) == (2, {}) and cause in log
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_methods_take_turns_after_a_warm_up_with_an_empty_cache(monkeypatch):
    calls, clock = [], iter([0, 1, 1, 41, 41, 44, 44, 46])
    monkeypatch.setattr(timing, "perf_counter", lambda: next(clock))
    methods = {
        name: lambda cases, name=name: calls.append((name, len(cases))) or Outcome(0)
        for name in ("scalar", "explicit")
    }
    fast, slow = timing.time_in_turns(methods, [Case(None)] * 20, 3, lambda: calls.append("reset"))
    turns = [("scalar", 20), ("explicit", 20), ("scalar", 20), ("scalar", 20)]
    assert calls == [("scalar", 8), ("explicit", 8), *(each for turn in turns for each in ("reset", turn))]
    assert (fast.runs, fast.pairs_per_second, slow.runs, slow.pairs_per_second) == (3, 10, 1, 0.5)
    assert [each.reads for each in timing.with_reads([slow, fast])] == [1, 20]
