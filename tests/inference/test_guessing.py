"""Passes that add several tokens to a cache, and the guesses that greedy decoding checks with them."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference import decode_loop, decoding, guessing
from jaxlora.inference.decode_loop import NO_TOKEN
from jaxlora.inference.guessing import WIDTH, Guesser
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.models.cache import extend
from jaxlora.models.decoder import logits_of
from tests.models.test_blocks import DELTA, EXPERTS, INDEXED, LATENT
from tests.tiny import tiny_model, trained_adapter, write_model

PROMPTS = [np.random.default_rng(length).integers(0, 96, length).tolist() for length in (7, 1, 30, 12)]
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "sliding_window": 48}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96}


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each row got, from each pass with guesses."""
    counts, original = [], decode_loop.check_guesses

    def counted(*args):
        state, drawn = original(*args)
        counts.append(np.sum(np.asarray(drawn.tokens) >= 0, -1))
        return state, drawn

    monkeypatch.setattr(decode_loop, "check_guesses", counted)
    return counts


def plainly(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_GUESSES", False)
        return jl.generate(*args, **options)


def guess_from(monkeypatch, prompts, answers):
    """Make every step a pass, whose guesses are these answers with every twentieth token wrong."""
    known = [[*prompt, *answer, *[0] * 2 * WIDTH] for prompt, answer in zip(prompts, answers, strict=True)]

    def guesses(self, left, *, is_crowded):
        found = np.full((len(left), WIDTH - 1), NO_TOKEN, np.int32)
        for row in np.flatnonzero(left):
            so_far = [ord(each) + NO_TOKEN for each in self._rows[row].text]
            whole = next(each for each in known if each[: len(so_far)] == so_far)
            found[row] = [whole[n] ^ (n % 20 == 0) for n in range(len(so_far), len(so_far) + WIDTH - 1)]
        return found

    monkeypatch.setattr(Guesser, "guesses", guesses)


CASES = {
    "llama": ({}, {}),
    "a penalty and stop tokens": ({}, {"repetition_penalty": 1.5, "stop_tokens": [3, 40]}),
    "a GPU's cache": ({}, {"kernels": GpuKernels()}),
    "a sharded base": ({}, {"load": {"shard": True, "devices": 2}}),
    "learnt positions": ({"model_type": "gpt2", "max_position_embeddings": 50}, {}),
    "long RoPE": ({"head_dim": 8, "rope_scaling": LONG_ROPE, "original_max_position_embeddings": 40}, {}),
    "windows that fill, and shared keys": (GEMMA4, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_right_and_wrong_guesses_leave_the_tokens_as_they_are(case, tmp_path, monkeypatch, passes):
    config, options = CASES[case][0], {"max_new_tokens": 45, "batch_size": 2} | CASES[case][1]
    model = jl.load_model(write_model(tmp_path, **config), **options.pop("load", {}))
    model = model.replace(kernels=options.pop("kernels", model.kernels))
    options["adapter"] = trained_adapter(model)
    expected = plainly(model, None, PROMPTS, **options)
    assert not passes and len({token for each in expected for token in each}) > 5
    guess_from(monkeypatch, PROMPTS, expected)
    assert jl.generate(model, None, PROMPTS, **options) == expected
    assert WIDTH in (counts := np.concatenate(passes)) and ((counts > 1) & (counts < WIDTH)).sum() > 1


def test_rows_with_adapters_of_their_own_guess(monkeypatch, passes):
    model = tiny_model()
    other = trained_adapter(model, 1, r=2, target_modules=["q_proj", "embed_tokens", "lm_head"], use_dora=True)
    options = {"adapter": [trained_adapter(model), None, other], "max_new_tokens": 40}
    guess_from(monkeypatch, PROMPTS[:3], expected := plainly(model, None, PROMPTS[:3], **options))
    assert jl.generate(model, None, PROMPTS[:3], **options) == expected
    assert WIDTH in (counts := np.concatenate(passes)) and ((counts > 1) & (counts < WIDTH)).sum() > 1


@pytest.mark.parametrize("kernels", [None, GpuKernels()], ids=["cpu", "gpu"])
def test_several_tokens_have_the_logits_of_single_steps_with_sinks_and_shifts(kernels):
    config = {"model_type": "gpt_oss", "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 18}
    model, tokens = tiny_model(**config), np.arange(20, 36).reshape(2, 8)
    _, cache = jl.prefill(model.replace(kernels=kernels or model.kernels), [PROMPTS[0], PROMPTS[3]], capacity=32)
    weights, held = cache._weights, dataclasses.replace(cache._kv_cache, shifts=np.array([3, 5], np.int32))
    found = jax.jit(lambda own: logits_of(weights.model, weights.bound, extend(weights, own, tokens)[0]))(held)
    cache = dataclasses.replace(cache, _kv_cache=held)
    for n in range(6):  # The second row's last two are past the end of the ring.
        logits, cache = jl.decode_step(cache, tokens[:, n])
        np.testing.assert_allclose(found[:, n], logits, atol=1e-4)


def test_an_answer_that_repeats_itself_is_guessed_by_default_and_alike_in_a_stream(passes):
    model, name = tiny_model(), "model.layers.*.self_attn.o_proj"
    # Without attention, each token follows from the one before, so the answer soon goes round in a circle.
    given = model.with_modules({name: {"weight": 0 * model.weights[name]["weight"]}}), None, PROMPTS[0]
    expected = plainly(*given, max_new_tokens=90)
    assert len(set(expected[-WIDTH:])) > 1 and jl.generate(*given, max_new_tokens=90) == expected
    whole, passes[:] = np.concatenate(passes).tolist(), []
    assert WIDTH in whole
    assert list(jl.stream(*given, max_new_tokens=90)) == expected and np.concatenate(passes).tolist() == whole
    passes.clear()
    jl.generate(*given, max_new_tokens=90, temperature=1e-3)
    jl.generate(*given, max_new_tokens=30, repetition_penalty=100)
    assert not passes


@pytest.mark.parametrize("config", [DELTA, EXPERTS, INDEXED, LATENT], ids=["delta", "experts", "indexer", "latent"])
def test_layers_that_cannot_take_tokens_back_or_would_not_gain_do_not_guess(config, tmp_path):
    assert guessing.pass_cost(jl.load_model(write_model(tmp_path, **config)), 1) is None


def test_a_cpu_guesses_for_fewer_rows_than_a_gpu():
    on_cpu = tiny_model()
    on_gpu = on_cpu.replace(kernels=GpuKernels())
    assert guessing.pass_cost(on_cpu, 1) and guessing.pass_cost(on_gpu, 16)
    assert not guessing.pass_cost(on_cpu, 16) and not guessing.pass_cost(on_gpu, 64)


SOURCE, FRESH, COST = list(range(200)), list(range(1000, 3000)), 4.5


def work(answers, *, is_crowded=False):
    """The cost in plain steps of these answers to `SOURCE`, all in one batch, and how many passes had guesses."""
    guesser, made, cost, passes = Guesser(len(answers), COST), np.zeros(len(answers), int), 0.0, 0
    for row in range(len(answers)):
        guesser.start(row, [-70000, *SOURCE], 0)
    while (left := np.array(list(map(len, answers))) - made).any():
        guesses = guesser.guesses(left, is_crowded=is_crowded)
        counts = np.minimum(left, guesser.wait if guesses is None else WIDTH)
        for row in np.flatnonzero(left):
            new = answers[row][made[row] : made[row] + counts[row]]
            if guesses is not None:
                counts[row] = next((n + 1 for n in range(len(new) - 1) if new[n] != guesses[row, n]), len(new))
            guesser.add(row, new[: counts[row]])
        if guesses is not None:
            guesser.note(counts)
        made, cost, passes = (
            made + counts,
            cost + (counts.max() if guesses is None else COST),
            passes + (guesses is not None),
        )
    return cost, passes


def test_copying_gains_and_goes_on_after_an_edit():
    assert work([SOURCE[:90] + FRESH[:2] + SOURCE[91:]])[0] < 201 / 2.5


@pytest.mark.parametrize(
    "answer",
    [FRESH[:100], SOURCE[-20:] + FRESH[:80], FRESH[:60] + SOURCE[:20] + FRESH[60:80]],
    ids=["new", "echo", "quote"],
)
def test_an_answer_that_hardly_copies_compiles_nothing_more(answer):
    assert work([answer]) == (100, 0)


@pytest.mark.parametrize("run", [8, 9, 10, 12, 16, 24])
def test_guessing_stops_when_it_does_not_pay(run):
    answer = [x for n in range(200 // run) for x in SOURCE[n * run : (n + 1) * run] + FRESH[n : n + 1]]
    cost, passes = work([answer])
    assert passes and cost < 1.05 * len(answer)


def test_one_answer_that_does_not_copy_is_slowed_only_while_prompts_wait_for_rows():
    answers = [SOURCE] * 3 + [FRESH[:200]]
    assert work(answers) == (200, 0)
    assert work(answers, is_crowded=True)[1] > 10
