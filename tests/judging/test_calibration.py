import asyncio
from dataclasses import replace

import numpy as np
import pytest

from latentgrm import LatentJudge
from latentgrm.consensus import Group
from latentgrm.data import task
from latentgrm.data.records import parse_record
from latentgrm.evaluation.scoring import wilson_interval
from latentgrm.judging.calibration import calibrate, choose_exits, choose_vote_margin, fit_scale
from latentgrm.protocol import Calibration, EarlyExit, Familiarity, Pair, draw_key
from latentgrm.rewards import JudgeReward
from latentgrm.rewards.judge_ranking import JudgeRanking
from tests.judging.scripted import larger_number, scripted_judge

CANDIDATES = [0, 4, 8, 12]


def simulate(count, seed):
    """Read-outs that are noise at first, then tell the easy half of the pairs, then nearly all."""
    rng = np.random.default_rng(seed)
    easy = rng.random(count) < 0.5
    signal = np.stack([0 * easy, 0 * easy, 6 * easy, 3 + 3 * easy], axis=1)
    return signal + rng.normal(size=signal.shape)


def exits_of(support, allowance=5):
    """The whole thought takes 16 steps, and is always right."""
    steps, support = [*CANDIDATES, 16], np.column_stack([support, np.ones(len(support))])
    costs = np.broadcast_to(50.0 + 5 * np.array(steps), support.shape)
    return choose_exits(support, costs, costs < costs.max(), [(False, count) for count in steps], allowance)


def test_exits_keep_their_promise_on_new_pairs():
    harm, steps = [], []
    for seed in range(30):
        exits = exits_of(simulate(999, seed))
        unseen = simulate(4000, 100 + seed)
        support, taken = np.ones(4000), np.full(4000, 16)
        for early_exit in reversed(exits):
            column = unseen[:, CANDIDATES.index(early_exit.steps)]
            leaves = np.abs(column) >= early_exit.margin
            support[leaves], taken[leaves] = column[leaves], early_exit.steps
        harm.append((support <= 0).mean())
        steps.append(taken.mean())
    assert 0 < np.mean(harm) <= 0.0055
    assert np.mean(steps) < 11


@pytest.mark.parametrize("scale", [0.5, 4])
def test_the_scale_of_an_exit_makes_its_odds_true(scale):
    rng = np.random.default_rng(0)
    odds = np.abs(rng.normal(size=20_000))
    is_right = rng.random(len(odds)) < 1 / (1 + np.exp(-scale * odds))
    assert fit_scale(np.where(is_right, odds, -odds)) == pytest.approx(scale, rel=0.1)


def test_a_hundred_right_verdicts_give_odds_of_about_a_hundred_to_one():
    assert np.exp(fit_scale(np.ones(100))) == pytest.approx(101, rel=0.1)


def test_read_outs_that_tell_nothing_give_no_exit():
    noise = np.random.default_rng(0).normal(size=(1000, 4))
    assert exits_of(noise) == ()


def test_votes_are_spent_only_where_they_helped():
    support = np.array([-0.1, 0.2, -0.3, 2.0, -3.0, 4.0])
    assert choose_vote_margin(support, np.array([1, 1, 1, 0, 0, 1], bool)) == pytest.approx(0.3)
    assert choose_vote_margin(support, support > 0) == 0


def test_too_few_pairs_leave_a_judge_uncalibrated(random_judge):
    source = LatentJudge.from_pretrained(random_judge).source
    records = [parse_record(row) for row in task.generate_records(9, seed=0)]
    assert calibrate(records, source.encoder, source.backend, 12, tolerance=0.05) is None
    assert calibrate(records, source.encoder, source.backend, 12, tolerance=0.5).early_exits


def test_a_pair_counts_once_however_often_and_in_whichever_order_it_comes():
    source = scripted_judge(larger_number).source
    row = {"instruction": "Pick.", "rubric": "Big."}

    def calibration(count, copies):
        given = [row | {"response_a": str(n + 1), "response_b": "0", "winner": "A"} for n in range(count)]
        swapped = [row | {"response_a": "0", "response_b": str(n + 1), "winner": "B"} for n in range(count)]
        records = [parse_record(each) for each in (given + swapped) * copies or given]
        return calibrate(records, source.encoder, source.backend, 6, tolerance=0.1)

    assert calibration(8, copies=3) is None
    assert calibration(9, copies=3).early_exits == calibration(9, copies=0).early_exits != ()


