"""A few real steps of every stage, on a sample of the records, to tell what the whole run will take."""

import gc
import math
import resource
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import DefaultFlowCallback, TrainerCallback

from latentgrm.data.writing import write_lines
from latentgrm.launching.processes import on_main_process
from latentgrm.launching.run_folder import RunFolder
from latentgrm.training.dataset.examples import is_graded
from latentgrm.training.dataset.lengths import Lengths
from latentgrm.training.estimates.eta import PILOT_STAGE, StageEstimate, print_estimates, save_estimates
from latentgrm.training.estimates.schedule import Schedule
from latentgrm.training.pipeline.data_stage import load_datasets, load_responses, save_responses
from latentgrm.training.pipeline.interpreter_stages import AllStages
from latentgrm.training.pipeline.recipe import Recipe
from latentgrm.training.pipeline.run import opened
from latentgrm.training.pipeline.stage_config import examples_for, learns_grades, stage_names
from latentgrm.training.pipeline.stages import T
from latentgrm.training.trainers.stage1 import PHASES

_TRAINING_SAMPLE, _HELD_OUT_SAMPLE = 256, 64
"""The second is for each process, as a share of it would not fill a batch."""
_MOST_STEPS, _TIMED_SECONDS = 40, 4.0
"""A stage stops at whichever comes first, after its longest batch and at least one usual step."""


def pilot(recipe: Recipe, overwrite: bool = False) -> dict[str, StageEstimate]:
    """Print and return each stage's time and memory. The real run reuses the data, and shows its ETA."""
    with opened(_Pilot, recipe, overwrite) as stages:
        on_main_process(lambda: stages.run.claim([PILOT_STAGE]))
        stages.prepare()
        scratch = recipe.output_dir / "unfinished" / PILOT_STAGE
        on_main_process(lambda: shutil.rmtree(scratch, ignore_errors=True))
        estimates = copy(stages).measure(scratch)  # The copy trades its data and folder for the sample's.
        on_main_process(lambda: shutil.rmtree(scratch))
        save_estimates(stages, estimates)
        on_main_process(lambda: print_estimates(estimates))
    return estimates


