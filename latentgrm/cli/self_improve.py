"""`latentgrm self-improve`"""

import argparse

from latentgrm.cli import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.epilog = "Any `--key value` after RECIPE overrides it, as in `--method flipped --sampling.n 32`."


def run(args: argparse.Namespace) -> None:
    from latentgrm.self_improvement.recipe import SelfImprovementRecipe
    from latentgrm.training.recipe import read_recipe

    recipe = read_recipe(SelfImprovementRecipe, args.recipe, args.passed_on)

    from latentgrm.self_improvement.pipeline import self_improve

    train.log_progress()
    self_improve(recipe)
