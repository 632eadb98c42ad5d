import json
import os
import pickle
from types import SimpleNamespace

import pytest

from latentgrm import LatentJudge
from latentgrm.errors import InputError
from latentgrm.protocol import Verdict
from latentgrm.rewards import JointConsistencyReward, JudgeReward, RadialConsensusReward, SemanticVotingReward
from tests.chat_server import chat_server
from tests.consensus.fakes import angles, letters, longer
from tests.judging.scripted import larger_number, scripted_judge
from tests.tiny import task_tokenizer

STATE = SimpleNamespace(global_step=3)


def by_number(**options):
    return JudgeReward(scripted_judge(larger_number), **{"rubric": "Big."} | options)


def test_an_unknown_or_wrong_group_size_is_refused():
    with pytest.raises(InputError, match="group_size=num_generations"):
        SemanticVotingReward(letters)(["p"] * 4, list("abcd"), trainer_state=STATE)
    for prompts in ("pppp", "ppqqqq"):
        with pytest.raises(InputError, match="groups of 3"):
            SemanticVotingReward(letters, group_size=3)(list(prompts), list(prompts))
    with pytest.raises(InputError, match="num_generations is 4"):
        by_number(group_size=2).bind(SimpleNamespace(num_generations=4))(["p"] * 4, list("1234"))


def test_a_repeated_prompt_makes_two_groups():
    assert JointConsistencyReward(group_size=2)(["p"] * 4, list("aaab")) == [1, 1, 0.5, 0.5]
    assert JointConsistencyReward()(["p"] * 4, list("aaab")) == [0.75, 0.75, 0.75, 0.25]


def test_groups_advance_together_share_their_comparisons_and_score_as_they_do_alone():
    judge, groups = scripted_judge(), [list(map(str, range(size))) for size in (9, 9, 3, 12)]
    reward = JudgeReward(judge, rubric="Big.", judge_options={"votes": 1})
    rewards = reward.score_groups(list("ppqr"), groups)
    assert judge.source.backend.batches == [9 + 3 + 12, 3 + 4, 3 + 4, 3 + 4]
    for prompt, group, scores in zip("ppqr", groups, rewards, strict=True):
        assert scores == pytest.approx(judge.rank(prompt, group, "Big.", votes=1))


def test_conversations_score_like_plain_text():
    texts = ["1", "<think>9</think>2", "", "3"]
    messages = [[{"role": "assistant", "content": text, "reasoning_content": "9"}] for text in texts]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Pick."}]}]
    rewards = by_number()(["Pick."] * 4, texts)
    assert by_number()([prompt] * 4, messages) == rewards
    assert rewards[3] > rewards[1] > rewards[0] > rewards[2] == 0


@pytest.mark.parametrize("reward", [by_number(), JointConsistencyReward(), SemanticVotingReward(letters)])
def test_a_lone_completion_gets_none(reward, caplog):
    assert reward(["p"], ["1"]) == [None] and "alone" in caplog.text
    lone, (low, high, _) = reward.score_groups(["p", "q"], [["1"], ["1", "2", "2"]])
    assert lone == [None] and low < high


def test_a_plain_prompt_may_leave_the_reasoning_open():
    rewards = by_number()(["Pick.<think>\n"] * 3, ["9 perhaps", "9</think>1", "1</think>2"])
    assert rewards[0] == 0 < rewards[1] < rewards[2]


def test_the_judge_reads_the_rows_context_and_rubrics():
    judge = scripted_judge(larger_number)
    row = {
        "system": "Be terse.",
        "history": [["Hello.", "Hi."]],
        "input": "lamps",
        "tools": [{"name": "count"}],
        "rubrics": [{"criterion": "It is big.", "points": 8}],
        "solution": "Secret.",
    }
    JudgeReward(judge)(["Count."] * 2, ["1", "2"], **{name: [value] * 2 for name, value in row.items()})
    shown = task_tokenizer().decode(judge.source.backend.requests[0].prompt)
    assert all(text in shown for text in ("Be terse.", "Hello.", "Count.", "lamps", '"count"', "It is big."))
    assert "Secret." not in shown


