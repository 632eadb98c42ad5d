import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from latentgrm.rewards import JudgeReward
from tests.rewards.training import RUBRIC, all_rewards, in_rounds, train


def check_against_whole_groups(judge, calls):
    """The first call is a training step, and the second an evaluation."""
    assert len(calls) == 2
    for call, size in zip(calls, (4, 2), strict=True):
        completions = call["completions"]
        groups = [completions[start : start + size] for start in range(0, len(completions), size)]
        assert len(groups) == 3
        for reward, given in zip(all_rewards(judge), call["rewards"], strict=True):
            assert given == pytest.approx(
                np.ravel(reward.score_groups(call["prompts"][::size], groups)), abs=1e-4
            )
    assert np.min(calls[0]["rewards"]) >= 0 and np.std(calls[0]["rewards"], axis=1).min() > 0


@pytest.mark.parametrize(("algorithm", "conversational"), [("grpo", True), ("rloo", False)])
def test_each_reward_trains_and_logs(random_judge, tmp_path, algorithm, conversational):
    trainer, calls = train(random_judge, all_rewards(random_judge), tmp_path, 12, algorithm, conversational)
    check_against_whole_groups(random_judge, calls)
    log = trainer.state.log_history[0]
    assert log["grad_norm"] > 0 and log["rewards/JudgeReward/comparisons"] == 6
    assert {"rewards/JudgeReward/length_correlation", "rewards/RadialConsensusReward/uncertainty"} <= set(log)


def test_a_completion_that_was_cut_off_scores_nothing(random_judge, tmp_path, caplog):
    trainer, calls = train(random_judge, [JudgeReward(random_judge, rubric=RUBRIC)], tmp_path, 4)
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == 1
    assert calls[0]["rewards"] == [[0] * 4] and "finished_only=False" in caplog.text


def test_two_ranks_agree_with_one_share_the_work_and_fail_together(random_judge, tmp_path):
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.rewards.training", random_judge, tmp_path],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert first["calls"][0]["prompts"] == ["Suggest a lamp."] * 6  # A group and a half.
    joined = [
        {name: one[name] + other[name] for name in ("prompts", "completions")} | {"rewards": one["rewards"]}
        for one, other in zip(first["calls"], second["calls"], strict=True)
    ]
    check_against_whole_groups(random_judge, joined)
    judged = [tuple(pair) for pair in first["judged"] + second["judged"]]
    assert len(set(judged)) == len(judged) == 2 * (3 * 6 + 3) and len(second["judged"]) >= len(judged) // 3
    assert (first["failure"], second["failure"]) == ("on rank 1: the judge is gone", "the judge is gone")
    assert np.argmin(first["alone"]) == 2
    whole, *shares = in_rounds(list("abcdefghijklmn")), first["rounds"], second["rounds"]
    assert shares[0]["rewards"] + shares[1]["rewards"] == whole["rewards"] and len(whole["batches"]) == 4
    assert np.add(shares[0]["batches"], shares[1]["batches"]).tolist() == whole["batches"]
