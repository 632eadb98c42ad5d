import argparse
import logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file")
    parser.epilog = (
        "Any `--key value` after RECIPE overrides it, as in `--seed 1 --stage2.learning_rate 1e-4`."
    )
    parser.set_defaults(passed_on=[])


def run(args: argparse.Namespace) -> None:
    from latentgrm.training.recipe import load_recipe

    recipe = load_recipe(args.recipe, args.passed_on)

    from latentgrm.training.pipeline import train

    log_progress()
    train(recipe)


def log_progress() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("latentgrm").setLevel(logging.INFO)
