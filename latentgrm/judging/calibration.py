"""Choose, on labelled validation pairs, when the default protocol may stop thinking."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from latentgrm.data.graded import GradedResponse
from latentgrm.data.prompt.answers import unanswered
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import Record
from latentgrm.judging.familiarity import fit_familiarity
from latentgrm.judging.grading import rubric_parts
from latentgrm.judging.plan import Backend, Plan, Prompt, Rollout, RolloutRequest, shared_tokens
from latentgrm.judging.pooling import centred, margin, mean_logits
from latentgrm.judging.rollouts import in_orders
from latentgrm.judging.voting import judged_text, orders_of, plan_verdict, shown_pairs
from latentgrm.protocol import Calibration, EarlyExit, Familiarity, Grading, JudgeOptions, JudgeSettings, Pair

Item = TypeVar("Item", Record, GradedResponse)
Readouts = list[list[list[Rollout]]]
"""[items][candidate exits][orders]"""

_CANDIDATE_EXITS = 16
_MAX_EXITS = 3
"""Each exit costs every pair that passes it a round."""
_STEP_TOKENS = 5
"""A latent step takes about as long as reading so many tokens of a prompt."""
_READOUT_STEPS = 2
"""The closing token and the last latent, which a rollout that goes on reads again."""
_MIN_SAVING = 0.01
"""The share of all the work that an exit must save to be worth its round."""
_SCALES = np.geomspace(1 / 64, 64, 241)


def calibrate(
    records: Sequence[Record],
    encoder: PromptEncoder,
    backend: Backend,
    typical_steps: int,
    tolerance: float,
    training_pairs: Sequence[Pair] = (),
) -> Calibration | None:
    """Early exits that are expected to turn at most `tolerance` of all verdicts from right to wrong.

    None if there are too few pairs to support that promise: it takes 1 / `tolerance` distinct ones.
    The exits are for pairs that differ from `training_pairs` no more than the records do. Without those,
    half of the records stand in for them, and less is known to be familiar.
    """
    records = [record for record in records if not unanswered(record.pair, encoder.settings.labels)]
    records = _once_each(records, partial(shown_pairs, settings=encoder.settings, options=JudgeOptions()))
    allowance = math.floor(tolerance * (len(records) + 1))
    if not allowance:
        return None
    steps, settings = _candidate_steps(typical_steps), encoder.settings
    pairs = [_judged(record.pair) for record in records]
    orders = [orders_of(pair, settings, JudgeOptions()) for pair in pairs]
    shown = list(map(in_orders, pairs, orders))
    results, prompts = _read_along(shown, encoder, backend, steps)
    ways = [True, False] if settings.labels.is_pairwise else [False]
    candidates = [(one_order, count) for one_order in ways for count in [*steps, settings.max_steps]]
    read = [[each[: 1 if one_order else None] for one_order in ways for each in own] for own in results]
    labels = (settings.labels.names.index(record.winner) for record in records)
    support = np.array(
        [
            [_signed_margin(each, swaps, label) for each in own]
            for own, swaps, label in zip(read, orders, labels, strict=True)
        ]
    )
    return Calibration(
        choose_exits(support, _costs(read, prompts), _are_cut(read), candidates, allowance),
        choose_vote_margin(support[:, -1], _vote(records, support[:, -1], encoder, backend)),
        _familiarity(pairs, list(map(_judged, training_pairs)), settings),
    )


def calibrate_grades(
    responses: Sequence[GradedResponse],
    encoder: PromptEncoder,
    backend: Backend,
    typical_steps: int,
    tolerance: float,
    training_pairs: Sequence[Pair] = (),
) -> Grading:
    """`calibrate` for grades, of which one is right only if all its criteria are. It also scales `p_met`."""
    encoder, options = encoder.for_grades(), JudgeOptions()
    settings, steps = encoder.settings, _candidate_steps(typical_steps)
    assert settings.grading
    responses = [
        each for each in responses if len(each.met) <= len(settings.criterion_ids) and {0, 1} & {*each.met}
    ]
    responses = _once_each(responses, partial(rubric_parts, settings=settings, options=options))
    if not responses:
        return settings.grading
    shown = [rubric_parts(each.pair, settings, options) for each in responses]
    results, prompts = _read_along(shown, encoder, backend, steps)
    log_odds = np.array(
        [[rollout.criteria for (rollout,) in own] for own in results]
    )  # [items, exits, places]
    met = np.array([[*each.met, *[None] * (log_odds.shape[2] - len(each.met))] for each in responses], float)
    signed = log_odds * np.where((met == 0) | (met == 1), 2 * met - 1, np.nan)[:, None]
    is_read = np.arange(log_odds.shape[2]) < np.array([len(each.met) for each in responses])[:, None, None]
    support = np.abs(log_odds).min(2, where=is_read, initial=np.inf) * np.sign(np.nanmin(signed, 2))

    def scale(rows: np.ndarray, column: int) -> float:
        return fit_scale((chosen := signed[rows, column])[~np.isnan(chosen)])

    if not (allowance := math.floor(tolerance * (len(responses) + 1))):
        return replace(settings.grading, scale=scale(np.arange(len(responses)), -1))
    candidates = [(False, count) for count in [*steps, settings.max_steps]]
    exits = choose_exits(support, _costs(results, prompts), _are_cut(results), candidates, allowance, scale)
    seen = [part for pair in training_pairs for part in rubric_parts(pair, settings, options)]
    calibration = Calibration(exits, 0.0, _familiarity([part for (part,) in shown], seen, settings))
    return replace(settings.grading, calibration=calibration, scale=scale(np.arange(len(responses)), -1))


def _once_each(items: Sequence[Item], shown: Callable[[Pair], list[Pair]]) -> list[Item]:
    """A pair in its other order, or with another trace, is no further evidence that an exit is safe."""
    return list({frozenset(shown(item.pair)): item for item in items}.values())


def _candidate_steps(typical_steps: int) -> list[int]:
    return sorted({typical_steps * index // _CANDIDATE_EXITS for index in range(_CANDIDATE_EXITS)})


def _familiarity(pairs: list[Pair], seen: list[Pair], settings: JudgeSettings) -> Familiarity:
    return fit_familiarity(*((seen, pairs) if seen else (pairs[1::2], pairs[::2])), settings.template)


def _judged(pair: Pair) -> Pair:
    return judged_text(pair, JudgeOptions())


def _vote(
    records: Sequence[Record], support: np.ndarray, encoder: PromptEncoder, backend: Backend
) -> np.ndarray:
    """Whether each pair's verdict is right with noisy votes.

    Votes gain nothing above the surest wrong verdict, so no margin lies there, and none are cast there.
    """
    right = support > 0
    unsure = np.flatnonzero(np.abs(support) <= np.abs(support[~right]).max(initial=-1))
    in_full = JudgeOptions(early_stop=False)
    verdicts = backend.run([plan_verdict(records[index].pair, encoder, in_full) for index in unsure])
    right[unsure] = [
        (verdict.label or verdict.winner) == records[index].winner
        for index, verdict in zip(unsure, verdicts, strict=True)
    ]
    return right


def _signed_margin(rollouts: list[Rollout], orders: list[bool], label: int) -> float:
    shown = zip(rollouts, orders, strict=False)
    logits = mean_logits([centred(rollout.logits[:: -1 if swapped else 1]) for rollout, swapped in shown])
    return margin(logits) if logits[label] == max(logits) else -margin(logits)


def _read_along(
    items: Sequence[Sequence[Pair]], encoder: PromptEncoder, backend: Backend, steps: list[int]
) -> tuple[Readouts, list[tuple[Prompt, ...]]]:
    """Read-outs after each of `steps`, and then at the end. Also each item's prompts."""
    cap = encoder.settings.max_steps

    def rounds(prompts: tuple[Prompt, ...]) -> Generator[list[RolloutRequest], list[Rollout], Any]:
        requests = [RolloutRequest(prompt=prompt, max_steps=cap) for prompt in prompts]
        whole = yield requests
        readouts = []
        for count in steps:
            cut = [rollout.trajectory[:count] for rollout in whole]
            readouts.append(
                (yield [replace(r, prefix=c, max_steps=len(c)) for r, c in zip(requests, cut, strict=True)])
            )
        return [*readouts, whole]

    encoded = [tuple(map(encoder.encode, shown)) for shown in items]
    return backend.run([Plan(prompts, 1, cap, rounds(prompts)) for prompts in encoded]), encoded


