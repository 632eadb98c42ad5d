"""Two CPU ranks against one process, launched with the accelerate configs that users get."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from latentgrm.cli import main
from latentgrm.data import task
from tests.tiny import task_tokenizer
from tests.training.helpers import save_small_recipe, write_rows

ROOT = Path(__file__).parents[2]
TRAINED = ("explicit", "anchor", "encoder", "decoder", "joint", "stage2", "interpreter")
FIGURES = ("loss", "grad_norm", "kl", "eval_loss", "eval_top_weight", "eval_score")
HALF = ["--dtype", "bfloat16", "--trainer.bf16", "true"]
EVERY_WEIGHT = ["--lora", "null", "--explicit", "null", "--interpreter", "null", "--anchor", "null"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A recipe and its run on one process. No count of records divides among the ranks or into batches."""
    folder = tmp_path_factory.mktemp("cluster")
    rows = list({row["instruction"]: row for row in task.generate_records(99, seed=3)}.values())
    data = {
        "train": write_rows(folder / "train.jsonl", rows[:5]),
        "validation": write_rows(folder / "validation.jsonl", rows[5:8]),
    }
    trainer = {
        "max_steps": 3,
        "global_batch_size": 4,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,  # AdamW would blow the rounding of a tiny gradient up to a whole step.
        "warmup_steps": 0,
        "logging_steps": 1,
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
    }
    sections = {"verdict_only": None, "stage2": {}, "interpreter": {}, "fidelity": {"pairs": 1}}
    stage1 = {"anchor_weight": 1, "min_distinct_tokens": 0}
    # Short thoughts, as each step of an untrained judge multiplies the rounding before it.
    judge = {"template": task.TEMPLATE, "max_steps": 3, "top_k": len(task_tokenizer()) - 1}
    chunking = {"method": "fixed", "rate": 64}
    recipe = save_small_recipe(
        folder, data, trainer=trainer, stage1=stage1, judge=judge, chunking=chunking, **sections
    )
    assert main(["train", recipe]) == 0
    return recipe, folder / "run"


def launch(config, *words):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes=2",
        "--main_process_port=0",
    ]
    command += ["--config_file", ROOT / "recipes" / "accelerate" / f"{config}.yaml", "-m", *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=ROOT)
    assert result.returncode == 0, "\n".join(result.stderr.partition("Traceback")[2].splitlines()[:200])


