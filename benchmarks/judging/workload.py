"""The model, the pairs and the clock that the judging benchmarks share."""

import math
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from benchmarks.common import timed
from latentgrm.data.markers import fit_settings
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.prompt.template import DEFAULT_TEMPLATE
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.sources.local import LocalSource
from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.protocol import LOCAL_CODE_ONLY, JudgeSettings, Pair
from latentgrm.training.modeling.scratch import train_tokenizer

PROMPT_TOKENS, EXPLICIT_STEPS, LATENT_STEPS, VOTES = 1000, 660, 75, 5

_QWEN3 = {"vocab_size": 151936, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_TINY = {"vocab_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPES = {
    "qwen3-8b": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288},
    "qwen3-4b": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "tiny": _TINY | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16},
}


@dataclass
class Workload:
    model: Any
    tokenizer: Any
    settings: JudgeSettings

    @classmethod
    def load(cls, name: str, device: str | None = None, settings: JudgeSettings | None = None) -> "Workload":
        """A pretrained model, or random weights in one of `SHAPES`, which cost the same at forced lengths."""
        torch.manual_seed(0)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if name in SHAPES:
            tokenizer = train_tokenizer([DEFAULT_TEMPLATE])
            with torch.device(device):
                model = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPES[name]), dtype=torch.bfloat16)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name)
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **LOCAL_CODE_ONLY).to(
                device
            )
        return cls(model.eval(), tokenizer, settings or fit_settings(tokenizer, max_steps=EXPLICIT_STEPS))

    def __post_init__(self) -> None:
        self.encoder = PromptEncoder(self.tokenizer, self.settings)
        words = sorted(set(re.findall(r" [a-z]+\b", DEFAULT_TEMPLATE)))
        self.words = [word for word in words if len(self.encoder.encode_text(word)) == 1]

    def pairs(self, lengths: Iterable[int]) -> list[Pair]:
        """Pairs whose prompts have these lengths, and share the template's opening alone."""
        draw = random.Random(0)
        bare = len(self.encoder.encode(Pair("A", "A", "A", "A")))

        def pair(length: int) -> Pair:
            text = draw.choices(self.words, k=length - bare)
            cuts = [round(share * len(text)) for share in (0, 0.15, 0.4, 0.7, 1)]
            instruction, rubric, a, b = ("A" + "".join(text[cuts[i] : cuts[i + 1]]) for i in range(4))
            made = Pair(instruction, a, b, rubric)
            assert len(self.encoder.encode(made)) == length
            return made

        return list(map(pair, lengths))

    def prompt_ids(self, count: int, length: int = PROMPT_TOKENS) -> torch.Tensor:
        prompts = [self.encoder.encode(pair) for pair in self.pairs([length] * count)]
        return torch.tensor(prompts, device=self.model.device)

    def backend(self, reasoning: Any = "latent", **options: Any) -> TransformersBackend:
        """With the options that `LatentJudge.from_pretrained` would choose."""
        settings = replace(self.settings, reasoning=reasoning)
        return TransformersBackend(
            self.model, settings, **TransformersBackend.best_options(self.model) | options
        )

    def judge(self, reasoning: Any = "latent", **options: Any) -> LatentJudge:
        return LatentJudge(LocalSource(self.encoder, self.backend(reasoning, **options)))


def judge_forced(
    judge: LatentJudge, pairs: list[Pair], steps: int = LATENT_STEPS, votes: int = VOTES
) -> None:
    """The paper's protocol, with every vote run for exactly `steps`."""
    verdicts = judge.compare_many(
        pairs, protocol="paper", votes=votes, early_stop=False, min_steps=steps, max_steps=steps
    )
    assert all(verdict.latent_steps == votes * steps for verdict in verdicts)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work: Callable[[], object], repeats: int, patience: float = math.inf) -> float:
    """Stops repeating once it has taken `patience` seconds."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < patience:
        times.append(timed(work, now)[1])
    return statistics.median(times)
