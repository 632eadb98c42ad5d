"""`make gpu-check`, rehearsed on tiny models."""

import json
import subprocess
import sys
from itertools import product

from tests.training.helpers import write_rows


def test_every_part_writes_its_figures_and_a_stopped_check_goes_on(tmp_path):
    parts = product(["Farmers", "Pilots", "Bakers"], ["count", "carry", "paint", "sell"], range(2, 40), ".?")
    rows = [{"question": f"{who} often {verb} {count} boxes, alone{end}"} for who, verb, count, end in parts]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--output", tmp_path / "check"]
    command += ["--texts", write_rows(tmp_path / "texts.jsonl", rows)]

    assert subprocess.run([*command, "--once", "--minutes", "0.03"]).returncode == 75
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "data: running" not in finished.stderr
    saved = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "check/figures").iterdir()}
    arms = {"direct", "verdict_only", "explicit", "anchor", "paper"}
    assert saved.keys() == {"data", *arms, "nccl", "judge_latency", "train_speed"}
    assert all(part["hardware"]["torch"] and part["figures"] for part in saved.values())
    scored = {
        label for arm in ("direct", "verdict_only", "explicit") for label in saved[arm]["figures"]["scores"]
    }
    assert {"Verdict only", "Explicit, greedy", "Latent, no latents"} <= scored
    phases = {
        arm: [(tmp_path / "check" / arm / name).exists() for name in ("anchor", "joint")] for arm in saved
    }
    assert [phases[arm] for arm in ("direct", "anchor", "paper")] == [[0, 0], [1, 1], [0, 1]]
