"""What a cut and a chunk cost. The small figures are the paper's; the large ones rank its hard rules."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Positions = NDArray[np.int64]

SENTENCE_END = -3.0
LINE_END = -1.0
BEFORE_LINE_BREAK = 1.0
"""Added, so that a line break tends to stay with the line that it ends."""
CLAUSE_EDGE = 0.5
PUNCTUATION = 1.0
CODE_SEPARATOR = 1.5
WORD_GAP = 2.0
INSIDE_HEADER = 6.0
RISK = 3.0
"""For each level of risk: 1 parts words that depend on each other, 2 changes what they seem to say."""
DETACHED = 8.0 + 2 * RISK
BARE_FRAGMENT = 8.0
SUBJECT_AND_VERB = 4.0
OUTSIDE_BAND = 0.5
"""The paper starts from preferred sizes and leaves them only for a gain of this much. Here it is a cost."""
SHIFT = 0.1
"""For each token that a cut moves from even spacing."""

INSIDE_MARKER = 1e2
INSIDE_WORD = 1e3
BLOCK_END = -1e4
OUTSIDE_LIMITS = 1e6
INSIDE_CHARACTER = 1e9

_PAPER_RATE = 8


@dataclass(frozen=True)
class Sizes:
    """Chunk sizes in tokens. At rate 8 they are 4 to 16, preferably 6 to 10; other rates scale that."""

    rate: float

    @property
    def smallest(self) -> int:
        return max(1, math.floor(self.rate / 2))

    @property
    def largest(self) -> int:
        return math.ceil(2 * self.rate)

    def shift_cost(self, shifts: Positions) -> Costs:
        return SHIFT * np.abs(shifts) * _PAPER_RATE / self.rate

    def is_short(self, sizes: Positions) -> NDArray[np.bool_]:
        return sizes < 0.75 * self.rate

    def band_cost(self, sizes: Positions) -> Costs:
        return np.where(self.is_short(sizes) | (sizes > 1.25 * self.rate), OUTSIDE_BAND, 0.0)

    def cost(self, sizes: Positions | Costs) -> Costs:
        """Convex in the size. The paper measures from the block's mean size, which adds only a constant."""
        distance = np.abs(sizes / self.rate - 1) * _PAPER_RATE
        excess = np.maximum(self.smallest - sizes, 0) + np.maximum(sizes - float(self.largest), 0)
        return 0.02 * distance**2 + 0.5 * np.maximum(distance - 2, 0) ** 2 + OUTSIDE_LIMITS * excess
