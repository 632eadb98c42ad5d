"""From TRL's flat rows on each rank to whole groups, and back."""

import logging
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

from latentgrm.consensus.method import Group, Method, Selection, Spread, require
from latentgrm.data.conversation import Text
from latentgrm.protocol import InputError
from latentgrm.rewards.ranks import across_ranks, gather, on_this_rank, rank_and_count

logger = logging.getLogger(__name__)


class _Row(NamedTuple):
    prompt: Any
    completion: Any
    rubric: Any
    is_cut_off: bool


class GroupReward:
    """Any `Method` as a reward: a completion's score among the completions of its prompt.

    TRL splits a group across ranks and does not pass its size. The size is read from the trainer that
    calls, or that `bind` was given, and otherwise from `group_size`. `name` heads the logged metrics.
    With `finished_only`, a completion that the trainer cut off counts as blank.
    """

    rubric_column = ""
    """Only the rewards that have a judge read one."""

    def __init__(
        self,
        method: Method,
        *,
        group_size: int | None = None,
        name: str | None = None,
        finished_only: bool = True,
    ) -> None:
        is_size = group_size is None or (isinstance(group_size, int) and group_size >= 1)
        require(is_size, "group_size", "a whole number from 1 up", group_size)
        self.method, self.group_size, self.finished_only = method, group_size, finished_only
        self.__name__ = name or type(self).__name__
        self._trainer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    def bind(self, trainer: Any) -> Self:
        """Needed only behind a wrapper that does not pass TRL's keywords on."""
        self._trainer = trainer
        return self

    def score_groups(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Sequence[Text]],
        rubrics: Sequence[Any] | None = None,
    ) -> list[list[float]]:
        """Rewards for whole groups of any size, one a prompt. It needs no trainer and no other rank."""
        rubrics = [None] * len(prompts) if rubrics is None else rubrics
        if isinstance(prompts, str) or not len(prompts) == len(completions) == len(rubrics):
            raise InputError(
                "give lists of equal length: a prompt, its completions and its rubric for each group"
            )
        groups = [Group.of(*parts) for parts in zip(completions, prompts, rubrics, strict=True)]
        return [selection.scores for selection in self._select(groups, on_this_rank, None)]

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        completion_ids: Sequence[Sequence[int]] | None = None,
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        caller = getattr(log_metric, "__self__", None)
        trainer = caller if hasattr(caller, "num_generations_eval") else self._trainer
        rubrics = columns.get(self.rubric_column) or [None] * len(prompts)
        cut_off = [False] * len(prompts)
        if self.finished_only and trainer is not None and completion_ids is not None:
            ends = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}
            cut_off = [not ends.intersection(ids[-1:]) for ids in completion_ids]
        own = [_Row(*row) for row in zip(prompts, completions, rubrics, cut_off, strict=True)]
        spread: Spread
        if (size := self._size(trainer)) is not None:
            shares, rank, spread = gather(own), rank_and_count()[0], across_ranks
        elif trainer_state is None and all(prompt == prompts[0] for prompt in prompts):
            shares, rank, spread, size = [own], 0, on_this_rank, len(own) or 1  # One whole group.
        else:
            raise InputError(
                f"{self.__name__} does not know how many completions a prompt has. "
                "Pass `group_size=num_generations`, or call `reward.bind(trainer)`"
            )
        # From here on, all ranks hold the same rows, and so meet the same faults.
        rows = [row for share in shares for row in share]
        if rows and all(row.is_cut_off for row in rows):
            logger.warning(
                "%s: every completion was cut off, and scores 0. "
                "Raise max_completion_length, or pass finished_only=False",
                self.__name__,
            )
        groups = _cut_into_groups(rows, size)
        selections = self._select(groups, spread, trainer_state and trainer_state.global_step)
        if log_metric:
            for name, value in _diagnostics(groups, selections).items():
                log_metric(f"rewards/{self.__name__}/{name}", value)
        start = sum(map(len, shares[:rank]))
        return [score for selection in selections for score in selection.scores][start : start + len(own)]

    def _select(self, groups: Sequence[Group], spread: Spread, step: int | None) -> list[Selection]:
        return self.method.select_many(groups, spread)

    def _size(self, trainer: Any) -> int | None:
        if trainer is None:
            return self.group_size
        if self.group_size not in (None, trainer.num_generations):
            raise InputError(
                f"group_size is {self.group_size}, but num_generations is {trainer.num_generations}"
            )
        return trainer.num_generations if trainer.model.training else trainer.num_generations_eval


def _cut_into_groups(rows: Sequence[_Row], size: int) -> list[Group]:
    """By position: a prompt that comes twice in a batch makes two groups."""
    groups = []
    for start in range(0, len(rows), size):
        members = rows[start : start + size]
        if len(members) < size or any(row.prompt != members[0].prompt for row in members):
            raise InputError(
                f"the {len(rows)} completions do not come in groups of {size} for one prompt. "
                "If evaluation has its own `num_generations_eval`, call `reward.bind(trainer)`"
            )
        completions = ["" if row.is_cut_off else row.completion for row in members]
        groups.append(Group.of(completions, _text_parts(members[0].prompt), members[0].rubric))
    return groups


def _text_parts(prompt: Any) -> Any:
    """Completions for a prompt with an image can still be compared."""
    if not isinstance(prompt, list):
        return prompt
    return [
        {**message, "content": [part for part in parts if not isinstance(part, Mapping) or part.get("text")]}
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list)
        else message
        for message in prompt
    ]


def _diagnostics(groups: Sequence[Group], selections: Sequence[Selection]) -> dict[str, float]:
    """Means over the groups. Length is correlated within groups, as advantages are, and without blanks."""
    details: dict[str, list[float]] = {}
    deviations = [np.zeros((0, 2))]
    for group, selection in zip(groups, selections, strict=True):
        for name, value in selection.details.items():
            details.setdefault(name, []).append(value)
        scored = zip(group.candidates, selection.scores, strict=True)
        if points := [(len(text), score) for text, score in scored if text.strip()]:
            deviations.append(np.array(points) - np.mean(points, axis=0))
    lengths, scores = np.concatenate(deviations).T
    scale = np.linalg.norm(lengths) * np.linalg.norm(scores)
    correlation = float(lengths @ scores / scale) if scale > 1e-9 else 0.0
    return {name: fmean(values) for name, values in details.items()} | {"length_correlation": correlation}


def reward_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take the keywords of `GroupReward` out of `options`."""
    return {name: options.pop(name) for name in ("group_size", "name", "finished_only") if name in options}
