"""Functions that run in the process of a vLLM engine."""

import sys
from contextlib import suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from latentgrm.judging.plan import single_round
from latentgrm.judging.vllm_backend.requests import from_engine, to_engine


def compare_many(judge, records, options):
    return judge.compare_many(records, **options)


def greedy_tokens(judge, prompt, max_tokens):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    (output,) = judge.source.backend.llm.generate({"prompt_token_ids": list(prompt)}, params, use_tqdm=False)
    return list(output.outputs[0].token_ids)


def token_ids_in_engine(judge, request):
    """The ids that stand in the engine for a rollout's prompt and latents. It leaves the cache empty."""
    backend = judge.source.backend
    (output,) = backend.llm.generate(*to_engine(request), use_tqdm=False)
    assert backend.llm.reset_prefix_cache()
    return (*output.prompt_token_ids, *output.outputs[0].token_ids)


def roll_beside_ordinary_requests(judge, requests):
    """One ordinary request wants wider logprobs than a latent row has, and one wants none."""
    from vllm import SamplingParams

    backend = judge.source.backend
    prompts, params = zip(*(to_engine(request) for request in requests), strict=True)
    ordinary = [SamplingParams(max_tokens=3, logprobs=15), SamplingParams(max_tokens=6, ignore_eos=True)]
    outputs = backend.llm.generate([*prompts, *prompts[:2]], [*params, *ordinary], use_tqdm=False)
    return [from_engine(output, backend.settings) for output in outputs[: len(requests)]]


def with_preemption(judge, period, function, *args):
    """Run `function`, and empty the cache under all running requests before every `period`-th step."""
    engine = judge.source.backend.llm.llm_engine
    step, numbers = engine.step, count()

    def preempt_and_step():
        if next(numbers) % period == 0:
            engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    with patch.object(engine, "step", preempt_and_step):
        return function(judge, *args)


def with_votes_in_groups(judge, function, *args):
    """Run `function` with the grouped attention of a GPU, on plain kernels. Count the steps that used it."""
    from vllm.v1.attention.backends.cpu_attn import ops

    from tests.vllm_engine.test_votes import flash_by_definition, merge_by_definition
    from vllm_patch.votes.groups import attend_in_groups

    executor = judge.source.backend.llm.llm_engine.engine_core.engine_core.model_executor
    state, batches = executor.driver_worker.worker.model_runner.model_state, []
    prepare, attend = state.prepare_attn, ops.cpu_attention_with_kv_cache

    def prepare_and_keep(*args, **kwargs):
        by_layer = prepare(*args, **kwargs)
        batches.append(SimpleNamespace(**vars(next(iter(by_layer.values()))), max_num_splits=1))
        return by_layer

    def attend_either_way(query, key_cache, value_cache, output, **others):
        if not getattr(batches[-1], "shared_prompts", None):
            return attend(query, key_cache, value_cache, output, **others)
        flash = partial(flash_by_definition, k=key_cache.transpose(1, 2), v=value_cache.transpose(1, 2))
        return attend_in_groups(flash, merge_by_definition, query, output, batches[-1])

    with (
        patch.multiple(state, _shares_prompts=True, prepare_attn=prepare_and_keep),
        patch.object(ops, "cpu_attention_with_kv_cache", attend_either_way),
        patch("vllm_patch.worker.FEWEST_ROWS", 2),
    ):
        result, counters = function(judge, *args)
    grouped = [batch for batch in batches if getattr(batch, "shared_prompts", None)]
    return result, counters | {
        "grouped": len(grouped),
        "with_prefill": sum(each.max_query_len > 1 for each in grouped),
    }


def unfinished_after_interrupt(judge, requests):
    backend = judge.source.backend
    engine = backend.llm.llm_engine
    with patch.object(engine, "step", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        backend.run([single_round(requests)])
    return engine.engine_core.engine_core.scheduler.get_num_unfinished_requests()


def padded_inputs(judge):
    """What the model would read for one token padded to four, after earlier steps overflowed the buffer."""

    def prepare(worker):
        state = worker.model_runner.model_state
        batch = SimpleNamespace(
            input_ids=torch.tensor([5, 6, 7, 8]),
            num_tokens=1,
            num_tokens_after_padding=4,
            num_scheduled_tokens=np.array([1]),
            num_computed_tokens_np=np.array([0]),
            query_start_loc_np=np.array([0, 1]),
            idx_mapping_np=np.array([0]),
        )
        with torch.inference_mode():
            state.prepare_dummy_inputs(1, 4)["inputs_embeds"].fill_(torch.inf)
            inputs = state.prepare_inputs(batch, worker.model_runner.req_states)["inputs_embeds"]
        return inputs.tolist()

    return judge.source.backend.llm.collective_rpc(prepare)[0]


def refusal_of_raw_token_backbone(folder):
    from vllm.config import ModelConfig

    with patch.object(ModelConfig, "requires_raw_input_tokens", True):
        return refusal(folder, {})


def engine_config(folder, options):
    """The scheduler that vLLM would use, and the plugin's modules that it imported on the way."""
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(str(folder), **options).create_engine_config()
    return config.scheduler_config.scheduler_cls, {name for name in sys.modules if "vllm_patch" in name}


def refusal(folder, options, version=None):
    import vllm

    with patch.object(vllm, "__version_tuple__", version or vllm.__version_tuple__):
        try:
            engine_config(folder, options)
        except ValueError as error:
            return str(error)
    return None


def scheduler_name(judge):
    return type(judge.source.backend.llm.llm_engine.engine_core.engine_core.scheduler).__name__
