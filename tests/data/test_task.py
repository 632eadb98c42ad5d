from statistics import fmean

import pytest

from latentgrm.data.records import parse_record
from latentgrm.data.task import criteria_met, generate_records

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
