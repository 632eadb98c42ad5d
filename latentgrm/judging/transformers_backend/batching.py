"""Which rollouts run together, so that memory follows the token budget and not the number of plans."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from latentgrm.judging.plan import Progress, Prompt, RolloutRequest
from latentgrm.judging.transformers_backend.buffer import buffer_length
from latentgrm.protocol import JudgeSettings


@dataclass(frozen=True)
class SchedulerConfig:
    """How work is cut up on a kind of device."""

    max_num_batched_tokens: int
    """The most tokens in one call of the model, unless one prompt is longer. It bounds the activations."""
    max_rollouts: int
    """The most rollouts in one step. It bounds the logits."""
    steps_per_rebuild: int
    """Decode steps before the batch is rebuilt. All attend as far as the last, but rebuilding is slow."""
    steps_per_sync: int
    """Decode steps between checks for finished rollouts. On a GPU, each is a host sync."""
    min_dropped: int
    """Dropping fewer finished rollouts than this would not repay rebuilding the batch."""


CPU_SCHEDULER = SchedulerConfig(
    max_num_batched_tokens=2048, max_rollouts=512, steps_per_rebuild=8, steps_per_sync=1, min_dropped=1
)
GPU_SCHEDULER = SchedulerConfig(
    max_num_batched_tokens=8192, max_rollouts=2048, steps_per_rebuild=40, steps_per_sync=4, min_dropped=128
)


def aligned(columns: int) -> int:
    """Attention kernels want a mask's rows to start on 16 elements."""
    return -(-columns // 16) * 16


class Shape(NamedTuple):
    """The room in one row of the KV cache."""

    width: int
    prompt_tokens: int
    max_steps: int

    def joined(self, other: "Shape") -> "Shape":
        return Shape(*map(max, self, other))

    def columns(self, settings: JudgeSettings) -> int:
        # Each rollout reads the prompt's last token itself.
        return aligned(self.prompt_tokens - 1 + self.width * buffer_length(self.max_steps, settings))


@dataclass(frozen=True)
class Job:
    """The rollouts of one plan's round that share a prompt, and so a row."""

    plan: int
    places: list[int]
    """In the round."""
    requests: list[RolloutRequest]
    shape: Shape
    """With room for the plan's later rounds, if the budget allows."""

    @property
    def prompt(self) -> Prompt:
        return self.requests[0].prompt


@dataclass(frozen=True)
class Budget:
    tokens: int
    scheduler: SchedulerConfig
    settings: JudgeSettings

    def rows(self, shape: Shape) -> int:
        return min(self.tokens // shape.columns(self.settings), self.scheduler.max_rollouts // shape.width)

    def jobs(self, progress: Progress[Any], index: int, requests: Sequence[RolloutRequest]) -> Iterator[Job]:
        """A prompt's rollouts are split if one row cannot hold them. One rollout cannot be cut."""
        plan, by_prompt = progress.plans[index], defaultdict(list)
        for place, request in enumerate(requests):
            by_prompt[request.prompt].append(place)
        for prompt, places in by_prompt.items():
            own = Shape(len(places), len(prompt), max(requests[place].max_steps for place in places))
            shape = own.joined(Shape(plan.width, plan.prompt_tokens, plan.max_steps))
            while shape.width > 1 and not self.rows(shape):
                shape = shape._replace(width=shape.width - 1)
            for first in range(0, len(places), shape.width):
                piece = places[first : first + shape.width]
                yield Job(index, piece, [requests[place] for place in piece], shape)

    def take_alike(self, jobs: list[Job]) -> tuple[deque[Job], Shape]:
        """Remove the jobs for the next cache, longest first. Wide ones wait, as later rounds add to them."""
        jobs.sort(key=lambda job: (job.shape.width, -job.shape.prompt_tokens, job.plan))
        shape, needed, count = jobs[0].shape, 0, 0
        for job in jobs:
            grown, own = shape.joined(job.shape), job.shape.columns(self.settings)
            is_like = job.shape.width == jobs[0].shape.width and 3 * own >= 2 * grown.columns(self.settings)
            # Every step reads the padding too. Past this much, a new cache is cheaper.
            padding = (count + 1) * grown.columns(self.settings) - needed - own
            is_cheap = padding <= self.tokens // 4 and count < self.rows(grown)
            if count and not (self.rows(grown) and (is_like or is_cheap)):
                break
            shape, needed, count = grown, needed + own, count + 1
        taken = deque(jobs[:count])
        del jobs[:count]
        return taken, shape