def launch_jobs(config, folder, jobs):
    """Each job's outcome, which must be the same on both ranks."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    launch(config, "tests.training.ranks", folder / "jobs.json")
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    for name, outcome in first.items():
        assert outcome["code"] == second[name]["code"]
        assert outcome["code"] != 2 or outcome["message"] == second[name]["message"]
    return first


def assert_same_training(run, expected, stages=TRAINED, tolerance=1e-4):
    for stage in stages:
        ours, theirs = (
            {
                (entry["step"], name): entry[name]
                for entry in json.loads((folder / stage / "log.json").read_text())
                for name in entry.keys() & FIGURES
                if (stage, name) != ("explicit", "eval_loss")  # TRL's, which counts repeated examples.
            }
            for folder in (run, expected)
        )
        assert (3, "loss") in theirs and ours == pytest.approx(theirs, rel=tolerance), stage
        (path,) = (expected / stage).glob("*.safetensors")
        torch.testing.assert_close(
            load_file(run / stage / path.name), load_file(path), atol=tolerance, rtol=0
        )


def test_ddp_trains_as_one_process_does(alone, tmp_path):
    """Its steps are regrouped by tokens, so that the ranks make different numbers of passes."""
    launch(
        "ddp", "latentgrm", "train", alone[0], "--output_dir", tmp_path, "--trainer.max_pass_tokens", "200"
    )
    assert_same_training(tmp_path, alone[1])


@pytest.mark.parametrize("launcher", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_pilot_runs_under_a_launcher(alone, tmp_path, launcher):
    flags = ["--targets", "direct", "--verdict_only", "null", "--stage2.max_steps", "3", "--pilot"]
    launch(launcher, "latentgrm", "train", alone[0], "--output_dir", tmp_path, *flags)
    estimates = json.loads((tmp_path / "pilot/estimates.json").read_text())["stages"]
    assert estimates["stage2"]["steps"] == 3 and {"judge", "explicit", "report"} <= estimates.keys()


def test_fsdp2_trains_as_one_process_does_through_faults_and_changes_of_launcher(alone, tmp_path):
    words = ["train", alone[0], "--output_dir", tmp_path / "run"]
    jobs = {
        "first rank's disk": {"words": words, "full_disk": [0, "optimizer.pt"]},
        "second rank's disk": {"words": words, "full_disk": [1, "rng_state_1.pth"]},
        "to joint": {"words": words, "interrupt": ["joint", 1]},
        "on under DDP": {"words": words, "interrupt": ["joint", 2], "fsdp": False},
        "to stage2": {"words": words, "interrupt": ["stage2", 2]},
        "to the end": {"words": words},
        "diverging": {"words": [*words, "--explicit.learning_rate", "1e30", "--overwrite"]},
    }
    outcomes = launch_jobs("fsdp2", tmp_path, jobs)
    assert [outcome["code"] for outcome in outcomes.values()] == [2, 2, 130, 130, 130, 0, 1]
    assert "No space left on device" in outcomes["second rank's disk"]["message"]
    assert "not finite" in outcomes["diverging"]["message"]
    assert outcomes["to the end"]["by"] == outcomes["to joint"]["by"] == ["FSDPShardedModel"]
    assert outcomes["on under DDP"]["by"] == ["DistributedDataParallel"]
    assert_same_training(tmp_path / "run", alone[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stages", "tolerance"),
    [
        (EVERY_WEIGHT, TRAINED[2:6], 1e-4),
        # Muon orthogonalises in bfloat16.
        ([*EVERY_WEIGHT, "--muon", "true", "--trainer.learning_rate", "1e-3"], TRAINED[2:6], 0.02),
        # Two gradients add up alike in either order. Any other rounding, bfloat16 would blow up.
        (
            [
                *HALF,
                "--trainer.global_batch_size=2",
                "--trainer.max_grad_norm=0",
                "--fidelity.trained_controls=true",
            ],
            [*TRAINED, "prompt_only", "replay_hidden"],
            1e-4,
        ),
    ],
    ids=["every weight", "muon", "bfloat16"],
)
def test_fsdp2_in_other_recipes(alone, tmp_path, flags, stages, tolerance):
    words = ["train", alone[0], *flags, "--output_dir"]
    assert main([*words, str(tmp_path / "alone")]) == 0
    job = {"words": [*words, tmp_path / "run"]}
    outcomes = launch_jobs(
        "fsdp2", tmp_path, {"interrupted": job | {"interrupt": ["joint", 2]}, "resumed": job}
    )
    assert [outcome["code"] for outcome in outcomes.values()] == [130, 0]
    assert_same_training(tmp_path / "run", tmp_path / "alone", stages, tolerance)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_zero2_trains_as_one_process_does(alone, tmp_path):
    words = ["train", alone[0], "--output_dir", tmp_path / "run"]
    full = ["train", alone[0], *EVERY_WEIGHT, "--output_dir"]
    half = ["train", alone[0], *HALF, "--output_dir"]
    jobs = {
        "full disk": {"words": words, "full_disk": [1, "optimizer-1-of-2.pt"]},
        "to joint": {"words": words, "interrupt": ["joint", 2]},
        "to stage2": {"words": words, "interrupt": ["stage2", 2]},
        "to the end": {"words": words},
        "every weight": {"words": [*full, tmp_path / "full"]},
        "bf16": {"words": [*half, tmp_path / "half"]},
        "bf16, interrupted": {"words": [*half, tmp_path / "resumed"], "interrupt": ["joint", 2]},
        "bf16, resumed": {"words": [*half, tmp_path / "resumed"], "interrupt": ["stage2", 2]},
    }
    outcomes = launch_jobs("zero2", tmp_path, jobs)
    assert [outcome["code"] for outcome in outcomes.values()] == [2, 130, 130, 0, 0, 0, 130, 130]
    assert outcomes["to the end"]["by"] == ["DeepSpeedEngine"]
    assert_same_training(tmp_path / "run", alone[1])
    assert main([*full, str(tmp_path / "full-alone")]) == 0
    assert_same_training(tmp_path / "full", tmp_path / "full-alone", TRAINED[2:6])
    assert_same_training(tmp_path / "resumed", tmp_path / "half", ["joint"], tolerance=0)
    assert main([*half, str(tmp_path / "resumed")]) == 2  # One process cannot resume ZeRO's checkpoint.


def test_a_rank_may_get_pairs_alone_or_graded_responses_alone(alone, tmp_path):
    """A device's batch is one example here, so the ranks often hold different kinds."""
    flags = ["--targets=direct", "--explicit=null", "--grading.template", task.GRADING_TEMPLATE]
    words = ["train", alone[0], *flags, "--output_dir"]
    assert main([*words, str(tmp_path / "alone")]) == 0
    jobs = {"fsdp2": {"words": [*words, tmp_path / "fsdp2"]}}
    jobs["ddp"] = {"words": [*words, tmp_path / "ddp"], "fsdp": False}
    outcomes = launch_jobs("fsdp2", tmp_path, jobs)
    assert [outcome["by"] for outcome in outcomes.values()] == [
        ["FSDPShardedModel"],
        ["DistributedDataParallel"],
    ]
    for name, outcome in outcomes.items():
        assert outcome["code"] == 0
        assert_same_training(tmp_path / name, tmp_path / "alone", ["stage2", "interpreter"])
