"""From a pair to a verdict: which rollouts to ask for, when to stop, and how to pool them."""

import math
import unicodedata
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from latentgrm.data.prompt.answers import answer_of, trim
from latentgrm.data.prompt.encoder import OverlongError, PromptEncoder, whole_characters
from latentgrm.errors import InputError
from latentgrm.judging.plan import Plan, Prompt, Rollout, RolloutRequest
from latentgrm.judging.pooling import (
    Logits,
    centred,
    foregone,
    leader,
    majority_logits,
    margin,
    mean_logits,
    softmax,
    support,
    verdict_of,
)
from latentgrm.judging.rollouts import Rollouts, encode_pair, in_orders, marks_of, step_cap, usable_exits
from latentgrm.protocol import EarlyExit, JudgeOptions, JudgeSettings, Pair, Verdict, draw_key

if TYPE_CHECKING:  # A server's client imports this module, and needs no torch.
    from latentgrm.latent import Trajectory

Rounds = Generator[list[RolloutRequest], list[Rollout], Verdict]
_SWAP_TOKENS = 32
"""More than swapping the responses can add to a prompt: only the tokens at their edges change."""


def judged_text(pair: Pair, options: JudgeOptions) -> Pair:
    """The pair as the judge sees it: by default, the answers without their own reasoning.

    A response without an answer is empty, even if reasoning is kept.
    """

    def clean(response: str) -> str:
        answer = answer_of(response)
        return trim(response) if answer and options.keep_reasoning else answer

    return replace(pair, response_a=clean(pair.response_a), response_b=clean(pair.response_b))


def orders_of(pair: Pair, settings: JudgeSettings, options: JudgeOptions) -> list[bool]:
    """For each prompt of a pair, whether its responses are swapped."""
    if options.protocol == "paper" or not settings.labels.is_pairwise:
        return [False]
    # The same two prompts run in the same sequence whichever response the caller named first.
    # By hash, so that a policy cannot learn how to be shown first.
    a, b = ((draw_key(response), response) for response in (pair.response_a, pair.response_b))
    return [False, True] if a <= b else [True, False]


def shown_pairs(pair: Pair, settings: JudgeSettings, options: JudgeOptions) -> list[Pair]:
    """The pair as the judge sees it, in each order that the protocol asks for."""
    pair = judged_text(pair, options)
    return [pair, pair.swapped()][: len(orders_of(pair, settings, options))]


def likely_pairs(pair: Pair, settings: JudgeSettings, options: JudgeOptions) -> list[Pair]:
    """Those of `shown_pairs` that most verdicts read."""
    pair = judged_text(pair, options)
    orders = orders_of(pair, settings, options)[: 1 if _may_skip_an_order(settings, options) else None]
    return in_orders(pair, orders)


def _may_skip_an_order(settings: JudgeSettings, options: JudgeOptions) -> bool:
    return not options.both_orders and any(early.one_order for early in usable_exits(settings, options))


def check_pair(pair: Pair, encoder: PromptEncoder, options: JudgeOptions) -> None:
    """Raise what `plan_verdict` would, at less cost."""
    try:
        for shown in shown_pairs(pair, encoder.settings, options):
            encoder.check(shown)
    except OverlongError:
        plan_verdict(pair, encoder, options)
    step_cap(encoder.settings, options)


def plan_verdict(pair: Pair, encoder: PromptEncoder, options: JudgeOptions) -> Plan[Verdict]:
    """Encode a pair and plan its verdict. Bad input raises here, before any rollout is run."""
    pair = judged_text(pair, options)
    orders = orders_of(pair, encoder.settings, options)
    if len(orders) > 1 and (plan := _plan_first_order(pair, orders, encoder, options)):
        return plan
    voting = _start_voting(pair, orders, encoder, options)
    if options.protocol == "paper":
        return Plan(voting.prompts, voting.votes, voting.max_steps, voting.majority())
    return Plan(voting.prompts, voting.likely_votes, voting.max_steps, voting.adaptive())


def _plan_first_order(
    pair: Pair, orders: Sequence[bool], encoder: PromptEncoder, options: JudgeOptions
) -> Plan[Verdict] | None:
    """A plan that tokenises its second order only to read it. None where that prompt has to be checked."""
    if not _may_skip_an_order(encoder.settings, options) or _spelling(pair.response_a) == _spelling(
        pair.response_b
    ):
        return None
    first, second = in_orders(pair, orders)
    try:
        prompt = encoder.encode(first)
    except OverlongError:
        return None
    if len(prompt) + _SWAP_TOKENS > encoder.settings.max_prompt_tokens:
        return None
    voting = _Voting(orders, (prompt,), encoder.settings, options, marks_of(pair, pair, encoder.settings))
    rounds = voting.adaptive(lambda: (prompt, encoder.encode(second)))
    return Plan((prompt,), voting.likely_votes, voting.max_steps, rounds, _SWAP_TOKENS)


def _spelling(response: str) -> str:
    """Alike for any two that a tokenizer could read alike."""
    return "".join(unicodedata.normalize("NFKC", whole_characters(response)).casefold().split())


