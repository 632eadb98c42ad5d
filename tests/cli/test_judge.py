import fcntl
import gzip
import json
import shutil

import pytest

from latentgrm.cli import main
from latentgrm.errors import InputError
from tests.judging.scripted import larger_number, scripted_judge

ROWS = [
    {"id": f"問{n}", "instruction": "Pick.", "rubric": "Big.", "response_a": str(n), "response_b": "2.5"}
    for n in range(6)
]
LONG = "9 " * 600


class Command:
    """`latentgrm judge` in a folder of its own, on a scripted judge that prefers the larger number."""

    def __init__(self, folder, capsys):
        self.capsys, self.loads = capsys, []
        self.model, self.file, self.out = folder / "judge", folder / "pairs.jsonl", folder / "out.jsonl"
        self.model.mkdir()
        (self.model / "model.safetensors").write_text("weights")
        (self.model / "config.json").write_text("{}")
        self.source = scripted_judge(larger_number).source
        self.save(ROWS)

    def open_source(self, model, backend, options):
        self.loads.append((backend, options))
        print("A backend's chatter")
        return self.source

    def save(self, rows):
        self.file.write_text(
            "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
        )

    def __call__(self, *flags, to_file=False):
        self.source.backend.batches.clear()
        output = ["-o", self.out] if to_file else []
        status = main(["judge", *map(str, [self.model, self.file, *flags, *output])])
        text, self.log = self.capsys.readouterr()
        self.judged = sum(self.source.backend.batches)
        self.printed = [json.loads(line) for line in text.splitlines()]
        return status

    def saved(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]


@pytest.fixture
def judge(tmp_path, capsys, monkeypatch):
    command = Command(tmp_path, capsys)
    monkeypatch.setattr("latentgrm.judging.loading.open_source", command.open_source)
    return command


def test_a_real_judge_gives_the_verdicts_of_the_python_api(random_judge, tmp_path, capsys):
    from latentgrm import LatentJudge
    from latentgrm.data.task import generate_records
    from latentgrm.judging.trajectories import SavedVerdict

    file = str(tmp_path / "pairs.jsonl")
    assert main(["sample-data", "--count", "3", "--seed", "4", "-o", file]) == 0
    flags = ["--protocol", "paper", "--votes", "3", "--seed", "9", "--trajectories", "--dtype", "float32"]
    assert main(["judge", str(random_judge), file, *flags]) == 0
    printed = [
        SavedVerdict.from_row(json.loads(line)).verdict for line in capsys.readouterr().out.splitlines()
    ]
    judge = LatentJudge.from_pretrained(random_judge, protocol="paper", votes=3, seed=9, trajectories=True)
    assert printed == judge.compare_many(generate_records(3, seed=4))
    assert main(["judge", str(random_judge), file, "--backend-option", "colour=red"]) == 2
    assert "colour" in capsys.readouterr().err


def test_results_follow_the_input_and_keep_its_extra_columns(judge):
    judge.save([row | {"p_a": "mine", "note": "\u2028\ud83d"} for row in ROWS])
    assert judge("--window", 4) == 0
    assert [(row["id"], row["winner"]) for row in judge.printed] == [
        (row["id"], winner) for row, winner in zip(ROWS, "BBBAAA", strict=True)
    ]
    assert (judge.printed[0]["input_p_a"], judge.printed[0]["note"]) == ("mine", "\u2028\ud83d")
    assert judge.source.backend.batches == [4, 2]
    assert "Accuracy" not in judge.log


def test_labels_give_an_accuracy(judge):
    judge.save([row | {"gold": gold} for row, gold in zip(ROWS, [2, 2, 1, 1, 0, None], strict=True)])
    assert judge("--columns", "winner=gold,A=1,B=2,tie=0") == 0
    assert [row.get("correct") for row in judge.printed] == [True, True, False, True, None, None]
    assert "Accuracy: 75.0% (3 of 4). Labelled as ties, and not scored: 1." in judge.log