@pytest.mark.parametrize(("bias", "orders"), [(0, [1, 1, 1]), (10, [2, 2, 1]), (1000, [2, 2, 2])])
def test_the_second_order_is_read_only_where_position_could_decide(bias, orders):
    def script(shown, request, steps):
        return larger_number(shown, request, steps) + bias

    source, row = scripted_judge(script).source, {"instruction": "Pick.", "response_b": "0", "rubric": "Big."}
    records = [parse_record(row | {"response_a": str(gap), "winner": "A"}) for gap in range(1, 200)]
    calibration = replace(
        calibrate(records, source.encoder, source.backend, 6, 0.005), familiarity=Familiarity()
    )
    judge = scripted_judge(script, calibration=calibration, top_k=2)
    # Shown second, these responses look worse than they are.
    late = [gap for gap in range(2, 200) if draw_key(str(gap)) > draw_key("0")]
    rows = [row | {"response_a": str(gap)} for gap in (*late[:2], late[-1])]
    verdicts = judge.compare_many(rows)
    assert [(each.winner, each.rollouts) for each in verdicts] == [("A", count) for count in orders]
    mirrored = judge.compare_many(
        each | {"response_a": "0", "response_b": each["response_a"]} for each in rows
    )
    assert [1 - each.p_a for each in mirrored] == pytest.approx([each.p_a for each in verdicts])
    replayed = judge.replay_many(rows, judge.compare_many(rows, trajectories=True))
    assert [each.p_a for each in replayed] == pytest.approx([each.p_a for each in verdicts])
    assert {each.rollouts for each in judge.compare_many(rows, early_stop=False, votes=1)} == {2}
    assert judge.compare("Pick.", "7", "7", "Big.").p_a == 0.5


def test_rankings_and_rewards_see_the_tie_that_one_order_would_hide():
    """A sure judge that prefers whichever of two equals it is shown first."""
    calibration = Calibration((EarlyExit(2, 3.0, one_order=True),), 0.0, Familiarity())
    judge = scripted_judge(lambda *asked: 5 * larger_number(*asked) or 9.0, calibration=calibration)
    equals, unequals = ("Pick.", "2", "2.0", "Big."), ("Pick.", "2", "1", "Big.")
    assert abs(judge.compare(*equals).p_a - 0.5) > 0.49
    tied, clear = (judge.compare(*pair, both_orders=True) for pair in (equals, unequals))
    assert (tied.p_a, tied.latent_steps, clear.winner, clear.latent_steps) == (0.5, 12, "A", 4)
    group = Group(["2", "2.0"], "Pick.", "Big.")
    assert judge.rank("Pick.", group.candidates, "Big.") == [0.5, 0.5]
    assert asyncio.run(judge.arank("Pick.", group.candidates, "Big.")) == [0.5, 0.5]
    assert JudgeRanking(judge).select_many([group])[0].scores == [0.5, 0.5]
    assert JudgeReward(judge, rubric="Big.", group_size=2)(["Pick."] * 2, group.candidates) == [0.5, 0.5]
    assert max(judge.rank("Pick.", group.candidates, "Big.", both_orders=False)) > 0.8


def test_votes_are_tried_only_where_they_could_help():
    """Without noise the judge errs on gaps up to 3, and its votes put that right."""

    def script(shown, request, steps):
        gap = larger_number(shown, request, steps)
        return -gap if abs(gap) <= 3 and not request.noise_scale else gap

    source = scripted_judge(script).source
    row = {"instruction": "Pick.", "response_b": "0", "rubric": "Big.", "winner": "A"}
    records = [parse_record(row | {"response_a": str(gap)}) for gap in range(1, 21)]
    assert calibrate(records, source.encoder, source.backend, 6, 0.1).vote_margin == pytest.approx(3)
    assert len({request.prompt for request in source.backend.requests if request.noise_scale}) == 2 * 3


@pytest.mark.parametrize("training", [[], [Pair("Pick.", "2", "1", "Big.")] * 2])
def test_a_calibrated_judge_exits_early_only_on_pairs_like_its_own(training):
    source = scripted_judge(larger_number).source
    row = {"instruction": "Pick.", "response_a": "2", "response_b": "1", "rubric": "Big.", "winner": "A"}
    records = [parse_record(row | {"response_a": a, "response_b": b}) for a in "23456" for b in "01"]
    calibration = calibrate(records, source.encoder, source.backend, 6, 0.1, training)
    judge = scripted_judge(larger_number, calibration=calibration)
    same, other = judge.compare_many([row, row | {"rubric": "Small."}])
    assert (same.unfamiliar, same.latent_steps, other.unfamiliar, other.latent_steps) == (False, 0, True, 60)


@pytest.mark.parametrize("protocol", ["adaptive", "paper"])
def test_a_verdict_replays_from_its_thoughts(random_judge, protocol):
    judge = LatentJudge.from_pretrained(random_judge, protocol=protocol)
    rows = list(task.generate_records(3, seed=0))
    verdicts = judge.compare_many(rows, trajectories=True)
    replayed = judge.replay_many(rows, verdicts)
    assert [verdict.p_a for verdict in replayed] == pytest.approx(
        [verdict.p_a for verdict in verdicts], abs=1e-4
    )


def test_wilson_interval():
    assert wilson_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
