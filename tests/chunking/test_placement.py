import itertools

import numpy as np
import pytest

from latentgrm.chunking.costs import Sizes
from latentgrm.chunking.placement import allocate, fixed_cuts, reach, refine


def test_sizes_are_the_papers_at_rate_8_and_scale():
    assert (Sizes(8).smallest, Sizes(8).largest) == (4, 16)
    sizes = np.arange(4, 17)
    outside = np.array([max(6 - size, size - 10, 0) for size in sizes])
    assert Sizes(8).cost(sizes) == pytest.approx(0.5 * outside**2 + 0.02 * (sizes - 8) ** 2)
    assert Sizes(24).cost(3 * sizes) == pytest.approx(Sizes(8).cost(sizes))


@pytest.mark.parametrize("rate", [1.5, 2, 3.3, 8])
def test_the_dp_finds_what_trying_every_placement_finds(rate):
    rng, sizes = np.random.default_rng(0), Sizes(rate)
    for _ in range(5):
        num_tokens = int(rng.integers(int(2 * rate) + 1, int(4 * rate)))
        start = fixed_cuts(num_tokens, rate)
        cut_costs, fragments = rng.uniform(-3, 14, num_tokens + 1), rng.choice([0.0, 8.0], num_tokens + 1)

        placements = np.array(
            [(*inner, num_tokens) for inner in itertools.combinations(range(1, num_tokens), len(start) - 1)]
        )
        placements = placements[np.abs(placements - start).max(axis=1) <= reach(rate)]
        lengths = np.diff(placements, prepend=0)
        totals = (
            cut_costs[placements]
            + fragments[placements] * sizes.is_short(lengths)
            + sizes.cost(lengths)
            + sizes.band_cost(lengths)
            + sizes.shift_cost(placements - start)
        ).sum(axis=1)
        assert refine(start, cut_costs, fragments, sizes).tolist() == placements[totals.argmin()].tolist()


def test_allocation_is_the_best_of_all():
    rng, sizes = np.random.default_rng(0), Sizes(8)
    for _ in range(20):
        lengths = rng.integers(8, 40, 3)
        budget = -(-lengths.sum() // 8)
        options = np.array([c for c in itertools.product(range(1, 9), repeat=3) if sum(c) == budget])
        counts = allocate(lengths, budget, sizes)
        assert counts.sum() == budget
        assert (counts * sizes.cost(lengths / counts)).sum() == pytest.approx(
            (options * sizes.cost(lengths / options)).sum(axis=1).min()
        )


def test_fixed_cuts():
    assert fixed_cuts(20, 8).tolist() == [8, 16, 20]
    assert fixed_cuts(10, 2.5).tolist() == [2, 5, 7, 10]
    assert fixed_cuts(3, 1e30).tolist() == [3]