def test_the_side_of_chosen_is_reported(judge):
    judge.save([{"prompt": f"Q{n}", "rubric": "Big.", "chosen": "9", "rejected": "1"} for n in range(12)])
    assert judge() == 0
    assert {(row["chosen_side"], row["winner"]) for row in judge.printed} == {("A", "A"), ("B", "B")}


def test_backend_options_are_typed(judge):
    options = [
        "--backend-option=tensor-parallel-size=2",
        "--backend-option=eager=True",
        "--backend-option=q=fp8",
    ]
    assert judge("--backend", "vllm", "--dtype", "float32", *options) == 0
    assert judge.loads == [
        ("vllm", {"dtype": "float32", "tensor_parallel_size": 2, "eager": True, "q": "fp8"})
    ]


BAD_ROWS = [ROWS[0], "{broken", ROWS[2] | {"response_a": LONG}, ROWS[3] | {"rubric": ""}, *ROWS[4:]]


def test_bad_rows_are_named_first_and_keep_their_places(judge):
    judge.save(BAD_ROWS)
    assert judge() == 2
    assert [row.get("winner", "error" in row) for row in judge.printed] == ["B", True, True, True, "A", "A"]
    assert judge.printed[2]["id"] == "問2"
    before_work = judge.log.split("row/s")[0]
    for fault in ("row 2: not valid JSON", "row 3: the prompt has", "row 4: no rubric"):
        assert before_work.count(f"{judge.file}, {fault}") == 1
    assert "bad rows: 3 of 6" in judge.log and "row 2: not valid JSON" in judge.log.splitlines()[-1]


def test_strict_judges_nothing_beside_a_bad_row(judge):
    judge.save([ROWS[0], BAD_ROWS[2]])
    assert (judge("--strict", to_file=True), judge.judged, judge.out.exists()) == (2, 0, False)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([], [], "has no rows"),
        ([{"text": "x"}] * 30, [], "That holds for all rows (30)"),
        ([ROWS[0] | {"winner": 1}], [], "ambiguous"),
        (ROWS, ["--votes", 0], "votes must be"),
        (ROWS, ["--window", 0], "--window must be"),
        (ROWS, ["--backend-option", "x"], "KEY=VALUE"),
        (ROWS, ["-o", "/dev/null/x"], "cannot write"),
    ],
)
def test_hopeless_input_stops_before_the_model_loads(judge, rows, flags, cause):
    judge.save(rows)
    assert (judge(*flags), judge.loads, judge.printed) == (2, [], [])
    assert cause in judge.log and judge.log.count("\n") <= 21


def test_a_bad_option_is_blamed_on_no_row(judge):
    assert judge("--max-steps", 99) == 2
    assert judge.log.endswith("latentgrm: this judge takes at most 12 steps\n") and "row" not in judge.log


def test_the_input_is_never_the_output(judge):
    before = judge.file.read_bytes()
    judge.out.symlink_to(judge.file)
    assert (judge(to_file=True), judge.file.read_bytes()) == (2, before)
    assert "is the input" in judge.log


def test_a_run_killed_at_any_byte_resumes(judge):
    judge.save(ROWS[:3])
    assert judge(to_file=True) == 0
    whole = judge.out.read_bytes()
    first = whole.index(b"\n")
    for size in [0, 1, 9, first - 1, first, first + 1, first + 10, len(whole) - 1, len(whole)]:
        judge.out.write_bytes(whole[:size])
        judge.loads.clear()
        assert (judge(to_file=True), judge.out.read_bytes()) == (0, whole)
        assert judge.judged == 3 - whole[: size + 1].count(b"\n")
        assert bool(judge.loads) == bool(judge.judged) and "Pairs judged: 3." in judge.log
    assert {path.name for path in judge.out.parent.iterdir()} == {"judge", "pairs.jsonl", "out.jsonl"}


