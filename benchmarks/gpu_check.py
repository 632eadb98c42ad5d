"""Everything that needs a GPU, in parts that can stop at any time and go on where they stopped.

python -m benchmarks.gpu_check            # All parts, one after another.
python -m benchmarks.gpu_check --once     # Ten minutes at most. The exit status is 75 while work is left.

Each finished part writes its figures and the hardware to OUTPUT/figures/PART.json.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import parser_for
from benchmarks.judging.speed import SECTIONS

ROOT = Path(__file__).parents[1]
WORK_IS_LEFT = 75
_UNFIT_JUDGE = 3
_ALONE = "--verdict_only null --explicit null"
_STAGE1 = "--targets encoder --chunking.method semantic --chunking.rate 8 --stage1.learning_rate 2e-4"
_STAGE1 += " --stage1.max_steps 1000 --stage1.per_device_train_batch_size 16 --trainer.surprise_weight 0"
BASELINES = ("verdict_only", "explicit")
ARMS = {
    "direct": _ALONE,
    **dict.fromkeys(BASELINES, ""),
    "anchor": f"{_ALONE} {_STAGE1} --anchor.max_steps 500 --stage1.anchor_weight 1"
    " --stage2.noisy_targets true",
    "paper": f"{_ALONE} {_STAGE1} --judge.noise_scale 1 --stage2.noisy_targets true --stage2.kl_weight 1"
    " --stage2.early_readouts 0",
}
_SHORT = "--trainer.max_steps 2 --stage1.max_steps 2 --stage1.min_distinct_tokens 0"
_TINY = (
    "--model null --lora null --from_scratch.num_hidden_layers 1 --chunking.method fixed --chunking.rate 64"
    " --trainer.global_batch_size 2 --trainer.per_device_train_batch_size 2 --judge.max_steps 12"
)


@dataclass(frozen=True)
class Part:
    arguments: list[str]
    """Of Python."""
    report: Path | None = None
    """Where a training run leaves its figures. Other parts print theirs."""


def list_parts(args: argparse.Namespace) -> dict[str, Part]:
    data, on_gpu = args.output / "data", torch.cuda.is_available()

    def training(name: str, flags: str, launcher: str = "") -> Part:
        flags += f" {_SHORT} {_TINY}" * args.tiny + " --anchor.max_steps 2" * (args.tiny and name == "anchor")
        command = ["benchmarks.accuracy.one_baseline", name] if name in BASELINES else ["latentgrm", "train"]
        words = [*launcher.split(), "-m", *command, str(ROOT / "recipes/sentences/smollm2.yaml")]
        for split in ("train", "validation", "test"):
            words += [f"--data.{split}", str(data / f"{split}.jsonl")]
        words += ["--output_dir", str(args.output / name), *flags.split(), *args.overrides]
        return Part(words, args.output / name / "report/report.json")

    count = ["--count", "8"] * args.tiny
    prepare = [str(ROOT / "recipes/sentences/prepare.py"), *args.texts, "--column", args.column, *count]
    parts = {"data": Part([*prepare, "--output", str(data)])}
    parts |= {name: training(name, flags) for name, flags in ARMS.items()}
    # With a launcher, even one process joins a group. On a CPU, two join over Gloo in place of NCCL.
    launcher = f"-m torch.distributed.run --standalone --nproc_per_node {torch.cuda.device_count() or 2}"
    parts["nccl"] = training("nccl", f"{_STAGE1} {_SHORT} --stage2.eval_steps 1", launcher)
    model = ["--model", "tiny" if args.tiny else "qwen3-8b"]
    for section in ["latency"] if args.tiny else SECTIONS:
        flags = ["--quick", "--json", "--sections", section, "--plot", str(args.output / "judge_speed.png")]
        parts[f"judge_{section}"] = Part(["-m", "benchmarks.judging.speed", *model, *flags])
    trained = [str(args.output / "direct/judge"), str(data / "test.jsonl")]
    like = args.like or trained
    engine = [word for option in args.backend_option for word in ("--backend-option", option)]
    replay = [
        "-m",
        "benchmarks.judging.replayed",
        *like,
        *model,
        *["--pairs", "4", "--repeats", "1"] * args.tiny,
    ]
    if args.like or not args.tiny:  # A rehearsal's judge is not calibrated.
        parts["replay_transformers"] = Part(replay)
    if on_gpu and find_spec("vllm") and not args.tiny:
        parts["replay_vllm"] = Part([*replay, "--backend", "vllm", *engine])
        parts["replay_fp8"] = Part([*parts["replay_vllm"].arguments, "--backend-option", "quantization=fp8"])
        sharing = ["--backend-option", 'additional_config={"share_votes": true}']
        parts["replay_shared"] = Part([*parts["replay_vllm"].arguments, *sharing, "--methods", "paper"])
        parts["host"] = Part(["-m", "benchmarks.judging.vllm_host", like[0]])
        ways = ["--limit", "1000", "--ways", "bfloat16", "vllm", "fp8", "shared"]
        parts["flips"] = Part(["-m", "benchmarks.judging.flips", *trained, *ways, *engine])
    flags = ["--examples", "8", "--checkpointing"] if on_gpu and not args.tiny else ["--examples", "1"]
    parts["train_speed"] = Part(["-m", "benchmarks.training.speed", *model, *flags])
    return parts


def run_part(part: Part, log: Path, seconds: float) -> dict[str, Any] | None:
    """Its outcome, or None if its time ran out."""
    env = os.environ | ({} if "torch.distributed.run" in part.arguments else _one_gpu())
    with log.open("a") as errors:
        process = subprocess.Popen(
            [sys.executable, *part.arguments], stdout=subprocess.PIPE, stderr=errors, text=True, env=env
        )
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # A launcher passes it on. Checkpoints survive any kill.
            process.communicate()
            return None
    last_line = log.read_text().strip().rpartition("\n")[2]
    if part.report and (process.returncode in (0, _UNFIT_JUDGE) or "latents collapsed" in last_line):
        figures = json.loads(part.report.read_bytes()) if part.report.exists() else None
        return {"figures": figures, "finding": last_line if process.returncode else None}
    if process.returncode:
        return {"error": last_line}
    return {"figures": json.loads(output) if output.startswith("{") else output.splitlines()}


def _one_gpu() -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def hardware() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    libraries = {name: version(name) for name in ("latentgrm", "torch", "transformers", "trl")}
    return {"gpus": gpus, "cpu": f"{platform.machine()}, {os.cpu_count()} cores", **libraries}


def summarise(figures: Path) -> None:
    """The aim is a latent judge at 95%, and 5 points ahead of the verdict-only judge."""
    for name in ARMS:
        if (path := figures / f"{name}.json").exists():
            outcome = json.loads(path.read_bytes())
            scores = (outcome["figures"] or {}).get("scores", {})
            rows = "; ".join(f"{label} {row['accuracy']:.1%}" for label, row in scores.items())
            print(f"{name}: {rows} {outcome['finding'] or ''}", file=sys.stderr)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu_check"))
    parser.add_argument(
        "--texts", nargs="+", default=["openai/gsm8k:main"], help="files or hub datasets of prose"
    )
    parser.add_argument("--column", default="question", help="the column that holds it")
    parser.add_argument("--parts", nargs="+", metavar="PART", help="only these, after `data`")
    parser.add_argument("--once", action="store_true", help="stop after --minutes")
    parser.add_argument("--minutes", type=float, default=9, help="with --once (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="tiny models and two steps: a rehearsal on a CPU")
    parser.add_argument("--like", nargs=2, metavar=("JUDGE", "PAIRS"), help="to replay, in place of `direct`")
    parser.add_argument("--backend-option", action="append", default=[], metavar="KEY=VALUE", help="for vLLM")
    parser.add_argument("--overrides", nargs=argparse.REMAINDER, default=[], help="of the recipe")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("no GPU is visible. --tiny rehearses on a CPU")
    parts = list_parts(args)
    if unknown := set(args.parts or ()) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}; there are {', '.join(parts)}")

    (figures := args.output / "figures").mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic() + (60 * args.minutes if args.once else 1e6), False
    for name in ("data", *(args.parts or parts)):
        if (path := figures / f"{name}.json").exists():
            continue
        log = args.output / f"{name}.log"
        print(f"{name}: running, with its log in {log}", file=sys.stderr)
        if (outcome := run_part(parts[name], log, max(0, deadline - time.monotonic()))) is None:
            print(f"{name}: out of time. Run the same command again.", file=sys.stderr)
            return WORK_IS_LEFT
        if "error" in outcome:  # It is tried again next time, and the other parts go on.
            print(f"{name} failed: {outcome['error']}", file=sys.stderr)
            if name == "data":
                return 1
            failed = True
        else:
            path.write_text(json.dumps({"hardware": hardware(), "tiny": args.tiny, **outcome}, indent=1))
    summarise(figures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
