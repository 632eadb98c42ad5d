"""The worker's tensor step on a GPU. It needs torch alone."""

from contextlib import contextmanager

import pytest
import torch

from latentgrm.latent import latents_to_bytes, upload
from latentgrm.protocol import JudgeSettings
from vllm_patch.state import RolloutState
from vllm_patch.table import RolloutTable

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SLOTS, VOCABULARY, HIDDEN, START, MAX_STEPS, END = 64, 151_936, 1024, 100, 12, 7


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def loaded_table(reasoning, device):
    markers = {"prefix_ids": (), "suffix_ids": (6,), "closing_ids": (END, 8), "label_ids": (9, 10)}
    settings = JudgeSettings(
        reasoning=reasoning, template="", max_steps=MAX_STEPS, max_prompt_tokens=START, **markers
    )
    table = RolloutTable(settings, SLOTS, torch.device(device))
    given = bytearray(latents_to_bytes([range(10)], [[0.1] * 10]))
    states = [RolloutState(START - 1, slot % 4, 4 + slot % 9, slot % 2, given) for slot in range(SLOTS)]
    table.load({slot: (state, slot) if slot % 8 else None for slot, state in enumerate(states)})
    return table


def logits_of(step):
    """The leading logits differ even in bfloat16, so that every device ranks them alike."""
    generator = torch.Generator().manual_seed(step)
    logits = torch.rand(SLOTS, VOCABULARY, generator=generator)
    leaders = torch.rand(SLOTS, 1000, generator=generator).argsort()[:, :10] + 20
    logits.scatter_(1, leaders, 2 + torch.arange(10.0).expand(SLOTS, -1) / 4)
    logits[torch.rand(SLOTS, generator=generator) < 0.15, END] = 6
    return logits.bfloat16()


@pytest.mark.parametrize("reasoning", ["latent", "explicit"])
def test_the_step_never_waits_for_the_host_and_replays_from_a_cuda_graph(reasoning):
    embedding = torch.randn(VOCABULARY, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    embeddings = {"cpu": embedding, "cuda": embedding.cuda()}

    def step(table, logits, positions):
        def embed(token_ids):
            return torch.embedding(embeddings[logits.device.type], token_ids)

        slots = torch.arange(SLOTS, device=logits.device)
        rows = table.advance(logits, slots, positions, torch.ones_like(slots, dtype=torch.bool))
        inputs = table.feed(
            embed,
            slots[rows_of_latents],
            positions[rows_of_latents],
            embed(rows.token_ids[rows_of_latents, 0]),
        )
        return rows.token_ids, rows.logprobs, inputs

    rows_of_latents = slice(1, None, 2)
    on_cpu, captured = loaded_table(reasoning, "cpu"), loaded_table(reasoning, "cuda")
    with no_host_sync():
        eager = loaded_table(reasoning, "cuda")
    logits, positions = logits_of(0).cuda(), torch.full((SLOTS,), START, dtype=torch.int32, device="cuda")
    step(loaded_table(reasoning, "cuda"), logits, positions)  # Kernels must be loaded before a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(captured, logits, positions)

    emitted = []
    for index in range(MAX_STEPS + 3):
        expected = step(on_cpu, host_logits := logits_of(index), torch.full((SLOTS,), START + index))
        with no_host_sync():
            logits.copy_(upload(host_logits, logits.device))
            positions.fill_(START + index)
            made = step(eager, logits, positions)
            graph.replay()
        for from_eager, from_graph, from_cpu in zip(made, replayed, expected, strict=True):
            assert torch.equal(from_eager, from_graph)
            tolerance = 0.02 if from_cpu.dtype == torch.bfloat16 else 1e-5
            assert torch.allclose(from_eager.cpu(), from_cpu, rtol=0, atol=tolerance)
        emitted.append(made[0][rows_of_latents, 0].cpu())
    assert all(END in tokens and tokens[-1] in (9, 10) for tokens in torch.stack(emitted, 1).tolist())
    with no_host_sync(), pytest.raises(RuntimeError, match="synchroniz"):
        logits[0, 0].item()
