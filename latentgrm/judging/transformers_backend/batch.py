"""Prompts that are read once, and then serve any number of rounds of rollouts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from latentgrm.judging.plan import Prompt, Rollout, RolloutRequest
from latentgrm.judging.transformers_backend.attention import Cache, PromptPass, ThoughtPass
from latentgrm.judging.transformers_backend.batching import Budget, Shape, aligned
from latentgrm.judging.transformers_backend.decoder import Decoder
from latentgrm.judging.transformers_backend.graphs import Replayer
from latentgrm.judging.transformers_backend.tape import Tape


class Batch:
    def __init__(
        self,
        decoder: Decoder,
        budget: Budget,
        replayer: Replayer | None,
        prompts: Sequence[Prompt],
        shape: Shape,
    ) -> None:
        self.decoder, self.replayer, self.shape = decoder, replayer, shape
        self.settings, self.pace, self.device = budget.settings, budget.pace, decoder.device
        self.cache = Cache(shape.rows, shape.columns(self.settings))
        prompts = sorted(prompts, key=len, reverse=True)
        # A prompt that several plans share has a home for each.
        self.homes: dict[Prompt, list[int]] = defaultdict(list)
        for home, prompt in enumerate(prompts):
            self.homes[prompt].append(home)
        self.row_of_home = torch.arange(len(prompts))
        self.starts = torch.tensor([len(prompt) - 1 for prompt in prompts])  # by row
        self._read_prompts([prompt[:-1] for prompt in prompts if len(prompt) > 1])

    def roll(self, requests: list[RolloutRequest]) -> list[Rollout]:
        if not requests:
            return []
        home, lane = self._seat(requests)
        lanes = int(lane.max()) + 1
        tape = Tape(requests, self.settings, self.device)
        self._read_prefixes(tape, home, lane, lanes)
        while (left := tape.steps_left().cpu()).any():
            live = left.nonzero()[:, 0]
            # For few rollouts, idle columns cost little.
            count = min(int(left.max()), max(self.pace.run_steps, self.pace.pass_tokens // 16 // len(live)))
            times = tape.time.cpu()[live] + left[live].clamp(max=count)
            step = self._stepper(tape, live, home[live], lane[live], lanes, times)
            enough = len(requests) - len(live) + min(len(live), max(len(live) // 8, self.pace.fewest_dropped))
            calls = self.replayer.repeat(step, count) if self.replayer else repeat(step, count)
            for taken, call in enumerate(calls, 1):
                call()
                if taken % self.pace.look_every == 0 and tape.done.sum() >= enough:
                    break
        return tape.rollouts()

    def _seat(self, requests: list[RolloutRequest]) -> tuple[Tensor, Tensor]:
        """Each request's home, and its lane there."""
        seated: dict[Prompt, int] = defaultdict(int)
        seats = []
        for request in requests:
            homes, count = self.homes[request.prompt], seated[request.prompt]
            if count >= len(homes) * self.shape.width or request.max_steps > self.shape.max_steps:
                raise ValueError("a round asks for more than its plan's prompts, width or max_steps allow")
            seats.append((homes[count % len(homes)], count // len(homes)))
            seated[request.prompt] += 1
        home, lane = torch.tensor(seats).T
        return home, lane

    def _read_prompts(self, prompts: list[Prompt]) -> None:
        """Longest first. A token is computed once for all prompts that are the same as far as it."""
        stride, first = self.cache.columns, 0
        trie: dict[tuple[int, int], int] = {}  # From a cell and the token after it to that token's cell.
        while first < len(prompts):
            longest = len(prompts[first])
            chunk = prompts[first : first + max(1, self.pace.pass_tokens // longest)]
            fresh: list[int] = []
            copied: list[int] = []
            for row, prompt in enumerate(chunk, first):
                twin = -1
                for cell, token in enumerate(prompt, row * stride):
                    twin = trie.setdefault((twin, token), cell)
                    if twin == cell:
                        fresh += cell, token
                    else:
                        copied += cell, twin
            # The copies are made within a call of the model, which needs a token even if all are known.
            fresh = fresh or [copied[-2], chunk[-1][-1]]
            (cells, token_ids), (copies, twins) = (
                torch.tensor(pairs, dtype=torch.long, device=self.device).view(-1, 2).T
                for pairs in (fresh, copied)
            )
            rows, column = slice(first, first + len(chunk)), cells % stride
            copies = torch.stack([copies // stride, copies % stride, twins // stride])
            where = PromptPass(
                self.cache, rows, longest, longest, cells // stride - first, column, column, copies
            )
            self.decoder.read(self.decoder.embed(token_ids), column, where)
            first = rows.stop

    def _read_prefixes(self, tape: Tape, home: Tensor, lane: Tensor, lanes: int) -> None:
        """Feed the given latents in parallel, but for the last of each, whose logits the first step needs."""
        given = tape.time.cpu()
        done = 0
        while (waiting := given > done).any():
            span = max(1, self.pace.pass_tokens // (len(home[waiting].unique()) * lanes))
            span = min(span, int(given.max()) - done)
            rollout, offset = (done + torch.arange(span) < given[:, None]).nonzero().T
            time = done + offset
            place = self._placer(home[rollout], lane[rollout], lanes, time + 1, span, offset)
            rollout, time = rollout.to(self.device), time.to(self.device)
            self.decoder.read(tape.inputs(self.decoder.embed, rollout, time), *place(time))
            done += span

    def _stepper(
        self, tape: Tape, live: Tensor, home: Tensor, lane: Tensor, lanes: int, times: Tensor
    ) -> Callable[[], None]:
        place = self._placer(home, lane, lanes, times)
        live = live.to(self.device)

        def step() -> None:
            time = tape.time[live]
            tape.advance(live, self.decoder.logits(tape.inputs(self.decoder.embed, live, time), *place(time)))

        return step

    def _placer(
        self, home: Tensor, lane: Tensor, lanes: int, limits: Tensor, span: int = 1, offset: Tensor | int = 0
    ) -> Callable[[Tensor], tuple[Tensor, ThoughtPass]]:
        """From N tokens' times on the tape, which stay below `limits`, to their positions and their pass."""
        rows = self._bring_forward(home)
        row = self.row_of_home[home]
        columns = aligned(int((self.starts[row] + lanes * limits).max()))
        row, lane, seat, start, starts = (
            each.to(self.device)
            for each in (row, lane, lane * span + offset, self.starts[row], self.starts[rows])
        )

        def place(time: Tensor) -> tuple[Tensor, ThoughtPass]:
            column = start + time * lanes + lane
            return start + time, ThoughtPass(
                self.cache, rows, columns, lanes * span, row, column, seat, lanes, starts
            )

        return place

    def _bring_forward(self, home: Tensor) -> slice:
        """Swap the wanted rows to the front of the cache, so that attention reads those alone."""
        wanted = torch.zeros(self.cache.rows, dtype=torch.bool)
        wanted[self.row_of_home[home]] = True
        count = int(wanted.sum())
        holes, strays = (~wanted[:count]).nonzero()[:, 0], count + wanted[count:].nonzero()[:, 0]
        if len(holes):
            targets, sources = torch.cat([holes, strays]), torch.cat([strays, holes])
            self.cache.copy_rows(targets.to(self.device), sources.to(self.device))
            swap = torch.arange(self.cache.rows).index_copy(0, targets, sources)
            self.row_of_home, self.starts = swap[self.row_of_home], self.starts[swap]
        return slice(0, count)
