"""A run's settings and rate, with each `auto` chosen from the lengths of the training traces."""

import math
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from latentgrm.data.markers import MAX_CRITERIA, with_grading
from latentgrm.data.prompt.encoder import text_tokenizer, whole_characters
from latentgrm.errors import InputError
from latentgrm.protocol import JudgeSettings
from latentgrm.training.pipeline.recipe import Recipe
from latentgrm.training.pipeline.splits import Splits

_LEAST_RATE = 12
"""`prose` chunks then average ten tokens or more, so the judge takes a tenth of its teacher's steps."""
_TOKENS_PER_KEPT = 3
"""A direct target keeps `top_k` tokens of its chunk. Of prose, under a third would not say what it did."""
_TYPICAL_STEPS = 75
"""The paper's mean."""
_KEPT_SHARE = 0.995
_HEADROOM = 1.5
"""Chunks may be a sixth shorter than the rate, and the judge may think for longer than its teacher."""
_MOST_MEASURED, _TRACES_AT_ONCE = 4096, 256
_ENOUGH_RESPONSES = 200
"""To learn a place in the rubric from. With little data, half as many as the commonest length has."""


class Sizing(NamedTuple):
    settings: JudgeSettings
    rate: float
    choice: str | None
    """What was chosen, for people."""


def fit_sizes(recipe: Recipe, splits: Splits, tokenizer: Any, config: Any) -> Sizing:
    """`config` is the backbone's. The same records always give the same sizes."""
    settings, rate, choice = _fit_steps(recipe, splits, tokenizer, config)
    if grading := recipe.grading:
        if (most := grading.max_criteria) is None:
            most, reason = _fit_criteria(splits)
            choice = f"{choice} {reason}" if choice else reason
        settings = with_grading(settings, tokenizer, most, grading.template)
    return Sizing(settings, rate, choice)


def _fit_criteria(splits: Splits) -> tuple[int, str]:
    """Longer rubrics are left out of training, so the last place is learnt from this very length alone."""
    lengths = Counter(len(each.met) for _, each in splits.graded["train"] if each.trace)
    if not (fitting := {length: count for length, count in lengths.items() if length <= MAX_CRITERIA}):
        raise InputError(
            f"`grading` learns from rubrics of up to {MAX_CRITERIA} criteria, and all have more."
        )
    enough = min(_ENOUGH_RESPONSES, max(fitting.values()) / 2)
    most = max(length for length, count in fitting.items() if count >= enough)
    return most, (
        f"`grading.max_criteria` is {most}, as {fitting[most]:,} of the {lengths.total():,} graded responses "
        "have that many. A longer rubric is graded in parts."
    )


def _fit_steps(recipe: Recipe, splits: Splits, tokenizer: Any, config: Any) -> Sizing:
    judge, rate, cap = recipe.judge, recipe.chunking.rate, recipe.judge.max_steps
    if rate and cap:
        return Sizing(splits.judge_settings(tokenizer, judge), rate, None)
    stride = math.ceil(sum(bool(record.trace) for _, record in splits.train) / _MOST_MEASURED) or 1
    traces = (whole_characters(record.trace) for _, record in splits.train if record.trace)
    sample, encode = (
        list(islice(traces, 0, None, stride)) or [""],
        text_tokenizer(tokenizer).encode_batch_fast,
    )
    parts = (sample[start : start + _TRACES_AT_ONCE] for start in range(0, len(sample), _TRACES_AT_ONCE))
    lengths = [len(encoding) for part in parts for encoding in encode(part)]
    typical, long = np.quantile(lengths, [0.5, _KEPT_SHARE], method="higher").tolist()
    rate = rate or max(_LEAST_RATE, min(math.ceil(typical / _TYPICAL_STEPS), _TOKENS_PER_KEPT * judge.top_k))
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    window = int(min(positions, tokenizer.model_max_length))
    room = window - min(judge.max_prompt_tokens, window // 2)
    cap = cap or min(8 * math.ceil(_HEADROOM * max(long, 1) / rate / 8), room)
    settings = splits.judge_settings(tokenizer, judge.model_copy(update={"max_steps": cap}))
    if judge.max_steps is None:
        longest_prompt = min(settings.max_prompt_tokens, window - cap - len(settings.closing_ids))
        settings = replace(settings, max_prompt_tokens=longest_prompt)
    choice = (
        f"The median trace has {typical:,} tokens, and {_KEPT_SHARE:.1%} have at most {long:,}: "
        f"`chunking.rate` is {rate:g}, for about {math.ceil(typical / rate):,} steps, "
        f"and `judge.max_steps` is {cap}."
    )
    return Sizing(settings, rate, choice)
