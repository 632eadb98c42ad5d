"""What we override, wrap or read inside other libraries. An upgrade that changes one of these fails here.

Their source is read and not imported, since importing vLLM takes seconds and patches torch.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A file, the file that calls its hooks, and each hook's parameters. `...` stands for any that we pass on.
HOOKS = {
    ("transformers/trainer.py", "transformers/trainer.py"): {
        "Trainer._finalize_training": "...",
        "Trainer._get_num_items_in_batch": "batch_samples device",
        "Trainer._issue_warnings_after_load": "load_result",
        "Trainer._load_best_model": "",
        "Trainer._load_from_checkpoint": "resume_from_checkpoint model",
        "Trainer._load_optimizer_and_scheduler": "checkpoint",
        "Trainer._load_scaler": "checkpoint",
        "Trainer._prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        "Trainer._run_epoch": "...",
        "Trainer._save": "output_dir state_dict",
        "Trainer._save_checkpoint": "...",
        "Trainer._save_optimizer_and_scheduler": "output_dir",
        "Trainer._wrap_model": "model ...",
        "Trainer.compute_loss": "model inputs return_outputs num_items_in_batch",
        "Trainer.create_accelerator_and_postprocess": "",
        "Trainer.evaluation_loop": "dataloader description prediction_loss_only ignore_keys "
        "metric_key_prefix",
        "Trainer.get_batch_samples": "epoch_iterator num_batches device",
        "Trainer.get_eval_dataloader": "eval_dataset",
        "Trainer.save_model": "output_dir _internal_call",
    },
    ("trl/trainer/sft_trainer.py", "trl/trainer/sft_trainer.py"): {
        "SFTTrainer._prepare_dataset": "dataset ...",
        "SFTTrainer.log": "logs start_time",
    },
    ("trl/trainer/base_trainer.py", "trl/trainer/base_trainer.py"): {"_BaseTrainer._send_telemetry": ""},
    ("trl/models/utils.py", None): {
        "_ForwardRedirection.__call__": "wrapper_module original_module method args kwargs"
    },
    ("trl/kernels/chunked_logprob.py", None): {
        "ChunkedLogProbFunction.forward": "ctx hidden weight bias targets temperature chunk_size "
        "final_logit_softcapping logit_scale outputs support_ids score_ids vocab_size"
    },
    ("transformers/integrations/sdpa_attention.py", None): {
        "sdpa_attention_forward": "module query key value attention_mask ..."
    },
    ("vllm/config/vllm.py", "vllm/config/vllm.py"): {"VllmConfig.try_verify_and_update_config": ""},
    ("vllm/v1/engine/input_processor.py", "vllm/v1/engine/llm_engine.py"): {
        "InputProcessor.process_inputs": "request_id prompt params ..."
    },
    ("vllm/v1/worker/worker_base.py", "vllm/v1/executor/multiproc_executor.py"): {
        "WorkerWrapperBase.init_device": ""
    },
    ("vllm/v1/core/sched/scheduler.py", "vllm/v1/core/sched/scheduler.py"): {
        "Scheduler._update_request_with_output": "request new_token_ids ..."
    },
    ("vllm/v1/worker/gpu/model_states/__init__.py", "vllm/v1/worker/gpu/model_runner.py"): {
        "init_model_state": "vllm_config model ..."
    },
    ("vllm/v1/worker/gpu/model_states/default.py", "vllm/v1/worker/gpu/model_runner.py"): {
        "DefaultModelState.add_request": "req_index new_req_data",
        "DefaultModelState.apply_staged_writes": "",
        "DefaultModelState.prepare_inputs": "input_batch req_states",
    },
    # Only CUDA graphs call it, so no test on a CPU would miss it.
    ("vllm/v1/worker/gpu/model_states/default.py", "vllm/v1/worker/gpu/cudagraph_utils.py"): {
        "DefaultModelState.prepare_dummy_inputs": "num_reqs num_tokens"
    },
    ("vllm/v1/worker/gpu/model_states/interface.py", "vllm/v1/worker/gpu/model_runner.py"): {
        "ModelState.custom_sampler": "sampler"
    },
}

# Setting a name that its library no longer reads would raise nothing.
NAMES = {
    "datasets/arrow_dataset.py": "_fingerprint",
    "huggingface_hub/utils/_telemetry.py": "constants.HF_HUB_DISABLE_TELEMETRY",
    "transformers/configuration_utils.py": "_attn_implementation",
    "transformers/distributed/fsdp.py": "FSDP_CPU_RAM_EFFICIENT_LOADING _is_fsdp_managed_module",
    "transformers/integrations/deepspeed.py": "_hf_deepspeed_config_weak_ref",
    "transformers/modeling_utils.py": "_can_compile_fullgraph _supports_attention_backend _supports_sdpa "
    "all_tied_weights_keys use_kernels",
    "transformers/trainer.py": "self.loss_is_scaled_for_ga self.model.activation_checkpointing_enable",
    **dict.fromkeys(
        ["trl/trainer/grpo_trainer.py", "trl/trainer/rloo_trainer.py"],
        "self._log_metric self._tokenizer self.eos_token_ids self.num_generations_eval",
    ),
    "trl/trainer/sft_trainer.py": "self._metrics",
    "vllm/sampling_params.py": "_eos_token_id _stop_token_ids_set",
    "vllm/v1/request.py": "self._block_hasher",
}


@cache
def source(file):
    package, _, rest = file.partition("/")
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    return (Path(spec.origin).parent / rest).read_text()


def parameters(tree, name):
    for part in name.split("."):
        found = [node for node in tree.body if getattr(node, "name", None) == part]
        assert found, f"{name} is gone"
        tree = found[-1]
    args = tree.args
    every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [argument.arg for argument in every if argument and argument.arg != "self"]


@pytest.mark.parametrize(("file", "caller"), HOOKS)
def test_each_hook_has_the_parameters_we_expect_and_is_still_called(file, caller):
    tree = ast.parse(source(file))
    for name, signature in HOOKS[file, caller].items():
        expected, found = signature.removesuffix("...").split(), parameters(tree, name)
        assert (found[: len(expected)] if signature.endswith("...") else found) == expected, name
        if caller:
            assert re.search(rf"(?<!def )\b{name.rpartition('.')[2]}\(", source(caller)), (
                f"nothing calls {name}"
            )


@pytest.mark.parametrize("file", NAMES)
def test_each_private_name_is_still_in_use(file):
    assert [
        name for name in NAMES[file].split() if not re.search(rf"\b{re.escape(name)}\b", source(file))
    ] == []


def test_no_override_is_left_without_a_caller():
    """A private method that our own code never calls must be a hook, and so must be listed above."""
    code = "\n".join(
        path.read_text() for part in ("latentgrm", "vllm_patch") for path in (ROOT / part).rglob("*.py")
    )
    undecorated = re.sub(r"(?m)^    @.*\n    def ", "", code)  # A decorator may do the calling.
    methods = set(re.findall(r"(?m)^    def (_[a-z]\w*)\(self", undecorated))
    used = set(re.findall(r"(?<!super\(\))\.(_\w+)", code))
    listed = {name.rpartition(".")[2] for hooks in HOOKS.values() for name in hooks}
    assert methods - used - listed == set()
