import json
import math

import pytest

from latentgrm import LatentJudge
from latentgrm.cli import main
from latentgrm.consensus import Group, Majority
from tests.chat_server import chat_server
from tests.consensus.fakes import save_tiny_encoder
from tests.judging.scripted import larger_number, scripted_judge


@pytest.fixture
def select(tmp_path, capsys):
    def run(rows, *flags, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        status = main(["select", str(path), *map(str, flags)])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_majority_keeps_order_and_columns_and_names_bad_rows(select):
    rows = [
        {"id": "007", "index": 5, "candidates": [7, "8", "8", None]},
        {"candidates": "not a list"},
        {"candidates": ["", ""]},
    ]
    status, (first, bad, blank), err = select(rows, "--method", "majority")
    assert status == 2 and "row 2: candidates must be a list" in err and "error" in bad
    assert (first["id"], first["input_index"], first["index"], first["selected"]) == ("007", 5, 1, "8")
    assert first["scores"] == pytest.approx([1 / 3, 2 / 3, 2 / 3, 0])
    assert blank["index"] is None and "No choice in 1 of 2" in err


def test_a_table_holds_its_lists_as_json_python_or_numpy_print_them(select):
    table = 'id,samples\n1,"[""a"", ""b"", ""b""]"\n2,"[\'b\', \'a\', \'b\']"\n3,[\'a\' \'b\' \'b\']\n'
    table += "4,['a' ... 'b']\n"
    _, rows, _ = select(table, "--method", "majority", "--columns", "candidates=samples", name="rows.csv")
    assert [row.get("index") for row in rows] == [1, 0, 1, None] and "error" in rows[3]


def calling(name, number=0):
    call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": "{}"}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


GUESS, ANSWER = r"Perhaps \boxed{41}.", r"It is \boxed{42}."
DOUBTS_ITS_TOOL = [
    calling("solve"),
    {"role": "tool", "content": r"\boxed{41}"},
    {"role": "assistant", "content": "The tool is wrong."},
]


@pytest.mark.parametrize(
    "row",
    [
        {"candidates": [f"{GUESS}\n</think>\nI give up."] * 2 + [f"Hm.\n</think>\n{ANSWER}"]},
        {"candidates": [f"<think>{GUESS}</think>I give up.", f"<think>{GUESS}", ANSWER]},
        {"candidates": [GUESS, GUESS, f"Hm.</think>{ANSWER}"], "prompt": "6 times 7?<think>\n"},
        {"candidates": [GUESS, GUESS, ANSWER], "finish_reason": ["length", "length", "stop"]},
        {"candidates": [GUESS, GUESS, ANSWER], "Finish Reason": '["MAX_TOKENS", "length", null]'},
        {"candidates": [DOUBTS_ITS_TOOL, DOUBTS_ITS_TOOL, ANSWER]},
    ],
)
def test_only_finished_answers_vote(select, row):
    status, (result,), _ = select([row], "--method", "majority", "--extract", "boxed")
    assert (status, result["index"], result["scores"]) == (0, 2, [0, 0, 1])


def test_equal_calls_vote_together_and_indents_do_not(select):
    calls = [[calling(name, number)] for number, name in enumerate(["send_mail", "forecast", "forecast"])]
    bodies = ["a = 1\n    return a", *["    a = 1\n    return a"] * 2]
    _, rows, _ = select([{"candidates": calls}, {"candidates": bodies}], "--method", "majority")
    assert [row["scores"] for row in rows] == [pytest.approx([1 / 3, 2 / 3, 2 / 3])] * 2


@pytest.mark.parametrize(
    "form",
    [
        lambda values: [{"token": "x", "logprob": value, "top_logprobs": []} for value in values],
        lambda values: {"content": [{"token": "x", "logprob": value} for value in values], "refusal": None},
        lambda values: {"tokens": ["x"] * len(values), "token_logprobs": values},
    ],
)
def test_logprobs_are_read_as_openai_gives_them(select, form):
    rows = [{"candidates": ["5", "4"], "logprobs": [form([-1, -3]), form([-0.1])]}]
    _, (row,), _ = select(rows, "--method", "best-of-n")
    assert row["scores"] == pytest.approx([math.exp(-2), math.exp(-0.1)])


def test_a_judge_reads_the_context_of_a_row(select):
    row = {"system": "Be terse.", "instruction": "Give the plural.", "input": "mouse", "rubrics": ["Right."]}
    with chat_server(lambda _: "[[A]]") as server:
        rows = [row | {"candidates": ["mice", "geese"]}]
        _, (result,), _ = select(rows, "--method", "judge", "--chat-judge", server.url)
    assert all(text in server.prompts[0] for text in ("Be terse.", "Give the plural.", "mouse", "1. Right."))
    assert row.items() <= result.items()


def test_a_row_that_the_method_refuses_costs_no_other_row(select):
    rows = [{"candidates": ["a", "b"], "logprobs": [-2, -1]}, {"candidates": ["a", "b"]}]
    status, (good, bad), _ = select(rows, "--method", "best-of-n")
    assert status == 2 and good["index"] == 1 and "logprobs" in bad["error"]


@pytest.mark.parametrize("method", ["semantic-voting", "rcs"])
def test_embedding_methods(select, tmp_path, method):
    rows = [{"candidates": [r"\boxed{blue}", r"So \boxed{red}", r"\boxed{red}", "blue", "blue"]}]
    encoder = save_tiny_encoder(tmp_path / "encoder")
    status, (row,), _ = select(rows, "--method", method, "--encoder", encoder, "--extract", "boxed")
    assert (status, row["index"], row["scores"][3:]) == (0, 1, [0, 0])


def test_methods_with_a_latent_judge(select, random_judge):
    candidates = ["It is red.", "It is blue.", "It is tiny."]
    rows = [{"prompt": "Suggest a lamp.", "candidates": candidates}]
    flags = ["--judge", random_judge, "--votes", 1, "--max-steps", 2, "--rubric", "Red."]
    scores = LatentJudge.from_pretrained(random_judge, votes=1, max_steps=2).rank(
        "Suggest a lamp.", candidates, "Red."
    )
    assert select(rows, "--method", "judge", *flags)[1][0]["scores"] == pytest.approx(scores)
    assert select(rows, "--method", "jc", *flags)[1][0]["details"]["comparisons"] == 3
    assert "missing prompt" in select([{"candidates": candidates}], "--method", "knockout", *flags)[2]


def test_a_pair_that_the_judge_refuses_costs_no_other_row_and_none_is_judged_twice(select, monkeypatch):
    source = scripted_judge(larger_number).source
    monkeypatch.setattr("latentgrm.judging.loading.open_source", lambda *_: source)
    monkeypatch.setattr("latentgrm.judging.spec.JudgeSpec.description", None)
    rows = [{"prompt": "Pick.", "candidates": [first, "2"]} for first in ("1", "9 " * 600, "3")]
    status, (low, long, high), _ = select(rows, "--method", "jc", "--judge", "scripted", "--rubric", "Big.")
    assert (status, low["selected"], high["selected"]) == (2, "2", "3")
    assert long["error"].startswith("the prompt has")
    assert source.backend.batches == [2, 1]  # The second tells a row's fault from one of the options.


def test_a_refused_row_leaves_the_others_their_rounds_in_shared_batches(select, monkeypatch):
    source = scripted_judge(larger_number).source
    monkeypatch.setattr("latentgrm.judging.loading.open_source", lambda *_: source)
    monkeypatch.setattr("latentgrm.judging.spec.JudgeSpec.description", None)
    rows = [{"prompt": f"Pick {row}.", "candidates": list("123456")} for row in range(16)]
    rows[5]["candidates"][2] = "9 " * 600
    status, results, _ = select(rows, "--method", "judge", "--judge", "scripted", "--rubric", "Big.")
    assert status == 2 and "responses 2 and 3: the prompt has" in results.pop(5)["error"]
    assert [result["selected"] for result in results] == ["6"] * 15
    batches = source.backend.batches[1:]
    assert max(batches) == 8 * 6 and sum(batches) == sum(each["details"]["comparisons"] for each in results)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "jc"], "needs --judge"),
        (["--method", "majority", "--no-cluster"], "--no-cluster does not apply"),
        (["--method", "majority", "--extract", "("], "not a regular expression"),
        (["--method", "majority", "--field", "rating"], "--rater"),
    ],
)
def test_bad_options(select, flags, cause):
    status, rows, err = select([{"candidates": ["a"]}], *flags)
    assert (status, rows) == (2, []) and cause in err


