import random
import sys
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

from latentgrm.data import task
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.errors import InputError
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.plan import Plan, RolloutRequest, single_round
from latentgrm.judging.sources.local import LocalSource
from latentgrm.judging.transformers_backend import TransformersBackend, attention, decoder
from latentgrm.judging.transformers_backend.attention import KVCache
from latentgrm.judging.transformers_backend.batching import GPU_SCHEDULER
from latentgrm.judging.transformers_backend.decoder import Decoder
from latentgrm.latent import Trajectory
from latentgrm.protocol import Calibration, EarlyExit, Familiarity, JudgeSettings
from tests.reference import PlainBackend
from tests.tiny import random_backbone, task_settings

VOCABULARY = 24
SETTINGS = JudgeSettings(
    template="",
    prefix_ids=(),
    suffix_ids=(),
    closing_ids=(3, 4),
    label_ids=(5, 6),
    top_k=4,
    max_prompt_tokens=99,
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def tiny_model(kind="qwen3", **changes):
    """So few tokens that the end marker often leads."""
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.15,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(shape | changes))).eval()


def random_plans(count, seed=0, max_steps=6):
    """Lists of requests. Their prompts share beginnings, repeat, and may be a single token."""
    draw = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)

    def tokens(most):
        return tuple(draw.randrange(VOCABULARY) for _ in range(draw.randint(1, most)))

    def request(prompt):
        shape = (draw.randint(0, max_steps + 1), SETTINGS.top_k)
        token_ids = torch.randint(VOCABULARY, shape, generator=generator)
        prefix = Trajectory(token_ids, torch.randn(shape, generator=generator).softmax(-1))
        steps = draw.randint(0, max_steps)
        return RolloutRequest(
            prompt=prompt,
            max_steps=steps,
            min_steps=draw.choice([0, 0, steps // 2, steps]),
            noise_scale=draw.choice([0.0, 1.0]),
            noise_key=draw.getrandbits(32),
            prefix=draw.choice([None, None, prefix]),
        )

    prompts = [(7,), tokens(20)]
    for _ in range(count):
        earlier = draw.choice(prompts)
        prompts.append(earlier[: draw.randint(0, len(earlier))] + tokens(20))
    return [
        [request(prompt) for prompt in draw.sample(prompts, 2) for _ in range(draw.randint(1, 3))]
        for _ in range(count)
    ]


def roll(backend, plans):
    return [rollout for rollouts in backend.run(list(map(single_round, plans))) for rollout in rollouts]


def assert_same(rollouts, expected):
    for rollout, plain in zip(rollouts, expected, strict=True):
        assert rollout.trajectory.token_ids.tolist() == plain.trajectory.token_ids.tolist()
        torch.testing.assert_close(rollout.trajectory.weights, plain.trajectory.weights, atol=1e-4, rtol=0)
        assert rollout.log_odds == pytest.approx(plain.log_odds, abs=1e-4)
        assert rollout.ended == plain.ended


def assert_matches_plain(backend, plans):
    rollouts = roll(backend, plans)
    assert_same(rollouts, roll(PlainBackend(backend.model, backend.settings), plans))
    return rollouts


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
    return calls


@pytest.mark.parametrize(
    "changes", [{}, {"closing_ids": (3,)}, {"closing_ids": (3, 4, 9)}, {"reasoning": "explicit"}], ids=str
)
def test_rollouts_match_the_plain_ones(changes):
    plans = random_plans(12, max_steps=12)
    rollouts = assert_matches_plain(TransformersBackend(tiny_model(), replace(SETTINGS, **changes)), plans)
    requests = [request for plan in plans for request in plan]
    stops = {
        (each.ended, len(each.trajectory) < asked.max_steps)
        for each, asked in zip(rollouts, requests, strict=True)
    }
    assert {(True, True), (False, False)} <= stops


def test_the_way_work_is_cut_up_changes_nothing():
    model, plans = tiny_model(), random_plans(10, seed=1, max_steps=20)
    expected = roll(PlainBackend(model, SETTINGS), plans)
    for budget, scheduler in [
        (1, {}),
        (100, {}),
        (600, {"max_num_batched_tokens": 8}),
        (None, {"max_rollouts": 7}),
        (None, vars(GPU_SCHEDULER)),
    ]:
        backend = TransformersBackend(model, SETTINGS, token_budget=budget)
        backend.scheduler = replace(backend.scheduler, **scheduler)
        assert_same(roll(backend, plans), expected)


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [
        ("llama", {}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, True),
        ("mistral", {"sliding_window": 3}, True),
        ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2}, True),
        ("gemma3_text", {"sliding_window": 4, "final_logit_softcapping": 1.0}, True),
        ("gemma2", {"attn_logit_softcapping": 0.1, "attn_implementation": "eager"}, False),
        (
            "falcon_h1",
            {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
            False,
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_other_architectures_are_right(kind, changes, shares, caplog):
    backend = TransformersBackend(tiny_model(kind, **changes), SETTINGS)
    assert ("will be slow" not in caplog.text) == shares
    assert_matches_plain(backend, random_plans(4, seed=2))


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("mistral", {"sliding_window": 9})])
def test_bfloat16_on_a_cpu_is_close_to_float32(kind, changes, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 7)
    model, plans = tiny_model(kind, **changes), random_plans(6)
    expected = roll(PlainBackend(model, SETTINGS), plans)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "_prefers_products", lambda grid: True)
        assert_same(roll(TransformersBackend(model, SETTINGS), plans), expected)
    assert_close_when_replayed(TransformersBackend(model.bfloat16(), SETTINGS), plans, expected)


