"""Real GRPO and RLOO steps with every reward. As a script, it is one rank of two."""

import json
import os
import sys
from pathlib import Path

import huggingface_hub
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from latentgrm.judging.sources.local import LocalSource
from latentgrm.rewards import JointConsistencyReward, JudgeReward, RadialConsensusReward, SemanticVotingReward
from tests.consensus.fakes import letters
from tests.judging.scripted import scripted_judge
from tests.tiny import task_tokenizer

RUBRIC = "1. The color must be red."


def all_rewards(judge):
    judged = {"rubric": RUBRIC, "judge_options": {"votes": 1, "max_steps": 1}, "finished_only": False}
    return [
        SemanticVotingReward(letters, finished_only=False),
        RadialConsensusReward(letters, finished_only=False),
        JointConsistencyReward(judge, **judged),
        JudgeReward(judge, tie_margin=0, **judged),
    ]


def train(model, rewards, folder, rows_each, algorithm="grpo", conversational=False, columns=None):
    """One step on the prompts a, a, b in groups of four, then an evaluation in groups of two.

    Returns the trainer and, for each call of the rewards, this rank's rows and the rewards of all ranks.
    """
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    config_class, trainer_class = (
        (GRPOConfig, GRPOTrainer) if algorithm == "grpo" else (RLOOConfig, RLOOTrainer)
    )
    prompts = ["Suggest a lamp.", "Suggest a lamp.", "Describe a vase."]
    data = Dataset.from_dict(
        {"prompt": [[{"role": "user", "content": p}] if conversational else p for p in prompts]}
        | (columns or {})
    )
    config = config_class(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=rows_each,
        per_device_eval_batch_size=rows_each // 2,
        num_generations=4,
        num_generations_eval=2,
        max_completion_length=5,
        generation_kwargs={"suppress_tokens": task_tokenizer().all_special_ids},  # None ends early.
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        beta=0.0,
    )
    trainer = trainer_class(str(model), rewards, config, train_dataset=data, eval_dataset=data)
    calls, calculate = [], trainer._calculate_rewards

    def recording(inputs, prompts, completions, ids):
        gathered = calculate(inputs, prompts, completions, ids)
        calls.append({"prompts": prompts, "completions": completions, "rewards": gathered.T.tolist()})
        return gathered

    trainer._calculate_rewards = recording
    trainer.train()
    trainer.evaluate()
    return trainer, calls


def in_rounds(completions):
    """Groups of seven, which take several rounds."""
    judge = scripted_judge()
    rewards = JudgeReward(judge, rubric=RUBRIC, group_size=7)(["Pick."] * len(completions), completions)
    return {"rewards": rewards, "batches": judge.source.backend.batches}


def one_of_two_ranks(model, folder):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    rounds = in_rounds(list("abcdefghijklmn")[rank * 7 : rank * 7 + 7])
    judged, decide = [], LocalSource.decide

    def counting(source, pairs, options):
        judged.extend([id(source), pair.instruction, pair.response_a, pair.response_b] for pair in pairs)
        return decide(source, pairs, options)

    LocalSource.decide = counting
    rewards = all_rewards(model)
    _, calls = train(model, rewards, folder, rows_each=6)

    def failing(source, pairs, options):
        if rank == 1:
            raise ConnectionError("the judge is gone")
        return decide(source, pairs, options)

    LocalSource.decide = failing
    reward = JudgeReward(model, rubric=RUBRIC, group_size=4, judge_options={"max_steps": 0})
    try:
        outcome = reward(["Pick."] * 2, [f"{rank} a", f"{rank} b"])
    except ConnectionError as error:
        outcome = str(error)
    alone = rewards[0].score_groups(["Pick."], [["a", "a", "b"]]) if rank == 0 else None
    sources = list(dict.fromkeys(source for source, *_ in judged))
    judged = [[sources.index(source), *pair] for source, *pair in judged]
    report = {"calls": calls, "judged": judged, "failure": outcome, "alone": alone, "rounds": rounds}
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_of_two_ranks(*sys.argv[1:])
