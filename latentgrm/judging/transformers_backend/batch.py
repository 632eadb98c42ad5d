"""Continuous batching on one KV cache: as plans finish, waiting ones take their rows."""

from collections import deque
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from latentgrm.judging.plan import Progress
from latentgrm.judging.transformers_backend.attention import DecodePass, KVCache
from latentgrm.judging.transformers_backend.batching import Budget, Job, Shape, aligned
from latentgrm.judging.transformers_backend.buffer import RolloutBuffer
from latentgrm.judging.transformers_backend.decoder import Decoder
from latentgrm.judging.transformers_backend.graphs import GraphRunner
from latentgrm.judging.transformers_backend.prefill import prefill
from latentgrm.judging.transformers_backend.seating import Seat, Seating


class Batch:
    """A seat has `shape.width` slots in the buffer, and a row in the cache. It moves between the rows."""

    def __init__(
        self, decoder: Decoder, budget: Budget, graphs: GraphRunner | None, jobs: deque[Job], shape: Shape
    ) -> None:
        self.decoder, self.budget, self.graphs, self.shape = decoder, budget, graphs, shape
        self.scheduler, self.device = budget.scheduler, decoder.device
        # A few spare seats, for the plans that turn out to need a second prompt.
        count = max(1, min(budget.rows(shape), len(jobs) + len(jobs) // 4 + 1))
        self.seating, self.cache = Seating(count, jobs), KVCache(count, shape.columns(budget.settings))
        self.buffer = RolloutBuffer(count * shape.width, shape.max_steps, budget.settings, self.device)
        self.row_of_seat = torch.arange(count)
        self.starts, self.strides = torch.zeros(count, dtype=torch.long), torch.ones(count, dtype=torch.long)
        """By seat: the first column after the prompt, and how many rollouts take the later ones in turn."""

    def run(self, progress: Progress[Any]) -> list[Job]:
        """Returns the jobs of later rounds that do not fit into this cache."""
        later: list[Job] = []
        self._start_jobs()
        while any(seat.job for seat in self.seating.seats):
            self._decode()
            later += self._finish_jobs(progress)
            self._start_jobs()
        return later

    def _slots(self, seat: Seat) -> range:
        first = seat.number * self.shape.width
        return range(first, first + len(seat.job.requests if seat.job else ()))

    def _start_jobs(self) -> None:
        started, fresh = self.seating.fill()
        if not started:
            return
        if fresh:
            rows, numbers = self.row_of_seat.tolist(), {seat.number for seat in fresh}
            new = [(seat.prompt, rows[seat.number]) for seat in fresh]
            others = (seat for seat in self.seating.seats if seat.prompt and seat.number not in numbers)
            held = [(seat.prompt, rows[seat.number]) for seat in others]
            prefill(self.decoder, self.cache, new, held, self.scheduler.max_num_batched_tokens)
        slots, requests, unread, places = list[int](), [], [], []
        for seat in started:
            assert seat.job
            own = seat.job.requests
            goes_on = len(own) == 1 and seat.rollout and own[0].prefix is seat.rollout.trajectory
            slots += self._slots(seat)
            requests += own
            places.append((seat.number, len(seat.prompt) - 1, len(own)))
            unread += [0 if goes_on else each.given_steps for each in own]
        seats, starts, strides = torch.tensor(places).T
        self.starts[seats], self.strides[seats] = starts, strides
        self.buffer.load(torch.tensor(slots), requests)
        if any(unread):
            self._prefill_prefixes(torch.tensor(slots), torch.tensor(unread))

    def _finish_jobs(self, progress: Progress[Any]) -> list[Job]:
        done, later = self.buffer.done.tolist(), []
        seats = [seat for seat in self.seating.seats if seat.job and all(done[n] for n in self._slots(seat))]
        rollouts = iter(self.buffer.rollouts([slot for seat in seats for slot in self._slots(seat)]))
        for seat in seats:
            job, seat.job = seat.job, None
            assert job
            made = {place: next(rollouts) for place in job.places}
            seat.rollout = made[job.places[0]] if len(made) == 1 else None
            if (requests := progress.record(job.plan, made)) is None:
                continue
            jobs = list(self.budget.jobs(progress, job.plan, requests))
            if jobs and all(self.shape.joined(each.shape) == self.shape for each in jobs):
                self.seating.resumed += jobs
            else:
                self.seating.release(job.plan)
                later += jobs
        return later

    def _decode(self) -> None:
        """Take steps until enough rollouts have finished to make a new batch worth building."""
        buffer, scheduler = self.buffer, self.scheduler
        left = buffer.steps_left().cpu()
        live = left.nonzero()[:, 0]
        # For few rollouts, idle columns cost little.
        most = max(scheduler.steps_per_rebuild, scheduler.max_num_batched_tokens // 16 // len(live))
        count = min(int(left.max()), most)
        locate = self._locator(live, buffer.cursor.cpu()[live] + left[live].clamp(max=count))
        others_wait = self.seating.waiting or self.seating.resumed
        dropped = min(max(len(live) // 8, scheduler.min_dropped), -(-len(live) // (2 if others_wait else 1)))
        enough, live = len(left) - len(live) + dropped, live.to(self.device)

        def step() -> None:
            cursor = buffer.cursor[live]
            inputs = buffer.inputs(self.decoder.embed, live, cursor)
            buffer.advance(live, self.decoder.logits(inputs, *locate(cursor)))

        for taken, call in enumerate(
            self.graphs.repeat(step, count) if self.graphs else repeat(step, count), 1
        ):
            call()
            if taken % scheduler.steps_per_sync == 0 and buffer.done.sum() >= enough:
                break

    def _prefill_prefixes(self, slots: Tensor, given: Tensor) -> None:
        """Feed the given latents in parallel, but for the last of each, whose logits the first step needs."""
        done = 0
        while (waiting := given > done).any():
            seats = (slots[waiting] // self.shape.width).unique()
            span = max(
                1, self.scheduler.max_num_batched_tokens // (len(seats) * int(self.strides[seats].max()))
            )
            span = min(span, int(given.max()) - done)
            rollout, offset = (done + torch.arange(span) < given[:, None]).nonzero().T
            locate = self._locator(slots[rollout], done + offset + 1, span, offset)
            slot, cursor = slots[rollout].to(self.device), (done + offset).to(self.device)
            self.decoder.prefill(self.buffer.inputs(self.decoder.embed, slot, cursor), *locate(cursor))
            done += span

    def _locator(
        self, slots: Tensor, limits: Tensor, span: int = 1, offset: Tensor | int = 0
    ) -> Callable[[Tensor], tuple[Tensor, DecodePass]]:
        """A function from N tokens' cursors, which stay below `limits`, to their positions and their pass."""
        seat, sample = slots // self.shape.width, slots % self.shape.width
        rows = self._compact(seat)
        by_row = self.row_of_seat.argsort()[rows]
        needed = aligned(int((self.starts[seat] + self.strides[seat] * limits).max()))
        columns = self.cache.columns_to_read(needed)
        num_queries, has_votes = span * (int(sample.max()) + 1), bool(self.strides[seat].max() > 1)
        own = self.row_of_seat[seat], sample, sample * span + offset, self.starts[seat], self.strides[seat]
        row, sample, query_index, start, stride, starts, strides = (
            each.to(self.device) for each in (*own, self.starts[by_row], self.strides[by_row])
        )

        def locate(cursor: Tensor) -> tuple[Tensor, DecodePass]:
            column = start + cursor * stride + sample
            return start + cursor, DecodePass(
                self.cache, rows, columns, num_queries, row, column, query_index, starts, strides, has_votes
            )

        return locate

    def _compact(self, seats: Tensor) -> slice:
        """The rows for attention to read. If many of them are idle, the wanted ones move to the front."""
        wanted = torch.zeros(self.cache.rows, dtype=torch.bool)
        wanted[self.row_of_seat[seats]] = True
        count, reach = int(wanted.sum()), int(self.row_of_seat[seats].max()) + 1
        if 4 * count > 3 * reach:
            return slice(0, reach)
        holes, strays = (~wanted[:count]).nonzero()[:, 0], count + wanted[count:].nonzero()[:, 0]
        targets, sources = torch.cat([holes, strays]), torch.cat([strays, holes])
        self.cache.copy_rows(targets.to(self.device), sources.to(self.device))
        self.row_of_seat = torch.arange(self.cache.rows).index_copy(0, targets, sources)[self.row_of_seat]
        return slice(0, count)