@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3", {}), ("cohere", {"logit_scale": 0.5}), ("gemma2", {})]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_labels_that_bfloat16_would_round_together_are_told_apart(kind, changes, autocast):
    model = tiny_model(kind, tie_word_embeddings=False, **changes)
    rows = model.get_output_embeddings().weight.data
    rows[5, 0], rows[6] = 2**-10, rows[5]
    rows[6, 0] = 0
    plans = [[RolloutRequest(prompt=(token,), max_steps=0)] for token in range(VOCABULARY)]
    expected = [rollout.log_odds for rollout in roll(PlainBackend(model, SETTINGS), plans)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        rollouts = roll(TransformersBackend(model if autocast else model.bfloat16(), SETTINGS), plans)
    assert [rollout.log_odds for rollout in rollouts] == pytest.approx(expected, abs=1e-4)
    assert all(rollout.log_odds for rollout in rollouts)
    assert not model.get_output_embeddings()._forward_hooks


def test_a_state_that_the_config_does_not_declare_is_found():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.raises(decoder.UnsharableError, match="from token to token"):
        Decoder(model, compile=False)


def test_large_attention_scores_survive_bfloat16():
    """Qwen2's biases give all keys a large common part."""
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 16, 64).bfloat16()
    keys = keys + 30 * torch.randn(64).bfloat16()
    exact = scaled_dot_product_attention(queries.float(), keys.float(), values.float())
    (cache := KVCache(1, 16)).write(0, keys.transpose(0, 1), torch.zeros(16).long(), torch.arange(16))
    output = attention._attend_by_products(
        queries, cache.tensors[0][0], values, keys.new_zeros(16, 16), 64**-0.5
    )
    assert (output - exact).norm() < 0.01 * exact.norm()


def test_a_model_that_needs_token_ids_is_refused():
    model = tiny_model("gemma4_text", vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8)
    with pytest.raises(InputError, match="cannot read a soft embedding"):
        TransformersBackend(model, SETTINGS)


def test_a_length_that_rescales_positions_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    backend = TransformersBackend(tiny_model(max_position_embeddings=16, rope_parameters=rope), SETTINGS)
    assert_matches_plain(backend, [[RolloutRequest(prompt=(1,) * 10, max_steps=4)]])
    with pytest.raises(InputError, match="16 tokens"):
        roll(backend, [[RolloutRequest(prompt=(1,) * 10, max_steps=5)]])


def test_verdicts_of_several_rounds_match_the_plain_ones(tokenizer, monkeypatch):
    exits = EarlyExit(0, 2.5, one_order=True), EarlyExit(1, 0.15), EarlyExit(2, 0.1)
    calibration = Calibration(exits, vote_margin=0.1, familiarity=Familiarity())
    model, settings = random_backbone(), task_settings(max_steps=4, calibration=calibration)
    records = list(task.generate_records(24, seed=1))
    moves = record_calls(monkeypatch, KVCache, "copy_rows")
    fast, plain = (
        LatentJudge(LocalSource(PromptEncoder(tokenizer, settings), backend(model, settings))).compare_many(
            records, votes=3
        )
        for backend in (TransformersBackend, PlainBackend)
    )
    assert moves and {verdict.rollouts for verdict in plain} == {1, 2, 6}
    for verdict, expected in zip(fast, plain, strict=True):
        assert verdict == replace(expected, p_a=pytest.approx(expected.p_a, abs=1e-4))


