"""Every stage of a recipe, in order. A rerun skips what is finished and resumes what is not."""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from latentgrm.training.hub import prepare_repo, push_to_hub
from latentgrm.training.interpreter_stages import InterpreterStages
from latentgrm.training.judge_stages import JudgeStages
from latentgrm.training.launch import start_run
from latentgrm.training.preflight import check_launch, check_recipe
from latentgrm.training.processes import on_main_process
from latentgrm.training.recipe import Recipe
from latentgrm.training.report import print_report


def train(recipe: Recipe) -> dict[str, Any]:
    """Run a recipe, print its report and return it. The judge is in `recipe.output_dir / "judge"`."""
    state = start_run()
    check_launch(state.num_processes)
    check_recipe(recipe, state.num_processes)
    judge = JudgeStages(recipe, state.num_processes)
    parts: list[JudgeStages | InterpreterStages]
    parts = [judge] if recipe.interpreter is None else [judge, InterpreterStages(judge)]
    names = [name for part in parts for name in part.names]
    repos = recipe.hub.model_dump(exclude={"private"}, exclude_none=True)
    report: dict[str, Any] = {}
    with judge.run.locked(), redirect_stdout(sys.stderr):  # Trainers print their logs.
        on_main_process(lambda: judge.run.claim(names, recipe.sources))
        for repo_id in repos.values():  # A missing token should not show up at dawn.
            on_main_process(partial(prepare_repo, repo_id, recipe.hub.private))
        for part in parts:
            report |= part.run_stages()
        on_main_process(lambda: print_report(report))
        for name, repo_id in repos.items():
            on_main_process(partial(push_to_hub, recipe.output_dir / name, repo_id, recipe.hub.private))
    return report
