"""Which job runs in which of a cache's seats. A seat keeps its prompt until its plan is finished."""

from collections import deque
from dataclasses import dataclass

from latentgrm.judging.plan import Prompt, Rollout
from latentgrm.judging.transformers_backend.batching import Job


@dataclass
class Seat:
    number: int
    prompt: Prompt = ()
    plan: int | None = None
    job: Job | None = None
    """While it runs."""
    rollout: Rollout | None = None
    """The last one, if it ran alone. Its latents are still in the cache."""


class Seating:
    def __init__(self, count: int, waiting: deque[Job]) -> None:
        self.seats = list(map(Seat, range(count)))
        self.waiting = waiting
        self.resumed: deque[Job] = deque()
        """Later rounds. They go first, so that their plans give their seats back."""
        self._free = self.seats[::-1]
        self._held: dict[int, list[Seat]] = {}

    def fill(self) -> tuple[list[Seat], list[Seat]]:
        """Start the jobs that find room. Returns the seats that get one, and those that also get a prompt."""
        started, fresh = [], []
        for job in [self.resumed.popleft() for _ in range(len(self.resumed))]:
            own = (
                each for each in self._held.get(job.plan, ()) if not each.job and each.prompt == job.prompt
            )
            if seat := next(own, None):
                seat.job = job
                started.append(seat)
            else:
                self.resumed.append(job)
        # Seats that wait for a job without a seat would wait for ever.
        if not self._free and (self.resumed or self.waiting) and not any(seat.job for seat in self.seats):
            self.release(next(iter(self._held)))
        while self._free and (queue := self.resumed or self.waiting):
            seat, job = self._free.pop(), queue.popleft()
            seat.prompt, seat.plan, seat.job, seat.rollout = job.prompt, job.plan, job, None
            self._held.setdefault(job.plan, []).append(seat)
            fresh.append(seat)
        return started + fresh, fresh

    def release(self, plan: int) -> None:
        """Free the seats of a plan that has no job running."""
        self._free += self._held.pop(plan, ())