def test_a_lost_server_costs_no_finished_row(judge, monkeypatch):
    decide = judge.source.decide_each

    def fails_at_the_fifth(pairs, options):
        if pairs[0].response_a == "4":
            assert len(judge.saved()) == 4
            raise ConnectionError("the server is away")
        return decide(pairs, options)

    with monkeypatch.context() as patch:
        patch.setattr(judge.source, "decide_each", fails_at_the_fifth)
        assert judge("--window", 2, to_file=True) == 1
    assert judge.log.endswith("latentgrm: the server is away\n")
    assert (judge(to_file=True), judge.judged) == (0, 2)
    assert [row["id"] for row in judge.saved()] == [row["id"] for row in ROWS]


def test_mended_and_added_rows_are_all_that_a_rerun_judges(judge):
    judge.save(BAD_ROWS[:5])
    assert (judge(to_file=True), judge.judged) == (2, 2)
    assert (judge(to_file=True), judge.judged, len(judge.saved())) == (2, 0, 5)
    judge.save([*ROWS[:2], BAD_ROWS[2], *ROWS[3:]])
    assert (judge("--truncate", to_file=True), judge.judged) == (0, 4)
    assert [row["truncated"] for row in judge.saved()] == [False, False, True, False, False, False]
    assert "Shortened to fit: 1." in judge.log
    judge("--truncate")
    unstamped = ([row | {"fingerprint": None} for row in rows] for rows in (judge.saved(), judge.printed))
    assert next(unstamped) == next(unstamped)
    assert judge(to_file=True) == 2 and "made with --truncate" in judge.log


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda judge: judge.save([*ROWS[:5], ROWS[5] | {"rubric": "Small."}]), [], "other input (line 6)"),
        (lambda judge: judge.save([ROWS[0] | {"id": 1}, *ROWS[1:]]), [], "other input (line 1)"),
        (lambda judge: judge.save(ROWS[:3]), [], "more lines than"),
        (lambda judge: (judge.model / "model.safetensors").write_text("Weights"), [], "another judge"),
        (lambda judge: None, ["--seed", 1], "other options"),
        (lambda judge: None, ["--dtype", "bfloat16"], "other options"),
        (lambda judge: judge.out.write_text("My notes"), [], "holds something else"),
        (lambda judge: judge.out.write_text('{"mine": 1}{"too": 2}'), [], "holds something else"),
    ],
)
def test_other_results_are_neither_reused_nor_destroyed(judge, change, flags, cause):
    judge(to_file=True)
    change(judge)
    before = judge.out.read_bytes()
    assert (judge(*flags, to_file=True), judge.judged, judge.out.read_bytes()) == (2, 0, before)
    assert cause in judge.log


def test_a_moved_judge_on_another_device_is_the_same_judge(judge):
    judge(to_file=True)
    judge.model = shutil.move(judge.model, judge.model.with_name("moved"))
    assert (judge("--device", "cpu", "--window", 1, to_file=True), judge.judged) == (0, 0)


def test_a_server_is_known_by_its_judge_and_not_by_its_address(judge):
    judge.model, judge.source.identity = "http://127.0.0.1:1", "first"
    judge.save(ROWS[:3])
    assert judge(to_file=True) == 0
    judge.save(ROWS)
    judge.source.identity = "second"
    assert judge(to_file=True) == 2 and "another judge" in judge.log

    def restarted_with_another_judge(*given):
        judge.source.identity = "second"
        return larger_number(*given)

    judge.model, judge.source.identity = "http://127.0.0.1:2", "first"
    judge.source.backend.script = restarted_with_another_judge
    assert (judge(to_file=True), len(judge.saved())) == (1, 3)
    judge.source.backend.script, judge.source.identity = larger_number, "first"
    assert (judge(to_file=True), len(judge.saved())) == (0, 6)


