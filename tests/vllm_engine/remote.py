"""Functions that run in the process of a vLLM engine."""

from contextlib import suppress
from unittest.mock import patch

from latentgrm.judging.plan import single_round


def compare_many(judge, records, options):
    return judge.compare_many(records, **options)


def greedy_tokens(judge, prompt, count):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    (output,) = judge.source.backend.llm.generate({"prompt_token_ids": list(prompt)}, params, use_tqdm=False)
    return list(output.outputs[0].token_ids)


def with_preemption_at_every_step(judge, function, *args):
    engine = judge.source.backend.llm.llm_engine
    step = engine.step

    def preempt_and_step():
        engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    with patch.object(engine, "step", preempt_and_step):
        return function(judge, *args)


def unfinished_after_interrupt(judge, requests):
    backend = judge.source.backend
    engine = backend.llm.llm_engine
    with patch.object(engine, "step", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        backend.run([single_round(requests)])
    return engine.engine_core.engine_core.scheduler.get_num_unfinished_requests()
