"""The fast ways through a training step give the plain way's gradients."""

import random
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from latentgrm.errors import InputError
from latentgrm.judging.transformers_backend import decoder
from latentgrm.training.dataset.examples import batches
from latentgrm.training.modeling import attention
from latentgrm.training.modeling.packing import Branch, PackedRow
from latentgrm.training.trainers.passes import fill_passes
from tests.training.helpers import (
    ONE_PLAIN_STEP,
    autoencoder,
    ragged_dataset,
    stage1,
    stage2,
    trained_weights,
)

STAGES = ["encoder", "joint", "stage2"]
ON_GPU = {"use_cpu": False, "bf16": True}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def trainer_of(folder, stage, **fields):
    torch.manual_seed(0)
    fields = ONE_PLAIN_STEP | fields
    if stage == "stage2":
        return stage2(folder, use_lora=True, **fields)
    return stage1(folder, autoencoder(use_lora=True), phase=stage, **fields)


def varlen_by_definition(query, key, value, query_starts, key_starts, *longest, scale, window_size):
    assert window_size == (-1, 0)
    assert longest == (query_starts.diff().max(), key_starts.diff().max())
    rows = []
    for own, seen in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        q, k, v = (
            each.transpose(0, 1) for each in (query[slice(*own)], key[slice(*seen)], value[slice(*seen)])
        )
        mask = causal_lower_right(q.shape[1], k.shape[1])
        rows.append(scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(0, 1))
    return torch.cat(rows)


@pytest.mark.parametrize("stage", STAGES)
def test_one_attention_call_equals_one_for_each_row(tmp_path, monkeypatch, stage):
    by_row = trained_weights(trainer_of(tmp_path, stage))
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda value: True)
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_definition)
    monkeypatch.delattr(attention, "_attend_by_row")
    torch.testing.assert_close(trained_weights(trainer_of(tmp_path, stage)), by_row, atol=1e-5, rtol=1e-4)


def test_passes_hold_every_example_once_and_fill_the_budget():
    rng = random.Random(0)
    for _ in range(50):
        tokens = [rng.randint(1, 130) for _ in range(rng.randint(1, 40))]
        passes = fill_passes(tokens, 100)
        sizes = [sum(tokens[index] for index in each) for each in passes]
        assert sorted(index for each in passes for index in each) == list(range(len(tokens)))
        assert all(size <= 100 or len(each) == 1 for size, each in zip(sizes, passes, strict=True))
        assert len(passes) == 1 or sum(sorted(sizes)[:2]) > 100


def test_only_a_pass_over_the_budget_is_checkpointed(tmp_path):
    fields = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5}
    trainer = trainer_of(tmp_path, "stage2", activation_checkpointing=True, **fields)
    sizes = sorted(map(trainer.example_tokens, next(batches(ragged_dataset(), 5))))
    trainer.args.max_pass_tokens, seen = sizes[-1] - 1, []
    decoder.layers_of(trainer.model)[0].register_forward_pre_hook(
        lambda layer, inputs: seen.append((inputs[0].shape[1], layer.gradient_checkpointing))
    )
    trainer.train()
    assert sum(tokens for tokens, _ in seen) == sum(sizes)
    assert [checkpointed for _, checkpointed in seen] == [tokens >= sizes[-1] for tokens, _ in seen]
    assert {checkpointed for _, checkpointed in seen} == {True, False}
    with pytest.raises(InputError, match="max_pass_tokens must be 1 or more"):
        trainer_of(tmp_path, "stage2", max_pass_tokens=0)


def test_layers_compile_once_for_all_lengths_and_depths(tmp_path, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    compile_ = cache(lambda kind: torch.compile(kind.forward, dynamic=True, backend=counter))
    monkeypatch.setattr(decoder, "_compiled_forward", compile_)
    fields = {"max_pass_tokens": 30, "activation_checkpointing": True}
    plain = trained_weights(trainer_of(tmp_path, "stage2", **fields))
    assert not counter.frame_count
    trainer = trainer_of(tmp_path, "stage2", compile_layers=True, **fields)
    torch.testing.assert_close(trained_weights(trainer), plain, atol=1e-5, rtol=1e-4)
    # The MLP, attention before and after its kernel, and the norms with a variant or two for their inputs.
    assert 4 <= counter.frame_count <= 6
    assert not any("forward" in vars(module) for module in trainer.model.get_decoder().modules())


@needs_gpu
@pytest.mark.parametrize("kind", ["plain", "branches", "past"])
def test_the_gpus_kernel_equals_a_call_for_each_row(kind):
    device, lengths, heads = torch.device("cuda"), [7, 300, 129], (4, 2)
    rows = [PackedRow([0] * (length - 3), [Branch([0, 0], 2), Branch([0], length - 3)]) for length in lengths]
    masks = [row.branch_mask() for row in rows] * (kind == "branches")
    past = attention.Layout([200, 1, 77], device) if kind == "past" else None
    layout = attention.Layout(lengths, device, masks, past)
    sizes = [(heads[0], sum(lengths)), *[(heads[1], sum(layout.key_lengths))] * 2]
    exact = [torch.randn(1, *size, 64, device=device).bfloat16().float().requires_grad_() for size in sizes]
    module = SimpleNamespace(num_key_value_groups=heads[0] // heads[1], is_causal=True)
    outputs = (
        attention._attend_at_once(*(each.bfloat16() for each in exact), layout, 0.1)[None].float(),
        attention._attend_by_row(module, *exact, layout, {"scaling": 0.1}),
    )
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0.02)
    gradients = (torch.autograd.grad(output.sin().sum(), exact) for output in outputs)
    torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)


@needs_gpu
def test_a_step_on_a_gpu_never_waits_for_it_before_the_backward_pass(tmp_path):
    trainer = trainer_of(tmp_path, "stage2", compile_layers=False, **ON_GPU)
    trainer.train()
    batch = {"examples": next(batches(ragged_dataset(), 5))}
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.compute_loss(trainer.model, batch).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer._budget > 1000
