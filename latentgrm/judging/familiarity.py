"""Tell from its text alone whether a pair is like those on which a judge's early exits were tested.

Each field is measured by its length, its repetition and its share of n-grams that training did not show.
Saved judges hold limits on these measures, so a measure that changes needs a new name.
"""

import base64
import math
import random
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from latentgrm.data.prompt.template import template_fields
from latentgrm.protocol import Familiarity, Pair

FALSE_ALARMS = 0.02
"""The share of pairs like the calibration pairs that may be taken for unfamiliar."""

_WORD = re.compile(r" ?[^\W\d\u0e00-\uffff]+| ?\S|\s")
"""Not tokens, of which one typo makes many. Digits, and scripts written without spaces, go by character."""
_ORDERS = (1, 2, 4)
_USUALLY_UNSEEN = np.array([[0.2], [0.4]])
"""Of words, and of two words together."""
_MEASURES = (
    *("long", "short", "many_lines", "few_lines", "repeated", "strange_words", "strange_phrases"),
    *(f"unseen_{order}" for order in _ORDERS),
)
_KINDS = {
    "instruction": "instruction",
    "rubric": "rubric",
    "response_a": "response",
    "response_b": "response",
}
_MIX = np.uint64(0x9E3779B97F4A7C15)
_BITS_PER_NGRAM = 16
"""One in about as many unseen n-grams passes for a known one."""
_NGRAMS_OF_EACH_ORDER = 2**14
_MAX_SAMPLED_PAIRS, _MAX_SAMPLED_NGRAMS = 10_000, 2**24


def fit_familiarity(training: Sequence[Pair], held_out: Sequence[Pair], template: str) -> Familiarity:
    """N-grams from `training`, and limits within which all but `FALSE_ALARMS` of `held_out` lie."""
    ngrams = _common_ngrams(training, template)
    measures = [_measure(pair, ngrams, template) for pair in held_out]
    limits = _fit_limits(np.array([list(each.values()) for each in measures]))
    return Familiarity(ngrams, dict(zip(measures[0], limits.tolist(), strict=True)))


def is_unfamiliar(pair: Pair, familiarity: Familiarity, template: str) -> bool:
    if not familiarity.limits:
        return False
    measures = _measure(pair, familiarity.ngrams, template)
    return any(measures.get(name, np.inf) > limit for name, limit in familiarity.limits.items())


def _texts(pair: Pair, template: str) -> Iterator[tuple[str, str]]:
    shown = template_fields(template)
    if "response_b" not in shown:  # A judge of one response.
        shown.add("response_a")
    own = ((kind, getattr(pair, field) or "") for field, kind in _KINDS.items() if field in shown)
    return ((kind, text.strip()) for kind, text in (*own, *pair.columns))


def _hash_ngrams(texts: Sequence[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    """[texts, orders, places]: the n-grams that end at each word, and at the end of the text.

    Also [texts, places], which of those lie within their text. All go at once, as numpy's calls cost most.
    """
    rows = []
    for kind, text in texts:
        words, salt = [*[""] * (_ORDERS[-1] - 1), *_WORD.findall(text), ""], zlib.crc32(kind.encode())
        rows.append([zlib.crc32(word.encode("utf-8", "replace"), salt) for word in words])
    longest = max(map(len, rows))
    grams = [np.array([row + [0] * (longest - len(row)) for row in rows], np.uint64) * _MIX]
    for order in _ORDERS[:-1]:  # Two neighbouring n-grams make one of twice the order.
        first, second = grams[-1][:, :-order], grams[-1][:, order:]
        grams.append((first ^ (first >> 29) ^ (second << 1)) * _MIX)
    hashes = np.array([each[:, _ORDERS[-1] - 1 - longest :] for each in grams]).swapaxes(0, 1) >> 32
    return hashes.astype(np.uint32), np.arange(_ORDERS[-1] - 1, longest) < [[len(row)] for row in rows]


def _common_ngrams(pairs: Sequence[Pair], template: str) -> str:
    """A Bloom filter, with one hash, of the n-grams that most pairs have. None that only one pair has."""
    found, size = [], 0  # [pairs][orders]
    for pair in random.Random(0).sample(list(pairs), min(len(pairs), _MAX_SAMPLED_PAIRS)):
        padded, is_text = _hash_ngrams(list(_texts(pair, template)))
        hashes = padded.swapaxes(0, 1)[:, is_text]
        found.append(list(map(np.unique, hashes)))
        if (size := size + hashes.size) > _MAX_SAMPLED_NGRAMS:
            break
    kept = np.empty(0, np.uint32)
    for of_order in zip(*found, strict=True):
        hashes, counts = np.unique(np.concatenate(of_order), return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_NGRAMS_OF_EACH_ORDER]
        kept = np.append(kept, hashes[commonest[counts[commonest] > 1]])
    bits = np.zeros(_BITS_PER_NGRAM * max(len(kept), 1), bool)
    bits[kept % len(bits)] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


@lru_cache(maxsize=8)
def _bits(ngrams: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(ngrams), np.uint8)).view(bool)


def _measure(pair: Pair, ngrams: str, template: str) -> dict[str, float]:
    """Higher is stranger. Of the two responses the stranger counts, so their order does not."""
    texts, bits = list(_texts(pair, template)), _bits(ngrams)
    hashes, is_text = _hash_ngrams(texts)
    unseen = ~bits[hashes % len(bits)] & is_text[:, None]
    counts, totals, stretches = (
        each.tolist() for each in (is_text.sum(1), unseen.sum(2), _densest_stretch(unseen[:, :2]))
    )
    measures: dict[str, float] = {}
    for (kind, text), own, count, total, stretch in zip(
        texts, hashes, counts, totals, stretches, strict=True
    ):
        length, lines = math.log(count), math.log(text.count("\n") + 1)
        repeated = 1 - len(set(own[2, :count].tolist())) / count
        values = (length, -length, lines, -lines, repeated, *stretch, *(each / count for each in total))
        for name, value in zip(_MEASURES, values, strict=True):
            key = f"{kind}.{name}"
            measures[key] = max(value, measures.get(key, value))
    return measures


def _densest_stretch(marks: np.ndarray) -> np.ndarray:
    """The most marks beyond the usual share in any stretch: one odd sentence shows in a long text."""
    sums = np.cumsum(marks - _USUALLY_UNSEEN, -1)
    return (sums - np.minimum.accumulate(np.minimum(sums, 0), -1)).max(-1)


def _fit_limits(values: np.ndarray) -> np.ndarray:
    """[pairs, measures] to [measures]: each measure's k-th highest value, for the largest k that will do.

    A new pair passes that as often as one of these, left out, passes the k-th highest of the others.
    """
    ranked = np.sort(values, axis=0)[::-1]
    ranked = np.vstack([ranked, ranked[-1]])
    rank = 0
    while rank + 2 < len(values) and (values > ranked[rank + 2]).any(1).mean() <= FALSE_ALARMS:
        rank += 1
    # With few pairs even the maxima flag too many. Then all limits move out by a share of their range.
    spread = ranked[rank] - np.median(values, axis=0)
    excess = (values - ranked[rank + 1]) / np.where(spread > 0, spread, np.inf)
    slack = max(0, np.quantile(excess.max(1), 1 - FALSE_ALARMS, method="higher"))
    return ranked[rank] + slack * spread + 1e-9  # Other machines may round a measure differently.
