"""One judge and its baselines on one backend. On vLLM each kind of engine has a process, and so the GPU."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoTokenizer

from latentgrm.data.files import Row
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import parse_labelled
from latentgrm.description import labels_of
from latentgrm.errors import InputError
from latentgrm.generation.vllm_environment import start_engine
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.loading import read_settings
from latentgrm.judging.spec import JudgeSpec
from latentgrm.protocol import CONFIG_KEY, is_url
from latentgrm.speed import methods
from latentgrm.speed.methods import EXPLICIT, LATENT, SCALAR, TITLES, Case, Method
from latentgrm.speed.processes import in_new_process
from latentgrm.speed.timing import Speed, time_in_turns, timed, with_reads

MOST_PAIRS = 2048
TOKENS_A_LATENT = 660 / 75
"""The paper's explicit and latent judges, for rows without a trace."""
_FEWEST_PAIRS = 8
_READ_SECONDS = {False: 1.0, True: 4.0}
"""How long one read of all pairs must take, on a CPU and on a GPU, for start and end to count little."""


@dataclass(frozen=True)
class Bench:
    spec: JudgeSpec
    rows: Sequence[Row]
    names: Collection[str] = tuple(TITLES)
    pairs: int | None = None
    """By default, as many as one read of them needs to be timed well."""
    explicit_tokens: int | None = None
    """By default the length of each row's trace, or else `TOKENS_A_LATENT` for each of the judge's steps."""
    repeats: int = 3

    def run(self) -> list[Speed]:
        if is_url(self.spec.model) or self.spec.backend != "vllm":
            return with_reads(self._time_judge()[0])
        speeds, cases = in_new_process(self._time_judge)
        if {*self.names} & {*EXPLICIT}:
            speeds += in_new_process(self._time_stock_vllm, methods.vllm_explicit, {}, cases)
        if SCALAR in self.names:
            pooling = {"runner": "pooling", "convert": "embed"}
            speeds += in_new_process(self._time_stock_vllm, methods.vllm_scalar, pooling, cases)
        return with_reads(speeds)

    def open(self) -> LatentJudge:
        return self.spec.load()

    def own_methods(self, judge: LatentJudge) -> dict[str, Method]:
        return methods.latent_methods(judge)

    def _time_judge(self) -> tuple[list[Speed], list[Case]]:
        judge = self.open()
        source: Any = judge.source
        own = self.own_methods(judge)
        if is_url(self.spec.model):
            return self._time_server(own, self._cases(judge, None)), []
        reset = source.backend.llm.reset_prefix_cache if self.spec.backend == "vllm" else tuple
        cases = self._enough(self._cases(judge, source.encoder), own["one_token"], reset)
        if any(case.explicit_tokens is None for case in cases) and {*self.names} & {*EXPLICIT}:
            few = cases[: 4 * _FEWEST_PAIRS]
            tokens = max(1, round(TOKENS_A_LATENT * own["paper"](few).steps / methods.VOTES / len(few)))
            cases = [replace(case, explicit_tokens=case.explicit_tokens or tokens) for case in cases]
        if self.spec.backend != "vllm":
            own |= methods.transformers_baselines(source.encoder, source.backend)
        return time_in_turns(self._chosen(own), cases, self.repeats, reset), cases

    def _time_server(self, own: Mapping[str, Method], cases: list[Case]) -> list[Speed]:
        """A server keeps prompts in its cache, so each method gets its own pairs, once."""
        chosen = self._chosen(own)
        if (
            not chosen
            or (size := min(self.pairs or MOST_PAIRS // len(LATENT), len(cases) // len(chosen))) < 1
        ):
            raise InputError(
                f"a server is timed on other pairs for each of {', '.join(LATENT)}: give more rows"
            )
        return [
            speed
            for index, name in enumerate(chosen)
            for speed in time_in_turns(
                {name: own[name]}, cases[index :: len(chosen)][:size], 1, warm_up=False
            )
        ]

    def _time_stock_vllm(
        self, make: Callable[..., dict[str, Method]], options: dict[str, Any], cases: list[Case]
    ) -> list[Speed]:
        """Without its settings the model is no judge, and the plugin leaves the engine as it is."""
        tokenizer = AutoTokenizer.from_pretrained(self.spec.model, trust_remote_code=False)
        encoder = PromptEncoder(tokenizer, read_settings(self.spec.model))
        longest = max(
            len(encoder.encode(each)) for case in cases for each in (case.pair, case.pair.swapped())
        )
        longest += max(case.explicit_tokens or 0 for case in cases) + _FEWEST_PAIRS
        stock = {"hf_overrides": {CONFIG_KEY: None}, "max_model_len": longest}
        llm = start_engine(self.spec.model, **self.spec.backend_keywords() | stock | options)
        return time_in_turns(self._chosen(make(encoder, llm)), cases, self.repeats, llm.reset_prefix_cache)

    def _chosen(self, offered: Mapping[str, Method]) -> dict[str, Method]:
        has_orders = labels_of(self.spec.description).is_pairwise
        names = {*self.names} - (set() if has_orders else {"explicit_both_orders"})
        return {name: method for name, method in offered.items() if name in names}

    def _cases(self, judge: LatentJudge, encoder: PromptEncoder | None) -> list[Case]:
        """Missing rubrics are written now, as no method should pay for them."""

        def case(fields: dict[str, Any]) -> Case:
            (pair, label), trace = parse_labelled(fields, judge.description), fields.get("judge")
            if fault := judge.fault_of(pair):
                raise fault
            has_trace = encoder and isinstance(trace, str) and len(trace.split()) > 1
            written = len(encoder.encode_text(str(trace))) if encoder and has_trace else None
            return Case(pair, label, self.explicit_tokens or written)

        cases = list(_sound(self.rows, case))
        filled = judge.with_rubrics([case.pair for case in cases])
        return [replace(case, pair=pair) for case, pair in zip(cases, filled, strict=True)]

    def _enough(self, cases: list[Case], read: Method, reset: Callable[[], object]) -> list[Case]:
        if self.pairs:
            return cases[: self.pairs]
        count = _FEWEST_PAIRS
        read(cases[:count])
        while count < len(cases):
            reset()
            if timed(read, cases[:count])[1] >= _READ_SECONDS[torch.cuda.is_available()]:
                break
            count *= 2
        return cases[:count]


def _sound(rows: Iterable[Row], parse: Callable[[dict[str, Any]], Case]) -> Iterable[Case]:
    for row in rows:
        if isinstance(case := row.parse(parse), InputError):
            raise InputError(f"{row.location}: {case}")
        yield case