def test_two_runs_cannot_share_an_output(judge):
    with judge.out.with_name(".out.jsonl.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert judge(to_file=True) == 2
    assert "another run is writing" in judge.log


def test_an_unfit_pair_gets_its_error_and_a_bad_option_raises(judge):
    from latentgrm import LatentJudge, Pair

    pairs = [Pair("Pick.", LONG if n in (3, 17) else str(n), "9.5", "Big.") for n in range(30)]
    remote = LatentJudge(judge.source)
    outcomes = [getattr(outcome, "winner", "!") for outcome in remote.compare_each(pairs)]
    assert "".join(outcomes) == "BBB!BBBBBBAAAAAAA!AAAAAAAAAAAA"
    with pytest.raises(InputError, match="at most 12 steps"):
        remote.compare_each(pairs, max_steps=99)


def test_a_compressed_output_resumes_wherever_it_was_cut(judge):
    assert judge(to_file=True) == 0
    whole = judge.out.read_bytes()
    judge.out = judge.out.with_suffix(".jsonl.gz")
    first, second, *_ = map(gzip.compress, whole.splitlines(keepends=True))
    for kept in (0, 2, 12, 60, len(second) - 4, len(second)):
        judge.out.write_bytes(first + second[:kept])
        assert judge(to_file=True) == 0 and judge.judged in (4, 5)
        assert gzip.decompress(judge.out.read_bytes()) == whole
    assert len(judge.out.read_bytes()) < len(whole) / 2
    for other in (b"My notes", gzip.compress(b"My notes"), gzip.compress(whole)[:12]):
        judge.out.write_bytes(other)
        assert judge(to_file=True) == 2 and judge.out.read_bytes() == other


@pytest.mark.parametrize("flags", [[], ["--columns", "response_a=frist"]])
def test_a_wrong_column_is_one_message(judge, flags):
    judge.save([{"instruction": "Pick.", "first": "1", "response_b": "2"}] * 30)
    assert judge(*flags) == 2
    (line,) = judge.log.splitlines()
    assert "instruction, first, response_b" in line


@pytest.mark.parametrize("depth", [150, 900, 5000])
def test_a_deeply_nested_row_is_a_bad_row(judge, depth):
    judge.save([json.dumps(ROWS[0])[:-1] + f', "meta": {"[" * depth}{"]" * depth}}}', ROWS[1]])
    assert judge() == 2
    assert ["error" in row for row in judge.printed] == [True, False]


def test_the_share_of_unfamiliar_pairs_is_reported_and_older_results_resume(judge):
    assert judge(to_file=True) == 0
    rows = [{name: row[name] for name in row.keys() - {"unfamiliar", "unanswered"}} for row in judge.saved()]
    rows[0]["unfamiliar"] = True
    judge.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert judge(to_file=True) == 0 and not judge.judged
    assert "Unfamiliar pairs: 16.7% (1 of 6)." in judge.log


def test_prompts_are_shown_as_they_are_read_and_without_weights(random_judge, tmp_path, capsys):
    folder, file = tmp_path / "judge", tmp_path / "pairs.jsonl"
    shutil.copytree(random_judge, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [ROWS[0] | {"input": "Now.", "response_a": "<think>Hm.</think>7"}, ROWS[1] | {"response_a": LONG}]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def show(*flags):
        status = main(["judge", str(folder), str(file), "--show-prompts", *flags])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    status, (short, long) = show()
    assert status == 2 and "the limit is" in long["error"] and short["id"] == "問0"
    assert "Pick.\n\nNow.\n" in short["prompt"] and "Hm." not in short["prompt"]
    status, shown = show("--truncate")
    assert status == 0 and [row["truncated"] for row in shown] == [False, True]
    scripted = scripted_judge(larger_number)
    scripted.compare_many(rows, truncate=True, protocol="paper", votes=1)
    for row, request in zip(shown, scripted.source.backend.requests, strict=True):
        assert request.prompt[1:-1] == tuple(scripted.source.encoder.encode_text(row["prompt"]))
    file.write_text(json.dumps(ROWS[0] | {"rubric": None}))
    assert show() == (2, []) and "writes it when" in show("--rubric-model", "not/opened")[1][0]["prompt"]


def test_the_weights_are_hashed_only_for_a_file_that_can_be_resumed(judge, monkeypatch):
    hashed = []
    monkeypatch.setattr("latentgrm.jobs.judge.judge_identity", lambda model: hashed.append(model) or "a-b")
    assert (judge(), hashed) == (0, [])
    assert (judge(to_file=True), hashed) == (0, [str(judge.model)])
