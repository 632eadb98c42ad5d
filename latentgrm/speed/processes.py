"""A process for each measurement. It imports no torch, so that start-up can be timed."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from latentgrm.errors import T


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """No import, cache, peak of memory or GPU memory carries over, in either direction."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
