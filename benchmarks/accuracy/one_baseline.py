"""Train and score one baseline of a recipe without its latent judge, so that they can run side by side.

python -m benchmarks.accuracy.one_baseline verdict_only|explicit RECIPE [--key value]
"""

import json
import sys

from latentgrm.judging.judge import LatentJudge
from latentgrm.training.pipeline.judge_stages import JudgeStages
from latentgrm.training.pipeline.recipe import load_recipe
from latentgrm.training.pipeline.report import score_judge
from latentgrm.training.pipeline.run import opened


def main(name: str, recipe: str, *overrides: str) -> None:
    with opened(JudgeStages, load_recipe(recipe, overrides), overwrite=False) as stages:
        stages.prepare()
        judge = LatentJudge.from_pretrained(stages.baseline(name).path)
        (folder := stages.run.path / "report").mkdir(exist_ok=True)
        (folder / "report.json").write_text(
            json.dumps({"scores": score_judge(name, judge, stages.held_out()[1])})
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
