"""Every stage of a recipe, in order. A rerun skips what is finished and resumes what is not."""

import logging
import sys
from contextlib import redirect_stdout
from datetime import timedelta
from typing import Any

import datasets
import huggingface_hub
import torch
import transformers
from accelerate import PartialState

from latentgrm.training.interpreter_stages import InterpreterStages
from latentgrm.training.judge_stages import JudgeStages
from latentgrm.training.recipe import Recipe
from latentgrm.training.report import print_report
from latentgrm.training.run_folder import on_main_process

_LONGEST_WAIT = timedelta(hours=6)
"""Other processes wait while the first chunks the data or scores the judges."""


def start_run() -> PartialState:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # Stock TRL trainers would report to the Hub.
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)
    if not state.is_main_process:
        logging.getLogger("latentgrm").setLevel(logging.ERROR)
    return state


def train(recipe: Recipe) -> dict[str, Any]:
    """Run a recipe, print its report and return it. The judge is in `recipe.output_dir / "judge"`."""
    state = start_run()
    judge = JudgeStages(recipe, state.num_processes)
    parts: list[JudgeStages | InterpreterStages]
    parts = [judge] if recipe.interpreter is None else [judge, InterpreterStages(judge)]
    sources = [recipe.model, recipe.data.train, recipe.data.validation, recipe.data.test]
    names = [name for part in parts for name in part.names]
    report: dict[str, Any] = {}
    with judge.run.locked(), redirect_stdout(sys.stderr):  # Trainers print their logs.
        on_main_process(lambda: judge.run.claim(names, filter(None, sources)))
        for part in parts:
            report |= part.run_stages()
    if state.is_main_process:
        print_report(report)
    return report
