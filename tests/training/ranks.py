"""Runs on each rank: several `latentgrm` commands for the price of one start, as a JSON file lists them.

A job has `words` and may have `fsdp`, `interrupt` (a stage and a step), `full_disk` (a rank and the name
of a file that it cannot write) and `refusal` (a rank whose backend fails, and in which stage). Each rank
writes every job's exit code, last message and `counted_work` beside the list.
"""

import errno
import io
import json
import os
import sys
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState

from latentgrm.cli import main
from latentgrm.errors import InputError
from latentgrm.interpretation.explaining import fidelity
from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.launching.cluster_trainer import ClusterTrainer
from latentgrm.launching.run_folder import RunFolder
from latentgrm.training.pipeline import interpreter_stages, stages

RANK = int(os.environ.get("RANK", 0))


def counted_work(patch, refusal=None):
    """Fills with this process's plans in each stage, and the other work that the ranks divide."""
    counts, begun = Counter(), []

    def stage(self, name, *args, original=RunFolder.stage, **options):
        begun.append(name)
        return original(self, name, *args, **options)

    def run_plans(self, plans, original=TransformersBackend.run):
        if refusal == [RANK, begun[-1]]:
            raise InputError("this backend refuses")
        counts[begun[-1]] += len(plans)
        return original(self, plans)

    def count(module, name, size=lambda *_: 1):
        original = getattr(module, name)
        patch.setattr(module, name, lambda *args: counts.update({name: size(*args)}) or original(*args))

    patch.setattr(RunFolder, "stage", stage)
    patch.setattr(TransformersBackend, "run", run_plans)
    count(stages, "read_splits")
    count(fidelity, "rouge_l")
    count(interpreter_stages, "read_hidden_states", lambda *args: len(args[-1]))
    return counts


def run(job, patch):
    def step(self, *args, original=ClusterTrainer.training_step):
        stage = Path(self.args.output_dir).parent.name.rpartition("-")[0]
        if job.get("interrupt") == [stage, self.state.global_step]:
            raise KeyboardInterrupt
        layers = [weight for name, weight in self.model.named_parameters() if ".layers." in name]
        launchers.add(type(self.model_wrapped).__name__)
        assert all(hasattr(weight, "placements") == bool(self.sharded) for weight in layers)
        return original(self, *args)

    def save(content, path, original=torch.save, **options):
        if job.get("full_disk") == [RANK, Path(str(path)).name]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(content, path, **options)

    launchers, work = set(), counted_work(patch, job.get("refusal"))
    patch.setattr(ClusterTrainer, "training_step", step)
    patch.setattr(torch, "save", save)
    if "fsdp" in job:
        patch.setenv("ACCELERATE_USE_FSDP", str(job["fsdp"]))
    with redirect_stderr(io.StringIO()) as errors:
        code = main(job["words"])
    message = errors.getvalue().rpartition("latentgrm: ")[2]
    return {"code": code, "message": message, "by": sorted(launchers), "work": work}


def let_deepspeed_use_cpus():
    """DeepSpeed itself runs on gloo. It is accelerate that takes a CPU to mean DDP."""
    backend = PartialState._prepare_backend
    PartialState._prepare_backend = lambda self, _, *args: backend(self, True, *args)
    PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    partial, accelerator = PartialState.__init__, AcceleratorState.__init__
    PartialState.__init__ = lambda self, cpu=False, **kwargs: partial(self, False, **kwargs)
    AcceleratorState.__init__ = lambda self, *args, cpu=False, **kwargs: accelerator(self, *args, **kwargs)


if __name__ == "__main__":
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        let_deepspeed_use_cpus()
    path, outcomes = Path(sys.argv[1]), {}
    for name, job in json.loads(path.read_text()).items():
        with pytest.MonkeyPatch.context() as patch:
            outcomes[name] = run(job, patch)
    path.with_name(f"rank{RANK}.json").write_text(json.dumps(outcomes))
