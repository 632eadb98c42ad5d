import asyncio
import random

import numpy as np
import pytest

from latentgrm.errors import InputError
from latentgrm.judging import ranking
from latentgrm.protocol import JudgeOptions, Verdict
from tests.judging.scripted import larger_number, scripted_judge


def rank(judge, responses, **options):
    return judge.rank("Pick.", responses, "Big.", votes=1, **options)


@pytest.mark.parametrize("count", [2, 5, 6, 7, 16, 33])
def test_few_comparisons_recover_the_strengths(count):
    strengths = np.random.default_rng(count).permutation(np.linspace(-1.5, 1.5, count))
    judge = scripted_judge(larger_number)
    scores = rank(judge, [f"{strength:.4f}" for strength in strengths])
    assert scores == pytest.approx(1 / (1 + np.exp(-strengths)), abs=0.03)
    assert [scores[index] for index in np.argsort(strengths)] == sorted(scores)
    assert sum(judge.source.backend.batches) <= 2 * count


@pytest.mark.parametrize(("count", "matches"), [(2, 1), (8, 16), (8, 100), (200, 400)])
@pytest.mark.parametrize("certain", [False, True])
def test_the_fit_is_that_of_a_dense_newton_iteration(count, matches, certain):
    rng = np.random.default_rng(count)
    sides, ridge = rng.integers(count, size=(matches, 2)), 0.01 * rng.integers(1, 4, count)
    observed = (sides[:, 0] > sides[:, 1]).astype(float) if certain else rng.random(matches)
    design, strengths = np.eye(count)[sides[:, 0]] - np.eye(count)[sides[:, 1]], np.zeros(count)
    for _ in range(40):
        expected = 1 / (1 + np.exp(-design @ strengths))
        curvature = design.T * (expected * (1 - expected)) @ design + np.diag(ridge)
        step = np.linalg.solve(curvature, design.T @ (observed - expected) - ridge * strengths)
        strengths += step / max(1, np.abs(step).max())
    assert ranking._fit(sides, observed, ridge) == pytest.approx(strengths, abs=1e-11)


def test_certain_verdicts_give_finite_scores_in_order():
    judge = scripted_judge(larger_number)
    scores = rank(judge, [str(1000 * n) for n in range(8)], all_pairs=True)
    assert judge.source.backend.batches == [28]
    assert scores[0] > 0 and scores[-1] < 1 and (np.diff(scores) > 0).all()


def test_the_order_of_the_responses_has_no_effect():
    judge, responses = scripted_judge(), [str(n) for n in range(9)]
    scores = dict(zip(responses, rank(judge, responses), strict=True))
    random.Random(0).shuffle(responses)
    assert rank(judge, responses) == [scores[response] for response in responses]


def test_equal_answers_share_a_score_and_missing_ones_get_none():
    judge = scripted_judge(larger_number)
    scores = rank(judge, ["2", "<think>Hm.</think>2", "1", " ", "<think>9 and so on"])
    assert scores[0] == scores[1] > scores[2] > scores[3] == scores[4] == 0
    assert judge.source.backend.batches == [1]


@pytest.mark.parametrize(("responses", "scores"), [([], []), (["1"], [0.5]), (["", ""], [0, 0])])
def test_nothing_to_compare(responses, scores):
    assert rank(scripted_judge(), responses) == scores


@pytest.mark.parametrize("responses", ["one text", ["1", None]])
def test_responses_must_be_a_list_of_texts(responses):
    with pytest.raises(InputError, match="text"):
        rank(scripted_judge(), responses)


def chances(kind, truths, rng):
    """Of each response against each other."""
    gaps, noise = truths[:, None] - truths, np.triu(rng.normal(size=(len(truths),) * 2), 1)
    noise = noise - noise.T
    log_odds = {"exact": 12 * np.sign(gaps), "noisy": 2 * gaps + noise, "arbitrary": 9 * noise}[kind]
    return 1 / (1 + np.exp(-log_odds))


def played(table, order=None, **options):
    """The scores by response, and each round's matches."""
    order, rounds = range(len(table)) if order is None else order, []

    def read(pairs):
        rounds.append([(int(pair.response_a), int(pair.response_b)) for pair in pairs])
        return [Verdict(None, table[match], 0, 0) for match in rounds[-1]]

    tournament = ranking.Tournament("Pick.", list(map(str, order)), None, JudgeOptions(), **options)
    (verdicts,) = ranking.play([tournament], read)
    assert len(verdicts) == sum(map(len, rounds)) <= tournament.most_pairs
    return np.array(tournament.scores(verdicts))[np.argsort(order)], rounds