def test_a_rubric_function_can_leave_a_row_to_another_reward():
    reward = by_number(rubric={"p": "Big."}.get, group_size=2)
    assert [value is None for value in reward(list("qqpp"), list("1212"))] == [True, True, False, False]
    with pytest.raises(InputError, match="is empty"):
        by_number(rubric=lambda _: " ")(["p"] * 2, ["1", "2"])


@pytest.mark.parametrize("reward_class", [JudgeReward, JointConsistencyReward])
def test_the_share_of_unfamiliar_pairs_is_logged(reward_class):
    def compare_many(pairs):
        return [Verdict(None, 0.5, 1, 1, unfamiliar="odd" in (p.response_a, p.response_b)) for p in pairs]

    reward, logged = reward_class(SimpleNamespace(compare_many=compare_many), name="r"), {}
    reward(["p"] * 3, ["a", "b", "odd"], log_metric=logged.__setitem__)
    assert logged["rewards/r/unfamiliar"] == pytest.approx(2 / 3)


def test_rewards_survive_a_pickle_after_use(random_judge):
    options = {"votes": 1, "max_steps": 1}
    for reward in (
        SemanticVotingReward(letters),
        RadialConsensusReward(letters),
        JointConsistencyReward(longer),
        JudgeReward(random_judge, rubric="Red.", judge_options=options),
        JudgeReward(LatentJudge.from_pretrained(random_judge, **options), rubric=["Red."]),
    ):
        scores = reward.score_groups(["Pick."], [["red", "blue", "tiny red"]])
        saved = pickle.dumps(reward.bind(lambda: "a trainer"))
        assert len(saved) < 5000
        assert pickle.loads(saved).score_groups(["Pick."], [["red", "blue", "tiny red"]]) == scores


def test_a_judge_that_is_given_no_rubric_gets_one_from_its_rubric_model(random_judge):
    with chat_server(lambda _: "1. The color must be red.") as writer:
        options = {"votes": 1, "max_steps": 2}
        own = JudgeReward(random_judge, group_size=2, judge_options=options | {"rubric_model": writer.url})
        given = JudgeReward(
            random_judge, group_size=2, judge_options=options, rubric="1. The color must be red."
        )
        batch = {"prompts": ["Suggest a lamp."] * 2, "completions": ["It is red.", "It is blue."]}
        assert own(**batch) == own(**batch) == given(**batch)
    assert len(writer.requests) == 1


def test_a_rubric_comes_from_its_column_or_is_written_once():
    written, judge = [], scripted_judge(larger_number)
    reward = JudgeReward(
        judge, rubric=lambda prompt: written.append(prompt) or "Made.", rubric_column="c", group_size=2
    )
    for _ in range(2):
        reward(list("ppppqq"), list("123456"), c=[None] * 4 + ["Own."] * 2)
    shown = {
        task_tokenizer().decode(request.prompt).split("\nResponse A")[0]
        for request in judge.source.backend.requests
    }
    assert written == ["p"] and shown == {"<|user|>p\nRubric:\nMade.", "<|user|>q\nRubric:\nOwn."}
    with pytest.raises(InputError, match="no rubric"):
        JudgeReward(judge)(["p"] * 2, ["1", "2"])


class Remote:
    """Like a server, it tells of an over-long pair only by its verdict."""

    def __init__(self, source):
        self.decide, self.description = source.decide, source.description


@pytest.mark.parametrize("reward_class", [JudgeReward, JointConsistencyReward])
@pytest.mark.parametrize("is_remote", [False, True])
def test_overflowing_never_pays(reward_class, is_remote):
    judge, logged = scripted_judge(larger_number), {}
    reward = reward_class(LatentJudge(Remote(judge.source)) if is_remote else judge, rubric="Big.")
    rewards = reward(
        ["p"] * 4, ["1", "2", "9" + " red" * 300, "9" + " red" * 3000], log_metric=logged.__setitem__
    )
    assert rewards[1] > rewards[0] > rewards[2] == rewards[3] == 0
    assert logged[f"rewards/{reward_class.__name__}/overlong"] == 0.5