def test_no_token_is_read_twice_and_finished_rollouts_are_dropped(monkeypatch):
    prompts = ((1, 2, 3, 4, 5, 6), (1, 2, 3, 7, 8, 9))

    def rounds():
        first = yield [RolloutRequest(prompt=prompt, max_steps=3, min_steps=3) for prompt in prompts]
        given = RolloutRequest(prompt=prompts[1], max_steps=5, min_steps=5, prefix=first[1].trajectory)
        yield [given, RolloutRequest(prompt=prompts[1], max_steps=0)]

    backend = TransformersBackend(tiny_model(), SETTINGS)
    reads, steps = (record_calls(monkeypatch, Decoder, name) for name in ("prefill", "logits"))
    backend.run([Plan(prompts, 2, 5, rounds())])
    assert [len(inputs) for _, inputs, *_ in reads] == [3 + 2 + 2, 3]
    assert [(len(inputs), where.rows.stop) for _, inputs, _, where in steps] == (
        [(2, 2)] * 6 + [(2, 1)] * 3 + [(1, 1)] * 2
    )


@pytest.mark.parametrize("as_one_plan", [False, True])
def test_memory_follows_the_budget_and_not_the_input(as_one_plan, monkeypatch):
    backend = TransformersBackend(tiny_model(), SETTINGS, token_budget=1024)
    writes = record_calls(monkeypatch, KVCache, "write")
    for count in (10, 100):
        plans = random_plans(count, max_steps=2)
        writes.clear()
        roll(backend, [[request for plan in plans for request in plan]] if as_one_plan else plans)
        largest = max(sum(tensor.nbytes for tensor in cache.tensors) for cache, *_ in writes)
        assert 512 < largest / (2 * 2 * 16 * 4) <= 1024


@pytest.mark.parametrize("budget", [None, 1, 64, 200])
def test_a_round_beyond_its_plan_is_run_all_the_same(budget):
    def plans():
        def rounds(first, *later):
            made = yield first[:1]
            going_on = replace(first[0], prefix=made[0].trajectory, max_steps=7, min_steps=7)
            for requests in ([going_on], *later):
                made = made + (yield requests)
            return made

        lists = random_plans(18, seed=3)
        return [Plan((lists[n][0].prompt,), 1, 7, rounds(*lists[n : n + 3])) for n in range(0, 18, 3)]

    model = tiny_model()
    fast, plain = (
        [rollout for made in backend.run(plans()) for rollout in made]
        for backend in (
            TransformersBackend(model, SETTINGS, token_budget=budget),
            PlainBackend(model, SETTINGS),
        )
    )
    assert_same(fast, plain)


def test_a_waiting_plan_takes_the_row_of_one_that_finishes(monkeypatch):
    plans = [[RolloutRequest(prompt=(7, 8, 9), max_steps=n, min_steps=n)] for n in [12, *[2] * 6]]
    backend = TransformersBackend(tiny_model(), SETTINGS)
    backend.scheduler = replace(backend.scheduler, max_rollouts=3)
    steps = record_calls(monkeypatch, Decoder, "logits")
    backend.run([replace(single_round(requests), max_steps=12) for requests in plans])
    assert [len(inputs) for _, inputs, *_ in steps] == [3] * 15


def test_a_rollout_that_goes_on_keeps_its_latents_in_the_cache(monkeypatch):
    def rounds():
        (first,) = yield [request := RolloutRequest(prompt=(1, 2, 3), max_steps=3, min_steps=5)]
        yield [replace(request, max_steps=5, prefix=first.trajectory)]

    reads = record_calls(monkeypatch, Decoder, "prefill")
    TransformersBackend(tiny_model(), SETTINGS).run([Plan(((1, 2, 3),), 1, 5, rounds())])
    assert [len(inputs) for _, inputs, *_ in reads] == [2]


def test_a_model_in_training_is_used_as_it_is_and_left_as_it_was():
    from peft import LoraConfig, get_peft_model

    base = tiny_model(attention_dropout=0.5, attn_implementation="eager")
    base.activation_checkpointing_enable()
    lora = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False
    )
    model = get_peft_model(base, lora).train()
    base.model.norm.eval()
    plans = random_plans(3)
    expected = roll(PlainBackend(deepcopy(model).eval(), SETTINGS), plans)

    def state():
        modules = [(module.training, sorted(vars(module))) for module in model.modules()]
        return modules, base.config._attn_implementation, torch.get_rng_state().tolist()

    def failing():
        yield plans[0]
        raise KeyError

    before = state()
    backend = TransformersBackend(model, SETTINGS)
    assert_same(roll(backend, plans), expected)
    with pytest.raises(KeyError):
        backend.run([replace(single_round(plans[0]), rounds=failing())])
    assert state() == before

    with torch.autocast("cpu", torch.bfloat16):
        assert_close_when_replayed(backend, plans, expected)
        model(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False).logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


