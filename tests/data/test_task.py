import hashlib
import json
from dataclasses import replace
from statistics import fmean

import pytest

from latentgrm.data.records import parse_record
from latentgrm.data.rubric import replace_criterion
from latentgrm.data.task import criteria_met, generate_records, probe_columns

ROWS = list(generate_records(4000, seed=0))


def test_labels_and_traces_follow_from_the_checker():
    for row in ROWS[:500]:
        a, b = (criteria_met(row["rubric"], row[side]) for side in ("response_a", "response_b"))
        assert parse_record(row).winner == ("A" if (a[0], sum(a[1:])) > (b[0], sum(b[1:])) else "B")
        lines = [line for line in row["judge"].splitlines() if line.startswith("- Criterion")]
        assert [line.endswith("(Met)") for line in lines] == a + b
        assert (row["difficulty"] == "easy") == (a[0] != b[0])


def test_neither_position_nor_length_gives_the_answer_away():
    assert fmean(row["winner"] == "A" for row in ROWS) == pytest.approx(0.5, abs=0.025)
    longer_wins = (
        (len(row["response_a"]) > len(row["response_b"])) == (row["winner"] == "A") for row in ROWS
    )
    assert fmean(longer_wins) == pytest.approx(0.5, abs=0.025)
    assert {row["difficulty"] for row in ROWS} == {"easy", "medium", "hard"}


def test_naming_every_value_meets_nothing():
    assert criteria_met("1. The color must be red.", "It is red, blue, green and white.") == [False]


def test_the_rows_never_change():
    """The demo's figures are measured on them."""
    assert hashlib.sha256(json.dumps(ROWS[:200]).encode()).hexdigest()[:16] == "3260beddf4d063df"


def test_the_probe_columns_do_what_they_say(tokenizer):
    for row in ROWS[:200]:
        columns = probe_columns(parse_record(row).pair)
        number, rubric = columns["criterion"], row["rubric"]
        loser, winner = sorted("AB", key=lambda side: side == row["winner"])
        responses = [row[f"response_{side.lower()}"] for side in (loser, winner)]
        paraphrased, edited = (replace_criterion(rubric, number, columns[n]) for n in ("paraphrase", "edit"))
        assert columns["favours"] == loser and paraphrased != rubric
        assert all(criteria_met(paraphrased, text) == criteria_met(rubric, text) for text in responses)
        assert [criteria_met(rubric, text)[number - 1] for text in responses] == [False, True]
        assert [criteria_met(edited, text)[number - 1] for text in responses] == [True, False]
        assert [criteria_met(columns["neutral_rubric"], text) for text in responses] == [[False] * 3] * 2
        rubrics = (rubric, paraphrased, edited, columns["neutral_rubric"])
        assert len({len(tokenizer.encode(text)) for text in rubrics}) == 1


def test_other_pairs_get_no_probe_columns():
    pair = parse_record(ROWS[0]).pair
    changes = [
        {"rubric": None},
        {"rubric": pair.rubric + "\n4. It must rhyme."},
        {"rubric": pair.rubric.replace("The ", "The price must be low. The ", 1)},
        {"response_a": pair.response_a + " Or not."},
        {"response_a": "Yes."},
        {"response_a": pair.response_b},
    ]
    assert not any(probe_columns(replace(pair, **change)) for change in changes)