@pytest.mark.parametrize("kind", ["exact", "noisy", "arbitrary"])
@pytest.mark.parametrize("count", [2, 3, 5, 6, 7, 12, 32, 256])
def test_rounds_keep_to_their_budget_whatever_the_order(kind, count):
    rng = np.random.default_rng(count)
    table = chances(kind, rng.normal(size=count).round(1), rng)
    scores, rounds = played(table)
    matches = [frozenset(match) for matches in rounds for match in matches]
    assert len(rounds) <= 4 and len(set(matches)) == len(matches) <= 2 * count
    assert set(map(len, matches)) == {2} and ((scores > 0) & (scores < 1)).all()
    shuffled, again = played(table, rng.permutation(count))
    assert again == rounds and (shuffled == scores).all()


def test_slight_changes_in_the_verdicts_do_not_change_who_meets():
    rng = np.random.default_rng(0)
    table = chances("exact", rng.integers(6, size=32), rng)
    assert played(np.clip(table + rng.uniform(-1e-3, 1e-3, table.shape), 0, 1))[1] == played(table)[1]


def test_nothing_is_asked_that_follows_and_few_levels_are_found_with_less_than_the_budget():
    counts = []
    for rng in map(np.random.default_rng, range(20)):
        truths, at_least = rng.integers(4, size=8), np.eye(8, dtype=bool)
        scores, rounds = played(chances("exact", truths, rng))
        for matches in rounds:
            assert not any(at_least[match] or at_least.T[match] for match in matches)
            for first, second in matches:
                at_least[first, second] = truths[first] >= truths[second]
                at_least[second, first] = truths[second] >= truths[first]
            at_least = np.linalg.matrix_power(at_least, 8)
        assert (np.sign(scores[:, None] - scores) == np.sign(truths[:, None] - truths)).all()
        counts.append(sum(map(len, rounds)))
    assert np.mean(counts) < 13


def test_equally_good_responses_end_it_after_one_round():
    scores, rounds = played(np.full((16, 16), 0.51))
    assert list(map(len, rounds)) == [16] and set(scores) == {0.5}


@pytest.mark.parametrize(("chance", "later"), [(0.99, False), (0.7, True)])
def test_only_confident_wins_are_chained(chance, later):
    (ring,) = played(np.full((8, 8), 0.5))[1]
    truths = np.argsort([first for first, _ in ring])  # Each beats its neighbour, all the way down.
    table = 0.5 + (chance - 0.5) * np.sign(truths[:, None] - truths)
    assert (len(played(table)[1]) > 1) == later


def test_a_cycle_of_confident_wins_settles_nothing():
    _, rounds = played(np.ones((8, 8)))  # The first shown wins, all round the ring.
    assert len(rounds) > 1 and sum(map(len, rounds)) == 16


def test_a_best_response_is_found_and_each_is_shown_on_both_sides_alike():
    found, imbalances = [], []
    for rng in map(np.random.default_rng, range(40)):
        truths = rng.permutation(16)
        scores, rounds = played(chances("exact", truths, rng))
        found.append(truths[scores == scores.max()].tolist() == [15])
        first, second = (np.bincount(side) for side in np.concatenate(rounds).T)
        imbalances.append(np.abs(first - second).mean())
    assert np.mean(found) >= 0.9 and np.mean(imbalances) < 0.9


def test_all_pairs_are_one_round():
    _, (matches,) = played(np.full((9, 9), 0.5), all_pairs=True)
    assert len(set(map(frozenset, matches))) == 36


def test_the_async_rounds_are_the_plain_ones():
    judge, responses = scripted_judge(), list(map(str, range(9)))
    assert asyncio.run(judge.arank("Pick.", responses, "Big.", votes=1)) == rank(judge, responses)
    batches = judge.source.backend.batches
    assert batches[:4] == batches[4:] == [9, 3, 3, 3]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_two_responses_that_overflow_together_are_refused_before_any_round(asynchronous):
    judge = scripted_judge(larger_number, max_prompt_tokens=200)
    # The longest in characters are not the longest in tokens.
    wordy, dense = ([f"{n} {word * 30}" for n in (8, 9)] for word in ("color ", "qz!"))
    responses = ["1", "2", "3", "4", *wordy]
    assert len(rank(judge, [*responses, dense[0]])) == 7
    judge.source.backend.batches.clear()
    with pytest.raises(InputError, match="responses 6 and 7: the prompt has"):
        if asynchronous:
            asyncio.run(judge.arank("Pick.", [*responses, *dense], "Big."))
        else:
            rank(judge, [*responses, *dense])
    assert judge.source.backend.batches == []


def test_the_two_longest_meet_in_the_first_round():
    for count in range(12, 20):
        responses = [*map(str, range(count)), "a long one", "a longer one"]
        pairs = ranking.Tournament("Pick.", responses, None, JudgeOptions()).pairs
        assert set(responses[-2:]) in [{pair.response_a, pair.response_b} for pair in pairs]