def assert_close_when_replayed(backend, plans, expected):
    """In bfloat16 free thoughts drift apart, so the same ones are given."""
    requests = [request for plan in plans for request in plan]
    replays = [
        [replace(request, prefix=plain.trajectory, max_steps=len(plain.trajectory))]
        for request, plain in zip(requests, expected, strict=True)
    ]
    got, wanted = (
        torch.tensor([each.log_odds for each in side]) for side in (roll(backend, replays), expected)
    )
    assert (got - wanted).norm() < 0.05 * wanted.norm()


def test_loading_keeps_a_fast_dtype_and_names_bad_options(tmp_path, monkeypatch):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    assert TransformersBackend.load(tmp_path, SETTINGS, device="cpu").model.dtype == torch.float32
    assert (
        TransformersBackend.load(tmp_path, SETTINGS, device="cpu", dtype="auto").model.dtype == torch.bfloat16
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert TransformersBackend.load(tmp_path, SETTINGS, device="cpu").model.dtype == torch.bfloat16
    backend = TransformersBackend.load(tmp_path, SETTINGS, device="cpu", dtype="float32")
    assert backend.model.dtype == torch.float32
    assert backend.run([]) == []
    for options, cause in [
        ({"batch_size": 4}, "no option 'batch_size'"),
        ({"trust_remote_code": True}, "no option"),
        ({"token_budget": 0}, "positive"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"device": "abacus"}, "cannot use the device"),
        ({"device": "cpu", "cuda_graphs": True}, "needs a GPU"),
    ]:
        with pytest.raises(InputError, match=cause):
            TransformersBackend.load(tmp_path, SETTINGS, **options)
    tiny_model(num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lacks 11 of its weights"):
        TransformersBackend.load(tmp_path, SETTINGS)
    (tmp_path / "model.safetensors").write_text("damaged")
    with pytest.raises(InputError, match="cannot load the weights"):
        TransformersBackend.load(tmp_path, SETTINGS)


def test_one_compiled_layer_serves_every_depth_and_shape(monkeypatch):
    graphs, real = [], torch.compile

    def count(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=count, **options)
    )
    monkeypatch.setattr(decoder, "_compiled_forward", decoder.cache(decoder._compiled_forward.__wrapped__))
    assert_matches_plain(TransformersBackend(tiny_model(), SETTINGS, compile=True), random_plans(6))
    assert len(graphs) == 1


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_graphs_match_the_plain_path(compile, monkeypatch):
    replays = record_calls(monkeypatch, torch.cuda.CUDAGraph, "replay")
    backend = TransformersBackend(tiny_model().cuda(), SETTINGS, compile=compile, cuda_graphs=True)
    backend.scheduler = replace(
        backend.scheduler, max_num_batched_tokens=64, steps_per_rebuild=8, min_dropped=4
    )
    assert_matches_plain(backend, random_plans(12, max_steps=24))
    assert replays


@needs_gpu
@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("mistral", {"sliding_window": 9})])
def test_bfloat16_on_a_gpu_is_close_to_float32(kind, changes):
    model, plans = tiny_model(kind, **changes).cuda(), random_plans(12, max_steps=12)
    expected = roll(PlainBackend(model, SETTINGS), plans)
    graphed, plain = (TransformersBackend(model.bfloat16(), SETTINGS, cuda_graphs=on) for on in (True, False))
    assert_close_when_replayed(graphed, plans, expected)
    request = RolloutRequest(prompt=(1, 2, 7, 9), max_steps=12, min_steps=12, noise_scale=1.0)
    assert_same(roll(graphed, [[request]]), roll(plain, [[request]]))


def test_layers_are_compiled_only_wheretriton_can_build(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    on_gpu = SimpleNamespace(
        device=torch.device("cuda"),
        config=random_backbone().config,
        named_modules=list,
        _can_compile_fullgraph=True,
    )
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert TransformersBackend.best_options(on_gpu) == {"cuda_graphs": True, "compile": False}
    (tmp_path / "Python.h").touch()
    assert TransformersBackend.best_options(on_gpu)["compile"]
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert not TransformersBackend.best_options(on_gpu)["compile"]
