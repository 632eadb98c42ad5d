"""Rollouts on a vLLM engine in this process, through the `vllm_patch` plugin."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Any

from transformers import AutoConfig

from latentgrm.errors import InputError, ItemError, T, all_or_raise, attempt
from latentgrm.generation.vllm_environment import start_engine
from latentgrm.judging.plan import Plan, Progress, RolloutRequest
from latentgrm.judging.vllm_backend.requests import (
    Capacity,
    by_prompt,
    check_length,
    default_model_len,
    from_engine,
    to_engine,
)
from latentgrm.protocol import JudgeSettings


class VllmBackend:
    """Each plan goes on as soon as its own round is done, while its prompts are still in the prefix cache."""

    def __init__(self, llm: Any, settings: JudgeSettings) -> None:
        self.llm, self.settings = llm, settings
        self._request_numbers = count()

    @classmethod
    def load(cls, model: str, settings: JudgeSettings, **engine_options: Any) -> "VllmBackend":
        """Start an engine. `engine_options` are keywords of `vllm.LLM`."""
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        defaults = {"max_model_len": default_model_len(config, settings)}
        return cls(start_engine(model, **defaults | engine_options), settings)

    def check(self, plan: Plan[Any]) -> None:
        check_length(plan, self.settings, self.llm.llm_engine.model_config.max_model_len)

    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        from vllm.exceptions import VLLMValidationError

        engine = self.llm.llm_engine
        all_or_raise(attempt(self.check, plan) for plan in plans)
        capacity = Capacity.of(engine.vllm_config)
        waiting, progress = deque(range(len(plans))), Progress(plans)
        running: dict[str, tuple[int, int]] = {}

        def submit(index: int, requests: list[RolloutRequest]) -> None:
            if not requests:
                capacity.release(plans[index])
            for place in by_prompt(requests):
                request_id = f"rollout-{next(self._request_numbers)}"
                running[request_id] = index, place
                try:
                    engine.add_request(request_id, *to_engine(requests[place]))
                except VLLMValidationError as error:
                    raise ItemError(index, InputError(str(error))) from None

        try:
            while waiting or running:
                while waiting and capacity.take(plans[waiting[0]]):
                    submit(index := waiting.popleft(), progress.start(index))
                for output in engine.step() if running else ():
                    index, place = running.pop(output.request_id)
                    following = progress.record(index, {place: from_engine(output, self.settings)})
                    if following is not None:
                        submit(index, following)
        finally:
            if running:  # After an error or an interrupt, the next call must find the engine empty.
                engine.abort_request(list(running))
        return progress.results()
