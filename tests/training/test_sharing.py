"""Two CPU ranks divide calibration, the report and fidelity, and end where one process does."""

import json
import shutil
import subprocess
import sys

import pytest

from latentgrm.cli import main
from latentgrm.data import task
from tests.tiny import task_tokenizer
from tests.training.helpers import save_small_recipe, write_rows
from tests.training.ranks import counted_work
from tests.training.test_cluster import ROOT, launch_jobs

SHARED = ("judge", "report", "fidelity")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One process's run, and two ranks that build its last stages again from the same weights."""
    folder = tmp_path_factory.mktemp("sharing")
    rows = list({row["instruction"]: row for row in task.generate_records(199, seed=3)}.values())
    parts = {"train": rows[:5], "validation": rows[5:12], "test": rows[12:17]}
    recipe = save_small_recipe(
        folder,
        {name: write_rows(folder / f"{name}.jsonl", part) for name, part in parts.items()},
        targets="direct",
        judge={"template": task.TEMPLATE, "max_steps": 3, "top_k": len(task_tokenizer()) - 1},
        chunking={"method": "fixed", "rate": 64},
        grading={"template": task.GRADING_TEMPLATE},
        trainer={"max_steps": 1, "global_batch_size": 2, "disable_tqdm": True},
        calibration_tolerance=0.3,
        interpreter={"eval_strategy": "no"},
        fidelity={"pairs": 3, "trained_controls": True},
        **dict.fromkeys(["explicit", "anchor"]),
    )
    with pytest.MonkeyPatch.context() as patch:
        alone = counted_work(patch)
        assert main(["train", recipe]) == 0
    # A judge that differs in its last digits would have the readers trained again.
    for name, stages in {"judge": ["judge"], "scores": ["report", "fidelity"]}.items():
        shutil.copytree(folder / "run", folder / name)
        for stage in stages:
            shutil.rmtree(folder / name / stage)
    words = ["train", recipe, "--output_dir"]
    jobs = {
        "refused": {"words": [*words, folder / "scores"], "refusal": [1, "report"]},
        "scores": {"words": [*words, folder / "scores"]},
        "judge": {"words": [*words, folder / "judge", "--interpreter=null"]},
    }
    launch_jobs("ddp", folder, jobs)
    return folder, alone, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def leaves(value, path=""):
    """Nested JSON as one dict, without timings."""
    if not isinstance(value, dict | list):
        return {} if path.endswith("_per_second") else {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, each in items for name, leaf in leaves(each, f"{path}/{key}").items()}


@pytest.mark.parametrize(
    ("run", "file", "holds", "added"),
    [
        ("judge", "judge/config.json", "/latentgrm/calibration/early_exits/0/margin", {}),
        ("judge", "judge/config.json", "/latentgrm/grading/calibration/familiarity/ngrams", {}),
        ("scores", "report/report.json", "/grades/scores/Default/calibration_error", {"processes": 2}),
        ("scores", "fidelity/fidelity.json", "/rows/Replay-hidden reader/rouge_l", {}),
    ],
)
def test_the_results_are_one_processs(runs, run, file, holds, added):
    ours, theirs = (json.loads((runs[0] / name / file).read_text()) for name in (run, "run"))
    assert holds in leaves(theirs)
    assert leaves(ours) == {
        name: pytest.approx(leaf, rel=1e-4) if isinstance(leaf, float) else leaf
        for name, leaf in leaves(theirs | added).items()
    }


@pytest.mark.parametrize("work", [*SHARED, "rouge_l", "read_hidden_states"])
def test_each_rank_does_only_its_share(runs, work):
    _, alone, ranks = runs
    shares = [rank["judge" if work == "judge" else "scores"]["work"][work] for rank in ranks]
    warm_up = 2 * 10 if work == "report" else 0  # A pair a rank for nine rows, of which one judges twice.
    assert sum(shares) == alone[work] + warm_up and min(shares) >= sum(shares) / 3


def test_the_first_rank_alone_reads_the_records(runs):
    assert [rank["judge"]["work"].get("read_splits") for rank in runs[2]] == [1, None]


def test_a_fault_in_one_ranks_share_stops_both(runs):
    for rank in runs[2]:
        assert (rank["refused"]["code"], rank["refused"]["message"]) == (
            2,
            "on rank 1: this backend refuses\n",
        )


WAITING = """
import time
from datetime import timedelta
from accelerate.utils import gather_object
from torch import device, distributed
from latentgrm.launching import launch
from latentgrm.launching.processes import on_main_process

state = launch.start_run()
state.wait_for_everyone()
assert distributed.group.WORLD._get_backend(device("cpu")).options._timeout <= timedelta(hours=1)
distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
assert on_main_process(lambda: time.sleep(4) or "done") == "done"
print(f"rank {state.process_index} waited", flush=True)
time.sleep(60 * state.is_main_process)
gather_object([])
"""


def test_a_hang_times_out_but_the_main_processs_own_work_does_not(tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    result = subprocess.run(
        [*launcher, tmp_path / "waiting.py"], capture_output=True, text=True, timeout=300, cwd=ROOT
    )
    assert "rank 0 waited" in result.stdout and "rank 1 waited" in result.stdout, result.stderr
    assert result.returncode and "Timed out waiting" in result.stderr