def test_responses_that_the_judge_cannot_tell_apart_get_equal_rewards():
    assert len(set(by_number()(["p"] * 8, [f"1.00{digit}" for digit in range(8)]))) == 1
    rewards = by_number()(["p"] * 9, [f"{number} {word}" for number in (0, 1, 2) for word in "abc"])
    assert [len(set(rewards[start : start + 3])) for start in (0, 3, 6)] == [1, 1, 1]
    assert rewards[0] < rewards[3] < rewards[6]


def test_an_abstaining_group_gives_no_advantage():
    assert RadialConsensusReward(angles, abstain_above=0.5)(["p"] * 4, ["0", "90", "200", ""]) == [
        0.5
    ] * 3 + [0]


def test_length_is_correlated_within_groups():
    logged = {}
    completions = ["1", "2 x", "", "1 " + "x" * 90, "2 " + "x" * 92, ""]
    by_number(group_size=3, name="judge")(list("pppqqq"), completions, log_metric=logged.__setitem__)
    assert logged["rewards/judge/length_correlation"] == pytest.approx(1)
    assert logged["rewards/judge/blank"] == pytest.approx(1 / 3)


def test_a_logged_comparison_can_be_replayed(random_judge, tmp_path):
    path, options = tmp_path / "log" / "comparisons.jsonl", {"votes": 1, "max_steps": 3}
    reward = JudgeReward(random_judge, rubric="Red.", group_size=3, log_file=path, judge_options=options)
    completions = ["red", "blue", "tiny"]
    rewards = dict(zip(completions, reward(["p"] * 3, completions, trainer_state=STATE), strict=True))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["step"], line["reward_a"]) for line in lines] == [
        (3, rewards[line["response_a"]]) for line in lines
    ]
    verdicts = [Verdict.from_dict(line["verdict"]) for line in lines]
    replayed = LatentJudge.from_pretrained(random_judge, **options).replay_many(lines, verdicts)
    assert len(lines) == 3 and [v.p_a for v in replayed] == pytest.approx([v.p_a for v in verdicts], abs=1e-4)


def test_ranks_do_not_each_start_a_vllm_engine(random_judge, monkeypatch):
    monkeypatch.setattr("latentgrm.rewards.training_judge.rank_and_count", lambda: (1, 2))
    reward = JudgeReward(random_judge, rubric="Red.", judge_options={"backend": "vllm", "votes": 1})
    with pytest.raises(InputError, match="latentgrm serve"):
        reward.score_groups(["Suggest a lamp."], [["It is red.", "It is blue."]])


def test_models_load_whole_under_sharded_training(monkeypatch):
    from transformers.integrations import deepspeed

    zero3, seen = SimpleNamespace(is_zero3=lambda: True), []
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: zero3)
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "1")

    def encoder(texts):
        seen.append(
            (deepspeed.is_deepspeed_zero3_enabled(), os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING"))
        )
        return letters(texts)

    SemanticVotingReward(encoder, group_size=2)(["p"] * 2, ["a", "b"])
    encoder([])
    assert seen == [(False, None), (True, "1")]


@pytest.mark.slow
def test_a_served_judge_gives_the_rewards_of_a_local_one(random_judge, tmp_path):
    from tests.vllm_engine.harness import server

    options = {"rubric": "Red.", "judge_options": {"votes": 1, "max_steps": 2}}
    group = ["red", "blue", "", "tiny red", "red " * 400]
    (expected,) = JudgeReward(random_judge, **options).score_groups(["Pick."], [group])
    with server(random_judge, tmp_path / "log") as running:
        (rewards,) = JudgeReward(running.url, **options).score_groups(["Pick."], [group])
    assert rewards == pytest.approx(expected, abs=1e-3) and rewards[2] == rewards[4] == 0 < rewards[0]
