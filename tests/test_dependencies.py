"""The private parts of other libraries that we override, set or read, tested by what they do.

Most are covered where they are used:

- `Trainer._prepare_for_training`, `_finalize_training`, `_save_checkpoint`, `_save_optimizer_and_scheduler`,
  `_load_from_checkpoint` and `_load_best_model`: `training/test_faults.py` and `training/test_cluster.py`.
- `_attn_implementation`, `_supports_sdpa` and TRL's kernel: `training/test_losses.py`.
- `_hf_deepspeed_config_weak_ref`, and what a reward reads of its trainer: `rewards/`.
- The fingerprint and the pickler of `datasets`: `training/test_data_memory.py`.
- vLLM's hooks: `vllm_engine/`.
"""

import logging
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers.distributed.fsdp import is_fsdp_managed_module

from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.launching.sharding import ShardedModel
from tests.tiny import random_backbone
from tests.training.helpers import autoencoder, stage1, stage2, trained_weights

TWO_STEPS = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2}


def test_trainers_send_no_telemetry(tmp_path, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **fields: sent.append(fields))
    stage1(tmp_path, autoencoder())
    stage2(tmp_path)
    assert not sent


def test_resuming_from_the_last_checkpoint_takes_no_step_and_misses_no_tied_weight(
    tmp_path, monkeypatch, caplog
):
    expected = trained_weights(stage2(tmp_path, lr_scheduler_type="constant", **TWO_STEPS))
    assert not (tmp_path / "README.md").exists()  # TRL's card would name local paths.
    trainer = stage2(tmp_path, lr_scheduler_type="constant", **TWO_STEPS)
    assert trainer.model.all_tied_weights_keys
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert trainer.train(resume_from_checkpoint=True).global_step == 2
    torch.testing.assert_close(dict(trainer.model.named_parameters()), expected, atol=0, rtol=0)
    assert "missing keys" not in caplog.text


def test_a_model_that_was_sharded_is_a_plain_one_again():
    model = random_backbone()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = ShardedModel(model, torch.device("cpu"), nullcontext)
        assert is_fsdp_managed_module(model)
        sharded.undo()
    finally:
        torch.distributed.destroy_process_group()
    assert not is_fsdp_managed_module(model)


def test_a_dense_backbone_on_a_gpu_gets_cuda_graphs(monkeypatch):
    model = random_backbone()
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    assert TransformersBackend.best_options(model)["cuda_graphs"]


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("v1/worker/gpu/cudagraph_utils.py", ".prepare_dummy_inputs("),
        ("sampling_params.py", "_eos_token_id"),
        ("sampling_params.py", "_stop_token_ids_set"),
    ],
)
def test_vllm_still_uses_what_no_engine_on_a_cpu_would_miss(file, name):
    """Only CUDA graphs call the hook, and setting a field that is gone raises nothing."""
    assert name in (Path(find_spec("vllm").origin).parent / file).read_text()