def plan_replay(pair: Pair, verdict: Verdict, encoder: PromptEncoder, options: JudgeOptions) -> Plan[Verdict]:
    """Plan to read a pair's verdict again from the trajectories saved in `verdict`, without thinking anew."""
    from latentgrm.latent import Trajectory

    if verdict.thoughts is None:
        raise InputError("the verdict has no trajectories to replay: judge with `trajectories=True`")
    orders = [thought.swapped for thought in verdict.thoughts]
    voting = _start_voting(judged_text(pair, options), orders or [False], encoder, options)
    prompts = tuple(dict.fromkeys(voting.prompts))
    width = max(map(voting.prompts.count, prompts))
    top_k = encoder.settings.top_k
    saved = [Trajectory.from_lists(thought.token_ids, thought.weights, top_k) for thought in verdict.thoughts]
    return Plan(prompts, width, max(map(len, saved), default=0), voting.replay(saved))


def _start_voting(
    pair: Pair, orders: Sequence[bool], encoder: PromptEncoder, options: JudgeOptions
) -> "_Voting":
    _, prompts, marks = encode_pair(pair, orders, encoder, options)
    return _Voting(orders, prompts, encoder.settings, options, marks)


class _Voting(Rollouts):
    """One pair's rollouts. They cycle through `prompts`; `orders` says which of those are swapped."""

    def __init__(self, orders: Sequence[bool], *shared: Any) -> None:
        super().__init__(*shared)
        self.orders, labels = orders, self.settings.labels
        # Noise acts on latents alone: without any, all votes would be the same.
        self.votes = self.options.votes if self.max_steps else 1
        # The model is not asked: nothing in its training says that silence is the worst answer.
        self.is_forfeit = self.marks["unanswered"] and (labels.is_pairwise or labels.scores)

    @property
    def likely_votes(self) -> int:
        """A calibrated judge seldom votes on a familiar pair."""
        return 1 if self.is_tested else max(1, self.votes - 1)

    def majority(self) -> Rounds:
        """The paper's protocol. Each round asks for the fewest votes that could settle the majority."""
        if self.is_forfeit:
            return self._verdict(None)
        needed = self.votes // 2 + 1 if self.options.early_stop else math.inf
        while (cast := len(self.rollouts)) < self.votes:
            if (lead := leader(self._logits())[1]) >= needed:
                break
            self.rollouts += yield self._noisy(range(cast, int(min(cast + needed - lead, self.votes))))
        return self._verdict(majority_logits(self._logits()))

    def adaptive(self, every_prompt: Callable[[], tuple[Prompt, ...]] | None = None) -> Rounds:
        """Early read-outs, first in one order. Then each order to its end, and noisy votes if unsure."""
        if self.is_forfeit or len(set(self.prompts)) < len(self.prompts):
            return self._verdict(None)
        known = self.prompts
        for one_order in (True, False):
            is_alone = one_order and not self.options.both_orders
            self.prompts = known[:1] if is_alone else every_prompt() if every_prompt else known
            for early_exit in (each for each in self.exits_to_try() if each.one_order == one_order):
                yield from self.think_until(early_exit.steps)
                if self._is_sure(early_exit):
                    return self._verdict(self._calibrated_mean())
        yield from self.think_until(self.max_steps)
        if self.votes > 1 and margin(mean_logits(self._logits())) < self.vote_margin:
            self.rollouts += yield self._noisy(range(self.votes - 1))
        return self._verdict(mean_logits(self._logits()))

    def replay(self, trajectories: Sequence["Trajectory"]) -> Rounds:
        """One given trajectory after each prompt, pooled as the protocol pools its own."""
        if self.is_forfeit or not trajectories:
            return self._verdict(None)
        self.rollouts = yield [
            RolloutRequest(prompt=prompt, max_steps=len(trajectory), prefix=trajectory)
            for prompt, trajectory in zip(self.prompts, trajectories, strict=True)
        ]
        is_paper = self.options.protocol == "paper"
        return self._verdict(majority_logits(self._logits()) if is_paper else self._calibrated_mean())

    def _is_sure(self, early_exit: EarlyExit) -> bool:
        """An exit's margin was tested on the first order, or on the mean. A second order can only object."""
        rows = self._logits()
        tested = rows[0] if early_exit.one_order else mean_logits(rows)
        return min(margin(tested), support(mean_logits(rows), tested.index(max(tested)))) >= early_exit.margin

    def _calibrated_mean(self) -> Logits:
        scale = self.exit_scale(one_order=self.settings.labels.is_pairwise and len(self.rollouts) == 1)
        return [scale * logit for logit in mean_logits(self._logits())]

    def _noisy(self, votes: range) -> list[RolloutRequest]:
        prompt_keys = [draw_key(self.options.seed, prompt) for prompt in self.prompts]
        return [
            RolloutRequest(
                prompt=prompt,
                max_steps=self.max_steps,
                min_steps=self.options.min_steps,
                noise_scale=self.settings.noise_scale,
                noise_key=draw_key(prompt_key, vote),
            )
            for vote in votes
            for prompt, prompt_key in zip(self.prompts, prompt_keys, strict=True)
        ]

    def is_swapped(self, index: int) -> bool:
        return self.orders[index % len(self.orders)]

    def _logits(self) -> list[Logits]:
        """Each rollout's, for the responses in the caller's order."""
        return [
            centred(rollout.logits[::-1] if self.is_swapped(index) else rollout.logits)
            for index, rollout in enumerate(self.rollouts)
        ]

    def _verdict(self, logits: Logits | None) -> Verdict:
        """Without `logits`, the pair's text alone decides."""
        settings = self.settings
        probabilities = softmax(logits) if logits else foregone(settings.labels, self.marks["unanswered"])
        return replace(verdict_of(probabilities, settings.description), **self.effort(), **self.marks)
