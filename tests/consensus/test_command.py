import json

import pytest

from latentgrm import LatentJudge
from latentgrm.cli import main
from latentgrm.consensus import Group, Majority
from tests.consensus.fakes import save_tiny_encoder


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


def test_a_table_holds_its_lists_as_json_or_python_but_not_as_numpy_prints_them(select):
    table = 'id,samples\n1,"[""a"", ""b"", ""b""]"\n2,"[\'b\', \'a\', \'b\']"\n3,[\'a\' \'b\']\n'
    _, rows, _ = select(table, "--method", "majority", "--columns", "candidates=samples", name="rows.csv")
    assert [row.get("index") for row in rows] == [1, 0, None] and "error" in rows[2]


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
