"""Work among processes. A fault on one, such as a failed write, stops them all with the same message."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import distributed

from latentgrm.errors import InputError
from latentgrm.rewards.ranks import across_ranks

T = TypeVar("T")
R = TypeVar("R")

# Safetensors, Tokenizers and Arrow give the cause only as text, and `torch.save` not even that.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_TORCH_WRITE_FAILED = ("PytorchStreamWriter failed writing", "unexpected pos")
_LAST_TURN, _LONGEST_PAUSE = "latentgrm/last_turn", 0.5
_turns = itertools.count(1)


class SharedFault(InputError):
    """Raised on every process."""


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        text = f"{error} {error.__context__}"
        cause = next((cause for cause in _NO_ROOM if cause in text), None)
        if not cause and not any(sign in text for sign in _TORCH_WRITE_FAILED):
            raise
        what = getattr(error, "filename", None) or "the run's files"
        raise InputError(
            f"Cannot write {what}: {cause or 'the disk is full or failing'}. Finished stages and "
            "whole checkpoints are intact. Make room, and run the same command again."
        ) from None


@contextmanager
def together() -> Iterator[None]:
    """Every process enters. If one meets an `InputError` or a full disk, all raise it on leaving.

    Nothing inside may wait for another process after a step that can fail, unless that step has a
    `together` of its own.
    """
    fault = None
    try:
        with reporting_a_full_disk():
            yield
    except SharedFault:
        raise
    except InputError as error:
        fault = str(error)
    if faults := list(filter(None, gather_object([fault]))):
        raise SharedFault(faults[0])


def own_share(count: int) -> range:
    """This process's part of `range(count)`. Parts are in order and of near-equal size, or empty."""
    state = PartialState()
    return range(*(count * (state.process_index + edge) // state.num_processes for edge in (0, 1)))


def in_shares(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], /) -> list[R]:
    """All processes bring the same items, work on every n-th, and get all results in order."""
    with together():
        return across_ranks(work, items)


def on_main_process(function: Callable[[], T]) -> T:
    """Run on one process while the others wait, however long it takes. All get its result, or its fault."""
    result: list[Any] = [None]
    with together(), _waiting_for_main():
        if PartialState().is_main_process:
            result = [function()]
    return broadcast_object_list(result)[0]


@contextmanager
def _waiting_for_main() -> Iterator[None]:
    """No process leaves before the main one. They poll the group's store, as a collective would time out."""
    state = PartialState()
    if state.num_processes == 1:
        yield
        return
    group: Any = distributed.group.WORLD
    store, turn, start = group.get_group_store(), next(_turns), time.monotonic()
    try:
        yield
    finally:
        if state.is_main_process:
            store.set(_LAST_TURN, str(turn))
    while store.add(_LAST_TURN, 0) != turn:  # Unlike `get`, it does not block while the key is missing.
        time.sleep(min((time.monotonic() - start) / 10, _LONGEST_PAUSE))