class _Pilot(AllStages):
    """A stage's estimate is the time that it took here, plus what its steps and records would add."""

    def measure(self, scratch: Path) -> dict[str, StageEstimate]:
        self._take_sample(RunFolder(scratch))
        self.estimates: dict[str, StageEstimate] = {}
        self.run.before_stage = self._begin
        self.run_stages()
        self._end()
        gc.collect()  # Trainers in cycles still map the sample's files, which NFS would then not remove.
        # The slowest process, and the fullest.
        every = gather_object([self.estimates])
        return {
            name: replace(
                estimate,
                seconds=max(each[name].seconds for each in every),
                peak_bytes=max(each[name].peak_bytes for each in every),
            )
            for name, estimate in self.estimates.items()
        }

    def _take_sample(self, scratch: RunFolder) -> None:
        train, validation = load_datasets(self.data.path).values()
        (split, held_out), lengths = self.held_out(), self.lengths
        batches = (
            self.config(name, scratch.path).per_device_train_batch_size for name in stage_names(self.recipe)
        )
        self.num_longest = min(max(batches) * self.num_processes, len(train))
        longest, rest = np.split(np.argsort(-lengths.total), [self.num_longest])
        usual = np.random.default_rng(0).permutation(rest)[:_TRAINING_SAMPLE]
        rows, graded = [*longest, *usual], is_graded(validation)
        self.num_validation = int((~graded).sum())
        self.most_held_out = _HELD_OUT_SAMPLE * self.num_processes
        few, sampled = min(self.num_validation, self.most_held_out), held_out[: self.most_held_out]
        traced = [
            min(sum(bool(r.trace) for r in part), self.recipe.fidelity.pairs) for part in (held_out, sampled)
        ]
        self.factors = {
            "train": lengths.total.sum() / lengths.total[rows].sum(),
            "validation": self.num_validation / few,
            "held_out": len(held_out) / len(sampled),
            "traced": traced[0] / max(1, traced[1]),
            # An untrained interpreter writes up to its cap, which the longest trace sets.
            "explained": traced[0] / max(1, traced[1]) * lengths.trace.mean() / lengths.trace.max(),
        }
        pairs = self.records_of("validation")[:few]

        def part(items: Any, name: str) -> Any:
            """As large a share of the graded responses as of the pairs."""
            return items[: math.ceil(len(items) / self.factors[name])]

        graded_split, responses = self.held_out_responses()
        sampled_responses = {
            graded_split: part(responses, "held_out"),
            "validation": part(load_responses(self.data.path, "validation"), "validation"),
        }

        def build(folder: Path) -> None:
            train.select(rows).save_to_disk(folder / "train")
            chosen = [*range(few), *part(np.flatnonzero(graded), "validation")]
            validation.select(chosen).save_to_disk(folder / "validation")
            for name, some in sampled_responses.items():
                save_responses(some, folder, name)
            for name, records in {"validation": pairs, split: sampled}.items():
                write_lines(
                    folder / f"{name}.jsonl", [record.to_row(self.settings.description) for record in records]
                )

        self.run, self.data = scratch, scratch.stage("sample", [], build)
        # A judge that has hardly trained does not stop, so cap it at a trajectory's usual length.
        self.settings = replace(self.settings, max_steps=math.ceil(lengths.latents.mean()))
        calibrates = self.recipe.calibration_tolerance * (self.num_validation + 1) >= 1
        self.recipe = self.recipe.model_copy(update={"calibration_tolerance": calibrates / few})

    def fit(self, name: str, trainer: Any, folder: Path) -> None:
        args, estimate = trainer.args, self.estimates[name]
        examples = examples_for(self.recipe, name, int((~self.is_graded | learns_grades(name)).sum()))
        steps, validations, saves = Schedule.of(name, args, examples, self.num_processes)
        estimate.steps = steps
        read = min(self.num_validation, args.health_examples if name in PHASES else math.inf)

        trainer.train_dataset = self._longest_first(trainer)
        args.max_steps, args.train_sampling_strategy, args.min_distinct_tokens = steps, "sequential", 0
        args.eval_strategy = args.save_strategy = args.logging_strategy = "no"
        trainer.callback_handler.callbacks[:] = [
            each for each in trainer.callback_handler.callbacks if isinstance(each, DefaultFlowCallback)
        ]
        timer = _StepTimer(validates=bool(validations) and trainer.eval_dataset is not None)
        trainer.add_callback(timer)
        super().fit(name, trainer, folder)
        estimate.seconds += (
            (steps - trainer.state.global_step) * timer.step_seconds()
            + timer.validation * (validations * read / min(read, self.most_held_out) - 1)
            + timer.save * (saves - 1)
        )

    def over_records(self, split: str, work: Callable[[], T]) -> T:
        estimate = self.estimates[self.current]
        if self.current == "judge":  # The engine's first call compiles, which is paid once.
            estimate.seconds += time.perf_counter()
            work()
            estimate.seconds -= time.perf_counter()
        start = time.perf_counter()
        result = work()
        estimate.seconds += (time.perf_counter() - start) * (self.factors[split] - 1)
        return result

    def announce_judge(self) -> None:
        """A pilot's judge has learnt nothing."""

    def _longest_first(self, trainer: Any) -> Any:
        """One step that begins with the longest examples on every process, then steps of usual ones."""
        dataset, args = trainer.train_dataset, trainer.args
        longest = np.argsort(-Lengths.of(dataset).total)[: args.per_device_train_batch_size * args.world_size]
        usual = cycle(range(self.num_longest, len(dataset)) or range(len(dataset)))
        count = _MOST_STEPS * trainer.get_total_train_batch_size(args)
        return dataset.select([*longest, *islice(usual, count - len(longest))], keep_in_memory=True)

    def _begin(self, name: str) -> None:
        if self.estimates:
            self._end()
        self.current, self.estimates[name] = name, StageEstimate(seconds=-time.perf_counter())
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak of resident memory.

    def _end(self) -> None:
        estimate = self.estimates[self.current]
        estimate.seconds += time.perf_counter()
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        estimate.peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident


class _StepTimer(TrainerCallback):
    """Times some steps after the first, then one validation and one checkpoint, and ends the training."""

    def __init__(self, validates: bool) -> None:
        self.validates, self.marks = validates, list[float]()
        self.validation = self.save = 0.0

    def step_seconds(self) -> float:
        return (self.marks[-1] - self.marks[0]) / max(1, len(self.marks) - 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())
        is_enough = any(gather_object([self.marks[-1] - self.marks[0] >= _TIMED_SECONDS]))
        if is_enough or state.global_step >= min(_MOST_STEPS, state.max_steps):
            control.should_training_stop = control.should_save = True
            control.should_evaluate = self.validates

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.validation = self.validation or time.perf_counter() - self.marks[-1]

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.save = time.perf_counter() - self.marks[-1] - self.validation
