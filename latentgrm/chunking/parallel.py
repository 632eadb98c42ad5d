"""An ordered, streaming map over worker processes."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import loky

Item = TypeVar("Item")
Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"
)
_function: Callable[[Any], Any]

_MAX_WORKERS = 32
"""Each holds spaCy and torch, near 1 GB."""


def available_cores() -> int:
    """Within the affinity mask and a container's quota. A daemon, such as a data loader, can start none."""
    return 1 if multiprocessing.current_process().daemon else min(loky.cpu_count(), _MAX_WORKERS)


def _install(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function


def _call(item: Any) -> Any:
    return _function(item)


def map_in_processes(
    function: Callable[[Item], Result], items: Iterable[Item], processes: int
) -> Iterator[Result]:
    """Each worker gets `function` once, and at most two items a worker are in flight.

    loky starts fresh interpreters and does not import the caller's script: forking a process that holds
    threads or CUDA is unsafe, and the standard `spawn` reruns a script that has no `__main__` guard.
    """
    pool = loky.ProcessPoolExecutor(processes, initializer=_install, initargs=(function,), env=_ONE_THREAD)
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) >= 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=bool(pending))