def _costs(readouts: Readouts, prompts: Sequence[tuple[Prompt, ...]]) -> np.ndarray:
    """[items, candidates], in prompt tokens. The second order reads only where it departs from the first."""
    rows = []
    for own, (first, *others) in zip(readouts, prompts, strict=True):
        both = len(first) + sum(len(other) - shared_tokens(first, other) for other in others)
        steps = [sum(len(rollout.trajectory) + _READOUT_STEPS for rollout in each) for each in own]
        rows.append(
            [
                (both if each[1:] else len(first)) + _STEP_TOKENS * n
                for each, n in zip(own, steps, strict=True)
            ]
        )
    return np.array(rows, float)


def _are_cut(readouts: Readouts) -> np.ndarray:
    return np.array([[not all(rollout.ended for rollout in each) for each in own] for own in readouts])


def choose_exits(
    support: np.ndarray,
    costs: np.ndarray,
    are_cut: np.ndarray,
    candidates: Sequence[tuple[bool, int]],
    allowance: int,
    scale_of: Callable[[np.ndarray, int], float] | None = None,
) -> tuple[EarlyExit, ...]:
    """`support` [pairs, candidates] holds the margin at each candidate exit, negative if it is wrong.

    A candidate is an exit's `one_order` and `steps`, in the order of their use. The last is thinking in full.

    A harmful read-out is wrong where thinking in full is right. With a margin just above the k-th most
    confident of them, a new pair is harmed with probability at most k / (pairs + 1). The k of all exits
    add up to `allowance`, and each unit goes where it saves most. `scale_of` fits an exit's scale from
    the rows that take it and its column, in place of their margins.
    """
    margins, right_in_full = np.abs(support), support[:, -1] > 0

    @cache
    def least_margin(column: int, rank: int) -> float:
        harmful = np.sort(-support[(support[:, column] <= 0) & right_in_full, column])[::-1]
        if rank > len(harmful):  # Below every margin seen, nothing is known.
            return max(float(margins[:, column].min()), math.ulp(0))
        return math.nextafter(float(harmful[rank - 1]), math.inf)

    def cost(ranks: dict[int, int]) -> float:
        if any(candidates[one][1] > candidates[later][1] for one, later in pairwise(sorted(ranks))):
            return math.inf  # A rollout does not go back.
        spent = costs[:, -1]
        for column in sorted(ranks, reverse=True):
            passing = spent + are_cut[:, column] * _STEP_TOKENS * _READOUT_STEPS
            spent = np.where(
                margins[:, column] >= least_margin(column, ranks[column]), costs[:, column], passing
            )
        return spent.sum() * (1 + _MIN_SAVING * len(ranks))

    def with_one_more(ranks: dict[int, int]) -> dict[int, int]:
        columns = ranks if len(ranks) == _MAX_EXITS else range(len(candidates) - 1)
        return min([ranks, *(ranks | {column: ranks.get(column, 0) + 1} for column in columns)], key=cost)

    ranks: dict[int, int] = {}
    for _ in range(allowance):
        ranks = with_one_more(ranks)
    # The best first exit need not be one of the best few, so each unit may move again.
    while ranks:
        fewer = (
            {other: n - (other == column) for other, n in ranks.items() if n > (other == column)}
            for column in ranks
        )
        if cost(best := min(map(with_one_more, fewer), key=cost)) >= cost(ranks):
            break
        ranks = best
    exits, thinking = [], np.ones(len(support), bool)
    for column in sorted(ranks):
        leaves = thinking & (margins[:, column] >= (least := least_margin(column, ranks[column])))
        cut_short, (one_order, steps) = leaves & are_cut[:, column], candidates[column]
        scale = scale_of(cut_short, column) if scale_of else fit_scale(support[cut_short, column])
        exits.append(EarlyExit(steps, least, scale, one_order))
        thinking &= ~leaves
    return tuple(exits)


def fit_scale(support: np.ndarray) -> float:
    """Platt's scaling of the signed margins. His smoothed labels keep it finite if all are right."""
    if not len(support):
        return 1.0
    scaled, target = _SCALES[:, None] * support, (len(support) + 1) / (len(support) + 2)
    losses = target * np.logaddexp(0, -scaled) + (1 - target) * np.logaddexp(0, scaled)
    return float(_SCALES[losses.sum(1).argmin()])


def choose_vote_margin(support: np.ndarray, voted_right: np.ndarray) -> float:
    """The lowest margin at which voting below it is most accurate. `support` is the noise-free one."""
    order = np.argsort(np.abs(support))
    gains = np.cumsum(voted_right[order].astype(int) - (support[order] > 0))
    best = int(gains.argmax())
    return math.nextafter(float(abs(support[order[best]])), math.inf) if gains[best] > 0 else 0.0
