from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from latentgrm import Stage2Config, Stage2Trainer
from latentgrm.training.dataset.examples import batches
from latentgrm.training.modeling.autoencoder import TraceAutoencoder
from latentgrm.training.trainers.interpreter import InterpreterConfig, InterpreterTrainer
from latentgrm.training.trainers.stage1 import PHASES, draw_frontier
from tests.tiny import random_backbone, task_settings
from tests.training import naive
from tests.training.helpers import (
    ONE_PLAIN_STEP,
    QUIET,
    autoencoder,
    lora,
    ragged_dataset,
    stage1,
    stage2,
    trained_weights,
)

EXAMPLES = next(batches(ragged_dataset(), 5))


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    """As with a real vocabulary. The other tests' tiny one fits a tile, and takes the plain path."""
    monkeypatch.setattr("latentgrm.training.modeling.head._VOCABULARY_TILE", 256)


def assert_same_loss_and_gradients(model, ours, theirs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(loss.mean(), weights) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
    assert all(gradient.abs().max() > 0 for gradient in gradients[0])


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize(
    ("phase", "anchor_weight"), [("anchor", 0), ("encoder", 0), ("decoder", 0), ("joint", 0), ("joint", 0.7)]
)
def test_stage1_equals_the_equations(tmp_path, tokenizer, phase, anchor_weight, use_lora):
    model = autoencoder(use_lora, tie_word_embeddings=use_lora)
    trainer = stage1(tmp_path, model, phase=phase, anchor_weight=anchor_weight)

    def expected(example):
        anchor = naive.anchor_loss(model, example)
        if phase == "anchor":
            return anchor
        frontier = draw_frontier(example, trainer.args.seed, 1, phase)
        return (
            naive.reconstruction_loss(model, example, frontier, tokenizer.eos_token_id)
            + anchor_weight * anchor
        )

    ours = trainer.example_losses(EXAMPLES, epoch=1)["loss"]
    assert_same_loss_and_gradients(model, ours, torch.stack([expected(example) for example in EXAMPLES]))


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("early_readouts", [0, 3])
def test_stage2_equals_the_equations(tmp_path, tokenizer, use_lora, early_readouts):
    trainer = stage2(tmp_path, use_lora, early_readouts=early_readouts, readout_weight=0.4, kl_weight=0.8)

    def expected(example):
        draws = (trainer.visit_key(example, 2), trainer.readout_steps(example, 2))
        kl, answer, readouts = naive.stage2_losses(
            trainer.model, trainer.settings, example, *draws, tokenizer.eos_token_id
        )
        return 0.8 * kl + answer + 0.4 * sum(readouts) / max(1, early_readouts)

    ours = trainer.example_losses(EXAMPLES, epoch=2)["loss"]
    assert_same_loss_and_gradients(
        trainer.model, ours, torch.stack([expected(example) for example in EXAMPLES])
    )


@pytest.mark.parametrize("stage", ["anchor", "encoder", "decoder", "joint", "stage2"])
def test_a_step_does_not_depend_on_batching_or_checkpointing(tmp_path, stage):
    def step(size, accumulation, checkpointing=False, budget=None):
        fields = ONE_PLAIN_STEP | {
            "max_pass_tokens": budget,
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": accumulation,
            "activation_checkpointing": checkpointing,
        }
        if stage == "stage2":
            trainer = stage2(tmp_path, use_lora=True, **fields)
        else:
            trainer = stage1(tmp_path, autoencoder(use_lora=True), phase=stage, **fields)
        before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
        moves = {name: weight - before[name] for name, weight in trained_weights(trainer).items()}
        assert all(move.abs().max() > 0 for move in moves.values())
        (loss,) = [entry["train_loss"] for entry in trainer.state.log_history if "train_loss" in entry]
        return moves, loss

    whole = step(5, 1)
    regrouped = step(2, 3, checkpointing=True, budget=40)
    for split in (step(1, 5), step(2, 3), step(3, 2, checkpointing=True), regrouped):  # Uneven: 2 + 2 + 1.
        torch.testing.assert_close(split, whole, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stage", ["anchor", "encoder", "decoder", "joint", "stage2", "interpreter"])
def test_bfloat16_and_checkpointing_give_each_adapter_its_float32_gradient(tmp_path, tokenizer, stage):
    def moves(dtype):
        half = dtype == torch.bfloat16
        # Every token but the end marker: at a cut-off, rounding could swap one token for another.
        settings = task_settings(top_k=len(tokenizer) - 1)
        backbone = random_backbone(initializer_range=0.05).bfloat16().to(dtype)
        fields = ONE_PLAIN_STEP | {"bf16": half, "activation_checkpointing": half}
        adapter = lora(lora_alpha=1)
        if stage in PHASES:
            torch.manual_seed(0)
            trainer = stage1(tmp_path, TraceAutoencoder(backbone, settings, adapter), phase=stage, **fields)
        else:
            kind, config = (
                (Stage2Trainer, Stage2Config)
                if stage == "stage2"
                else (InterpreterTrainer, InterpreterConfig)
            )
            args = config(str(tmp_path), **QUIET | fields)
            trainer = kind(backbone, args, ragged_dataset(), None, tokenizer, settings, peft_config=adapter)
        before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
        return {name: weight - before[name] for name, weight in trained_weights(trainer).items()}

    exact, rounded = moves(torch.float32), moves(torch.bfloat16)
    halves = {"anchor": {"encoder", "slot"}, "encoder": {"encoder", "slot"}, "decoder": {"decoder"}}
    halves["joint"] = {"encoder", "slot", "decoder"}
    assert {name.split(".")[0] for name in rounded} == halves.get(stage, {"base_model"})
    for name, move in rounded.items():
        assert move.dtype == torch.float32
        assert 0 < (move - exact[name]).norm() < 0.1 * exact[name].norm(), name


@pytest.mark.parametrize("phase", ["encoder", "decoder", "joint"])
def test_checkpointing_keeps_no_layers_activations_in_either_half(tmp_path, phase):
    def kept(checkpointing):
        model = autoencoder(use_lora=True, intermediate_size=123)
        trainer = stage1(tmp_path, model, phase=phase)
        if checkpointing:
            model.activation_checkpointing_enable()
        model.train()
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: shapes.append(saved.shape), lambda _: None
        ):
            trainer.example_losses(EXAMPLES, epoch=0)
        return sum(123 in shape for shape in shapes)

    assert kept(checkpointing=False) > 0 == kept(checkpointing=True)


def test_a_frozen_half_applies_no_dropout(tmp_path):
    model = TraceAutoencoder(random_backbone(attention_dropout=0.5), task_settings(), lora(lora_dropout=0.5))
    trainer = stage1(tmp_path, model, phase="encoder")
    model.activation_checkpointing_enable()
    model.train()
    latents = [example.latents for example in EXAMPLES]
    assert torch.equal(*(model.reconstruction_loss(EXAMPLES, latents, 1) for _ in range(2)))
    assert not torch.equal(*(trainer.example_losses(EXAMPLES, 0)["loss"] for _ in range(2)))


@pytest.mark.parametrize("use_lora", [False, True])
def test_stored_latents_train_the_decoder_like_fresh_ones(tmp_path, use_lora):
    def weights(store):
        fields = ONE_PLAIN_STEP | {"max_steps": 3, "per_device_train_batch_size": 5, "learning_rate": 0.1}
        trainer = stage1(tmp_path, autoencoder(use_lora), phase="decoder", **fields)
        if not store:
            trainer.planned_epochs = lambda: 1
        trainer.export_targets = Mock(wraps=trainer.export_targets)
        result = trained_weights(trainer)
        assert trainer.export_targets.called == (store and use_lora)
        return result

    torch.testing.assert_close(weights(True), weights(False), atol=1e-5, rtol=1e-4)


def test_frontiers_are_uniform_over_epochs():
    example = max(EXAMPLES, key=lambda example: len(example.boundaries))
    count = len(example.boundaries)
    drawn = Counter(draw_frontier(example, 0, epoch, "joint") for epoch in range(500 * count))
    assert sorted(drawn) == list(range(1, count + 1))
    assert all(400 < times < 600 for times in drawn.values())


def test_stage2_draws_new_noise_each_epoch(tmp_path):
    trainer = stage2(tmp_path)
    first, again, second = (trainer.example_losses(EXAMPLES, epoch)["kl"] for epoch in (0, 0, 1))
    assert torch.equal(first, again)
    assert (first != second).all()