def test_large_groups_come_in_smaller_batches_with_the_same_results(select, monkeypatch):
    rows = [{"candidates": [index % (2 + row) for index in range(4096)]} for row in range(6)]
    sizes, select_many = [], Majority.select_many

    def counted(self, groups):
        sizes.append(len(groups))
        return select_many(self, groups)

    monkeypatch.setattr(Majority, "select_many", counted)
    status, results, _ = select(rows, "--method", "majority")
    assert status == 0 and sizes == [4, 2]
    whole = select_many(Majority(), list(map(Group.from_row, rows)))
    assert [result["scores"] for result in results] == [selection.scores for selection in whole]


def test_a_stopped_run_resumes_but_not_under_other_options(select, tmp_path, monkeypatch):
    rows, out = [{"candidates": [row, row, "x"]} for row in "abc"], tmp_path / "out.jsonl"
    assert select(rows, "--method", "majority", "-o", out)[0] == 0
    whole = out.read_text()
    out.write_text(whole.splitlines(keepends=True)[0])
    seen, select_many = [], Majority.select_many
    monkeypatch.setattr(
        Majority, "select_many", lambda self, groups: seen.extend(groups) or select_many(self, groups)
    )
    assert select(rows, "--method", "majority", "-o", out)[0] == 0
    assert (len(seen), out.read_text()) == (2, whole)
    status, _, error = select(rows, "--method", "majority", "--extract", "boxed", "-o", out)
    assert (status, out.read_text()) == (2, whole) and "other options" in error
