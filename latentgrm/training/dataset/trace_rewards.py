"""Where a pair has several sampled traces, let reward functions decide which are learnt from."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.errors import InputError
from latentgrm.protocol import draw_key
from latentgrm.rewards import GroupReward
from latentgrm.training.dataset.examples import Example, collate

Reward = Callable[..., Sequence[float | None]]


def resample_by_reward(
    dataset: Dataset, encoder: PromptEncoder, reward_funcs: Reward | Sequence[Reward], temperature: float
) -> Dataset:
    """Redraw each pair's traces in proportion to exp(reward / temperature), keeping their number.

    Rewards are summed over the functions and scaled to span 0 to 1 within the pair. At temperature 0 the
    best trace alone is kept. Weighting by repetition leaves every loss as it is, the baselines' included.
    """
    if not temperature >= 0:
        raise InputError(f"the reward temperature must be 0 or more, not {temperature}")
    by_prompt: dict[bytes, list[int]] = defaultdict(list)
    for index, prompt in enumerate(dataset.with_format("arrow")["prompt_ids"]):
        by_prompt[hashlib.sha256(prompt.values.to_numpy()).digest()].append(index)
    groups = [group for group in by_prompt.values() if len(group) > 1]
    if not groups:
        raise InputError("rewards choose among the traces of one pair, but no pair has more than one")

    def members() -> Iterator[list[Example]]:
        return (collate([dataset[index] for index in group])["examples"] for group in groups)

    functions = [reward_funcs] if callable(reward_funcs) else reward_funcs
    scores = [_score(function, members(), encoder) for function in functions]
    kept = [group[0] for group in by_prompt.values() if len(group) == 1]
    for group, *rewards in zip(groups, *scores, strict=True):
        # As in TRL, a function that abstains adds nothing.
        total = np.nansum(np.array(rewards, dtype=float), axis=0)
        offset = draw_key(dataset[group[0]]["prompt_ids"]) / 2**32
        kept += [group[place] for place in _redraw(total, temperature, offset)]
    kept.sort()
    # A repeated trace gets draws of its own.
    known = dataset["key"][:]
    keys = [draw_key(known[index], place) for place, index in enumerate(kept)]
    return dataset.select(kept, keep_in_memory=True).remove_columns("key").add_column("key", keys)


def _score(function: Reward, groups: Iterable[Sequence[Example]], encoder: PromptEncoder) -> list[Any]:
    """The prompt is the judge's message, and a completion is a trace with its verdict."""
    decode, settings = encoder.text_tokenizer.decode, encoder.settings
    message = slice(len(settings.prefix_ids), -len(settings.suffix_ids))
    written = settings.description.written if settings.description else "Winner: Response {}".format
    prompts, completions = [], []
    for group in groups:
        prompts.append(decode(group[0].prompt_ids[message]))
        completions.append(
            [f"{decode(each.trace_ids)}\n{written(settings.labels.names[each.winner])}" for each in group]
        )
    if isinstance(function, GroupReward):
        return function.score_groups(prompts, completions)
    scores = [
        function(prompts=[prompt] * len(texts), completions=texts)
        for prompt, texts in zip(prompts, completions, strict=True)
    ]
    if list(map(len, scores)) != list(map(len, completions)):
        raise InputError("a reward function must return one score for each completion")
    return scores


def _redraw(rewards: np.ndarray, temperature: float, offset: float) -> list[int]:
    """Systematic resampling: each count is within one of its expected value."""
    if not temperature:
        best = np.flatnonzero(rewards == rewards.max())
        return [int(best[int(offset * len(best))])]
    weights = np.exp((rewards - rewards.max()) / (np.ptp(rewards) or 1) / temperature)
    points = (offset + np.arange(len(rewards))) / len(rewards) * weights.sum()
    return np.searchsorted(weights.cumsum()[:-1], points, side="right").tolist()
