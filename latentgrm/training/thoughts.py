"""The judge's own trajectories for its training records, for the interpreter to learn from."""

import logging
from collections.abc import Sequence
from os import PathLike

from accelerate import PartialState
from datasets import Dataset, concatenate_datasets

from latentgrm.judging.loading import read_settings
from latentgrm.judging.plan import run_each, whole_rollout
from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.latent import Trajectory
from latentgrm.launching.processes import in_shares
from latentgrm.protocol import draw_key
from latentgrm.training.dataset.examples import Example, batches, credence, with_latents

logger = logging.getLogger(__name__)

_ROLLOUTS_PER_CALL = 1024


def with_own_thoughts(targets: Dataset, judge: str | PathLike[str], seed: int = 0) -> Dataset:
    """Add the judge's own trajectories, about half of them noisy, to the interpreter's training set.

    One is left out unless it ends by itself in the record's verdict: the trace does not say what such a
    trajectory holds, and would teach the interpreter to cover up the judge's mistakes.

    Args:
        targets: What Stage 2 trained on.
        judge: The folder or hub id of the judge that Stage 2 made.
        seed: Decides the noise.

    Returns:
        `targets`, then its records once more, each with the judge's trajectory as its latents.

    Example:
        >>> dataset = with_own_thoughts(stage1.export_targets(), "out/judge")
    """
    return add_thoughts(targets, open_judge(judge), seed)


def open_judge(judge: str | PathLike[str]) -> TransformersBackend:
    return TransformersBackend.load(str(judge), read_settings(str(judge)), device=PartialState().device)


def add_thoughts(targets: Dataset, backend: TransformersBackend, seed: int) -> Dataset:
    def think(examples: Sequence[Example]) -> list[Trajectory | None]:
        keys = [draw_key(seed, example.key, "own thought") for example in examples]
        requests = (
            whole_rollout(example.prompt_ids, backend.settings, key if key % 2 else None)
            for example, key in zip(examples, keys, strict=True)
        )
        return [
            made.trajectory if made.ended and credence(example, made)[0] else None
            for example, made in zip(examples, run_each(backend, requests), strict=True)
        ]

    def think_about(rows: Sequence[int]) -> list[Trajectory | None]:
        parts = batches(targets.select(rows), _ROLLOUTS_PER_CALL)
        return [trajectory for examples in parts for trajectory in think(examples)]

    every = in_shares(think_about, range(len(targets)))
    kept = {index: trajectory for index, trajectory in enumerate(every) if trajectory}
    logger.info("%d of the judge's %d trajectories end in their record's verdict", len(kept), len(every))
    if not kept:
        return targets
    own = with_latents(Dataset(targets.with_format("arrow")[list(kept)]), list(kept.values()))
    return concatenate_datasets([targets, own])
