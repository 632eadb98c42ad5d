from pathlib import Path

import pytest

from latentgrm.protocol import InputError
from latentgrm.training.recipe import load_recipe
from latentgrm.training.stage_config import stage_config, stage_names

RECIPES = Path(__file__).parents[2] / "recipes"
DEMO, PAPER = RECIPES / "demo.yaml", RECIPES / "qwen3_8b.yaml"


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path, tmp_path):
    recipe = load_recipe(path)
    configs = {name: stage_config(recipe, name, tmp_path, 8) for name in stage_names(recipe)}
    assert {"encoder", "decoder", "joint", "stage2"} <= configs.keys()
    if path.stem.startswith("qwen3"):
        assert "anchor" not in configs and configs["joint"].anchor_weight == 0


def test_overrides_reach_their_stage_typed(tmp_path):
    recipe = load_recipe(DEMO, ["--seed", "7", "--joint.learning-rate=1e-4", "--verdict_only", "null"])
    joint, decoder = (stage_config(recipe, name, tmp_path, 1) for name in ("joint", "decoder"))
    assert (joint.learning_rate, joint.seed, joint.phase, decoder.learning_rate) == (1e-4, 7, "joint", 1e-3)
    assert "verdict_only" not in stage_names(recipe)


@pytest.mark.parametrize("processes", [1, 2, 8, 64])
def test_the_global_batch_holds_on_any_number_of_processes(tmp_path, processes):
    args = stage_config(load_recipe(PAPER), "encoder", tmp_path, processes)
    assert args.per_device_train_batch_size * args.gradient_accumulation_steps * processes == 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--stage3 {}", "unknown key 'stage3'; did you mean 'stage"),
        ("--judge.topk 3", "judge: unknown key 'topk'; did you mean 'top_k'"),
        ("--judge.top_k 0", "judge.top_k: Input should be greater than 0"),
        ("--stage2.lerning_rate 1", "stage2 stage: unknown key 'lerning_rate'; did you mean 'learning_rate'"),
        ("--stage2.learning_rate fast", "invalid float value: 'fast'"),
        ("--stage2.learning_rate [1]", "learning_rate"),
        ("--stage2.max_steps 1.5", "max_steps"),
        ("--stage2.global_batch_size 7", "does not divide among 2 processes"),
        ("--joint.phase encoder", "unknown key 'phase'"),
        ("--model x", "either `model` or `from_scratch`"),
        ("--seed", "expected `--key value`"),
    ],
)
def test_a_mistake_is_named(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe = load_recipe(DEMO, overrides.split())
        for name in stage_names(recipe):
            stage_config(recipe, name, tmp_path, 2)


def test_a_recipe_as_people_save_it(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + DEMO.read_bytes().replace(b"\n", b"\r\n"))
    assert load_recipe(path) == load_recipe(DEMO)
    path.write_text(DEMO.read_text().replace('"no"', "no"))  # YAML reads a bare `no` as false.
    assert stage_config(load_recipe(path), "joint", tmp_path, 1).eval_strategy == "no"
    quoted = load_recipe(
        DEMO, ["--joint.global_batch_size", "'12'", "--joint.per_device_train_batch_size", "'8'"]
    )
    assert stage_config(quoted, "joint", tmp_path, 1).per_device_train_batch_size == 6
    path.write_text(DEMO.read_text() + "stage2: {}\n")
    with pytest.raises(InputError, match="'stage2' is given twice"):
        load_recipe(path)
