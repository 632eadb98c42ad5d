"""Shorten an over-long pair field by field, so that the prompt keeps all of its headings."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from latentgrm.data.conversation import Turn, join_turns, split_turns
from latentgrm.data.prompt import MAX_CHARACTERS_PER_TOKEN, OverlongError, PromptEncoder
from latentgrm.protocol import Pair

_GAP = " [...] "
_FEWEST_CHARACTERS = 16


def shorten(pair: Pair, encoder: PromptEncoder) -> Pair:
    """As much of the pair as fits in both orders. Swapping the responses swaps the result.

    A conversation first loses its oldest turns, down to its system message and its last turn. If that is
    not enough, the longest fields lose their middles, all down to the same number of characters.
    """
    turns = split_turns(pair.instruction)
    system = [turn for turn in turns[:-1][:1] if turn.role == "System"]
    history = turns[len(system) :]

    def without_oldest(count: int) -> Pair:
        return replace(pair, instruction=join_turns(system + history[count:])) if count else pair

    def cut_to(length: int) -> Pair:
        kept = [Turn(role, _cut(text, length)) for role, text in system + history[-1:]]
        return Pair(
            join_turns(kept) or _cut(pair.instruction, length),
            _cut(pair.response_a, length),
            _cut(pair.response_b, length),
            pair.rubric and _cut(pair.rubric, length),
        )

    limit = encoder.settings.max_prompt_tokens
    longest = max(map(len, (pair.instruction, pair.response_a, pair.response_b, pair.rubric or "")))
    lengths = range(min(longest, limit * MAX_CHARACTERS_PER_TOKEN), _FEWEST_CHARACTERS - 1, -1)
    shortened = _first_fit(without_oldest, range(len(history)), encoder) or _first_fit(
        cut_to, lengths, encoder
    )
    if shortened is None:
        raise OverlongError(f"the prompt cannot be shortened to this judge's limit of {limit:,} tokens")
    return shortened


def _first_fit(
    shortened: Callable[[int], Pair], amounts: Sequence[int], encoder: PromptEncoder
) -> Pair | None:
    """Bisect over ever shorter pairs. Tokens need not fall with every character, but the result did fit."""

    def fits(amount: int) -> bool:
        pair = shortened(amount)
        try:
            encoder.encode(pair)
            encoder.encode(pair.swapped())
        except OverlongError:
            return False
        return True

    index = bisect_left(amounts, True, key=fits)
    return shortened(amounts[index]) if index < len(amounts) else None


def _cut(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    kept = (length - len(_GAP)) // 2
    return f"{text[:kept]}{_GAP}{text[-kept:]}"
