import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

from latentgrm import Explainer, InputError, LatentJudge
from latentgrm.cli import main
from latentgrm.data.records import parse_pair
from latentgrm.data.task import generate_records
from latentgrm.interpretation.explaining.interpreter import (
    Interpreter,
    Reading,
    interpreter_settings,
    mark_as_interpreter,
)
from latentgrm.judging.identity import judge_identity
from latentgrm.judging.trajectories import load_trajectories, save_trajectories
from latentgrm.protocol import Calibration, EarlyExit, Familiarity
from tests.tiny import random_backbone, save_random_judge, task_settings, task_tokenizer
from tests.training.helpers import write_rows

ROWS = [row | {"id": index} for index, row in enumerate(generate_records(4, seed=2))]
AT_ONCE = Calibration((EarlyExit(steps=2, margin=0.0),), 0.0, Familiarity())
"""Every verdict is given after two latents."""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An untrained judge and an untrained interpreter of it."""
    folder = tmp_path_factory.mktemp("run")
    save_random_judge(folder / "judge", calibration=AT_ONCE)
    model = random_backbone(seed=1)
    mark_as_interpreter(model.config, judge_identity(str(folder / "judge")), max_text_tokens=6)
    interpreter_settings(task_settings(), 6).write_to(model.config)
    model.save_pretrained(folder / "interpreter")
    task_tokenizer().save_pretrained(folder / "interpreter")
    return folder


@pytest.fixture(scope="module")
def explainer(run):
    return Explainer.from_pretrained(run)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_verdict_is_the_judges_and_its_thought_is_finished_before_it_is_read(explainer):
    explanations = explainer.explain_many(ROWS)
    assert [explanation.verdict for explanation in explanations] == explainer.judge.compare_many(ROWS)
    in_full = explainer.explain_many(ROWS, early_stop=False, votes=1)
    for early, whole in zip(explanations, in_full, strict=True):
        assert (early.steps_after_verdict, whole.steps_after_verdict) == (len(whole.thought) - 2, 0)
        assert torch.equal(early.thought.token_ids[:4], whole.thought.token_ids[:4])
    assert explanations[0].steps_after_verdict > 0


def test_the_thought_that_is_read_saw_response_a_first(explainer):
    for row in (
        ROWS[0],
        ROWS[0] | {"response_a": ROWS[0]["response_b"], "response_b": ROWS[0]["response_a"]},
    ):
        (explanation,) = explainer.explain_many([row])
        (verdict,) = explainer.judge.compare_many([row], trajectories=True)
        (own,) = (thought for thought in verdict.thoughts if not thought.swapped)
        assert explanation.thought.token_ids[:2].tolist() == own.token_ids


def test_a_verdict_from_the_other_order_alone_is_explained_in_this_one_and_says_so(run, tmp_path):
    explainer = Explainer.from_pretrained(run)
    encoder, one_order = explainer.judge.source.encoder, (EarlyExit(2, 0.0, one_order=True),)
    encoder.settings = replace(encoder.settings, calibration=replace(AT_ONCE, early_exits=one_order))
    pair = parse_pair(ROWS[0])
    direct, other = sorted(
        explainer.explain_many([pair, pair.swapped()]),
        key=lambda each: each.steps_after_verdict - len(each.thought),
    )
    assert (len(direct.thought) - direct.steps_after_verdict, other.steps_after_verdict) == (
        2,
        len(other.thought),
    )
    assert torch.equal(
        other.thought.token_ids,
        explainer.explain_many([other.pair], early_stop=False, votes=1)[0].thought.token_ids,
    )
    for explanation in (direct, other):
        explainer.write_page(page := tmp_path / "page.html", [explanation])
        assert ("in the other order" in page.read_text()) == (explanation is other)


def test_a_response_without_an_answer_loses_and_is_still_explained(explainer):
    explanation = explainer.explain("Suggest a lamp.", "<think>Hm", "It is red.", "1. It must be red.")
    assert (explanation.verdict.winner, explanation.verdict.unanswered) == ("B", "A")


def test_a_file_that_is_no_page_is_kept(run, tmp_path, capsys):
    (page := tmp_path / "index.html").write_text("<title>Mine</title>")
    assert main(["explain", str(run), "pairs.jsonl", "--html", str(page)]) == 2
    assert "holds something else" in capsys.readouterr().err and page.read_text() == "<title>Mine</title>"


def test_identical_responses_tie_and_are_still_explained(explainer):
    explanation = explainer.explain(
        "Suggest a lamp.", "It is red.", "It is red.", "1. The color must be red."
    )
    assert explanation.verdict.winner is None
    assert explanation.steps_after_verdict == len(explanation.thought) > 0


def test_states_and_contradictions_are_read_from_the_text(explainer, monkeypatch):
    (verdict,) = explainer.judge.compare_many(ROWS[:1])
    loser = "AB".replace(verdict.winner, "")
    analysis = "**Response A:**\n- Criterion 1: Fails. No lamp.\n- Criterion 2: Justification: Fine.\n"
    endings = [f"Response {verdict.winner} wins.", f"Response {loser} wins.", "Both have merits."]
    texts = [Reading(f"{analysis}--- Final Judgment ---\n{ending}", False) for ending in endings]
    monkeypatch.setattr(Interpreter, "read", lambda *_: texts)
    results = [explanation.to_dict() for explanation in explainer.explain_many(ROWS[:1] * 3)]
    assert [result["contradicts_verdict"] for result in results] == [False, True, False]
    assert results[0]["criteria"] == [
        {"response": "A", "number": 1, "state": "not_met"},
        {"response": "A", "number": 2, "state": None},
    ]


def test_a_shortened_pair_is_explained_as_the_judge_read_it(explainer):
    row = ROWS[0] | {"response_a": "<think>Hm.</think>" + "It is red. " * 400}
    with pytest.raises(InputError, match=r"pair 1: .*truncate"):
        explainer.explain_many([ROWS[0], row])
    (explanation,) = explainer.explain_many([row], truncate=True)
    assert explanation.verdict.truncated
    assert explanation.pair.response_a.startswith("It is red.")
    assert len(explanation.pair.response_a) < 2000


def test_saved_thoughts_are_explained_elsewhere_as_they_would_have_been(run, explainer, tmp_path, capsys):
    file, saved = write_rows(tmp_path / "pairs.jsonl", ROWS), str(tmp_path / "saved.jsonl")
    assert main(["judge", str(run / "judge"), file, "--trajectories", "-o", saved]) == 0
    moved = shutil.copytree(run, tmp_path / "moved")
    assert main(["explain", str(moved), saved]) == 0
    results = lines(capsys.readouterr().out)
    assert [result["id"] for result in results] == [0, 1, 2, 3]
    for result, direct in zip(results, explainer.explain_many(ROWS), strict=True):
        assert result.items() >= direct.to_dict().items()
        assert not [name for name in result if name.startswith("input_")]


def test_another_judges_thoughts_and_interpreter_are_refused(run, explainer, random_judge, tmp_path):
    other = LatentJudge.from_pretrained(random_judge, trajectories=True)
    save_trajectories(tmp_path / "saved.jsonl", other, ROWS, other.compare_many(ROWS))
    with pytest.raises(InputError, match="another judge"):
        explainer.explain_many(load_trajectories(tmp_path / "saved.jsonl"))
    with pytest.raises(InputError, match="trajectories of another judge"):
        Explainer.from_pretrained(random_judge, run / "interpreter")
    with pytest.raises(InputError, match="Add `interpreter"):
        Explainer.from_pretrained(shutil.copytree(run / "judge", tmp_path / "bare" / "judge").parent)


def test_the_command_resumes_and_its_page_holds_the_earlier_rows(run, tmp_path, capsys):
    file = write_rows(tmp_path / "pairs.jsonl", [*ROWS[:2], {"instruction": "Half a row."}, ROWS[2]])
    out, page = tmp_path / "out.jsonl", tmp_path / "page.html"
    command = ["explain", str(run), file, "-o", str(out), "--html", str(page), "--print"]
    assert main(command) == 2
    whole, first_page = out.read_text(), page.read_text()
    assert "missing response_a" in lines(whole)[2]["error"]
    assert lines(whole)[0]["explanation"] in capsys.readouterr().err
    assert main(command) == 2
    assert page.read_text() == first_page
    out.write_text(whole.splitlines(keepends=True)[0])
    assert main(command) == 2
    assert [row.get("explanation") for row in lines(out.read_text())] == [
        row.get("explanation") for row in lines(whole)
    ]
    assert re.findall(r"Row \d", page.read_text()) == ["Row 1", "Row 2", "Row 4"]
    for row in ROWS[:3]:
        assert parse_pair(row).response_a in first_page
        assert parse_pair(row).response_a in page.read_text()
    assert main(["explain", str(run), file, "--html", file]) == 2
    assert "is the input" in capsys.readouterr().err


def test_preference_rows_say_which_side_was_chosen(run, tmp_path, capsys):
    rows = [
        {
            "prompt": row["instruction"],
            "rubric": row["rubric"],
            "chosen": row["response_a"],
            "rejected": "It is.",
        }
        for row in ROWS
    ]
    assert main(["explain", str(run), write_rows(tmp_path / "pairs.jsonl", rows)]) == 0
    expected = ["A" if parse_pair(row).response_b == "It is." else "B" for row in rows]
    assert [result["chosen_side"] for result in lines(capsys.readouterr().out)] == expected
