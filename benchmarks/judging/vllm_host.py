"""Microseconds of vLLM's host for each rollout and step: latents beside plain tokens, on one engine.

    python -m benchmarks.judging.vllm_host JUDGE [--rollouts N]

It counts admission, scheduling and outputs, which are the same code on any device, and leaves the worker out.
Without a GPU, `source tests/vllm_cpu/env.sh` first.
"""

import json
import os
import random
import time
from collections import Counter
from statistics import median
from typing import Any

from benchmarks.common import parser_for
from latentgrm import LatentJudge
from latentgrm.judging.plan import RolloutRequest, single_round

VOTES, PROMPT_TOKENS = 4, 64


def count_time(owner: Any, name: str, seconds: Counter[str]) -> None:
    method = getattr(owner, name)

    def counted(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[name] += time.thread_time() - start

    setattr(owner, name, counted)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("judge")
    parser.add_argument("--rollouts", type=int, default=256)
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    source: Any = LatentJudge.from_pretrained(args.judge, "vllm", max_num_seqs=args.rollouts).source
    from vllm import SamplingParams

    settings, llm, draw = source.encoder.settings, source.backend.llm, random.Random(0)
    engine, steps, seconds = llm.llm_engine, settings.max_steps, Counter[str]()
    tokens, scheduler = steps + len(settings.closing_ids) + 1, engine.engine_core.engine_core.scheduler
    count_time(engine, "add_request", seconds)
    count_time(scheduler, "schedule", seconds)
    count_time(scheduler, "update_from_output", seconds)
    count_time(engine.output_processor, "process_outputs", seconds)

    def latent(prompts: list[list[int]]) -> None:
        forced = {"min_steps": steps, "max_steps": steps, "noise_scale": 1.0}
        votes = (
            [RolloutRequest(prompt=tuple(p), noise_key=n, **forced) for n in range(VOTES)] for p in prompts
        )
        source.run(list(map(single_round, votes)))

    def plain(prompts: list[list[int]]) -> None:
        params = SamplingParams(VOTES, temperature=1.0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    runs: dict[str, list[Counter[str]]] = {"latent": [], "plain": []}
    for method in (latent, plain) * 3:
        seconds.clear()
        method([draw.choices(range(10, 300), k=PROMPT_TOKENS) for _ in range(args.rollouts // VOTES)])
        runs[method.__name__].append(Counter(seconds, total=seconds.total()))
    scale = 1e6 / (args.rollouts * tokens)
    figures = {
        name: {part: round(scale * median(run[part] for run in own), 2) for part in own[0]}
        for name, own in runs.items()
    }
    print(json.dumps({"rollouts": args.rollouts, "steps": tokens, **figures}))


if __name__ == "__main__":
    main()
