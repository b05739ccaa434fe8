import re

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.models import cache as caching
from tests.models.test_blocks import LATENT
from tests.tiny import tiny_model, trained_adapter, write_model

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 10))


@pytest.fixture
def model():
    return tiny_model()


def decoded(model, adapter=None, lengths=(6, 6)):
    """Logits [2, 5, vocabulary] after each prompt and after each of 4 more tokens, and the full pass's for the same."""
    prompts = [row[:length] for row, length in zip(TOKENS, lengths, strict=True)]
    logits, cache = jl.prefill(model, prompts, adapter=adapter, capacity=10)
    steps, places = [logits], np.array(lengths)[:, None] + np.arange(-1, 4)
    for column in places.T[1:]:
        logits, cache = jl.decode_step(cache, TOKENS[[0, 1], column])
        steps.append(logits)
    np.testing.assert_array_equal(cache.lengths, np.add(lengths, 4))
    return np.stack(steps, 1), np.asarray(jl.forward(model, TOKENS, adapter=adapter))[[[0], [1]], places]


@pytest.mark.parametrize("lengths", [(6, 6), (1, 5)])
def test_prefilling_and_decoding_match_the_full_pass(model, lengths):
    np.testing.assert_allclose(*decoded(model, trained_adapter(model), lengths), atol=1e-4)


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_a_quantised_model_decodes_beyond_its_window_under_scan(tmp_path, scheme):
    model = jl.load_model(write_model(tmp_path, model_type="mistral", sliding_window=3), quantize=scheme)
    np.testing.assert_allclose(*decoded(model, lengths=(2, 6)), atol=1e-4)


def test_latent_attention_caches_only_the_latent_and_decodes_with_an_adapter_for_each_row():
    model = tiny_model(**LATENT)
    adapters = [trained_adapter(model, use_dora=True), trained_adapter(model, 1, r=2, modules_to_save=["1.self_attn"])]
    _, cache = jl.prefill(model, TOKENS[:, :6], adapter=adapters, capacity=10)
    assert sum(each.size for each in jax.tree.leaves(cache._kv_cache.states)) == 2 * 2 * 10 * (16 + 4)
    expected = [jl.forward(model, row[:7], adapter=own)[-1] for row, own in zip(TOKENS, adapters, strict=True)]
    np.testing.assert_allclose(jl.decode_step(cache, TOKENS[:, 6])[0], expected, atol=1e-4)


def test_a_bfloat16_model_decodes_to_its_own_precision(tmp_path):
    model = jl.load_model(write_model(tmp_path), dtype="bfloat16")
    ours, full = decoded(model)
    assert ours.dtype == np.float32 and np.linalg.norm(ours - full) < 0.02 * np.linalg.norm(full)


def test_one_prompt_needs_no_axis_of_rows(model):
    first, cache = jl.prefill(model, TOKENS[0, :6].tolist())
    second, cache = jl.decode_step(cache, int(TOKENS[0, 6]))
    np.testing.assert_allclose([first, second], jl.forward(model, TOKENS)[0, 5:7], atol=1e-4)
    assert repr(cache) == "Cache(rows: 1, longest: 7, capacity: 384)"


def test_a_cache_can_be_branched_unless_it_is_donated(model):
    _, cache = jl.prefill(model, TOKENS[:, :6], capacity=10)
    first, _ = jl.decode_step(cache, [1, 2])
    jl.decode_step(cache, [3, 4])
    again, following = jl.decode_step(cache, [1, 2], donate=True)
    np.testing.assert_array_equal(first, again)
    with pytest.raises(jl.InputError, match="donated"):
        jl.decode_step(cache, [1, 2])
    assert np.isfinite(jl.decode_step(following, [1, 2])[0]).all()


def test_a_full_cache_is_an_error(model):
    _, cache = jl.prefill(model, [TOKENS[0, :2], TOKENS[1, :9]], capacity=10)
    _, cache = jl.decode_step(cache, [1, 2])
    with pytest.raises(jl.InputError, match="full at 10 tokens"):
        jl.decode_step(cache, [1, 2])


def test_it_runs_in_a_users_compiled_loop_where_a_full_cache_gives_nan(model):
    @jax.jit
    def run(model, tokens):
        _, cache = jl.prefill(model, tokens[:, :6], capacity=9)
        return jax.lax.scan(lambda cache, token: jl.decode_step(cache, token)[::-1], cache, tokens[:, 6:].T)[1]

    logits = np.asarray(run(model, TOKENS)).swapaxes(0, 1)
    np.testing.assert_allclose(logits[:, :3], jl.forward(model, TOKENS)[:, 6:9], atol=1e-4)
    assert np.isnan(logits[:, 3]).all()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Layers run unrolled on a CPU only.")
def test_a_step_copies_neither_the_weights_nor_the_cache(model):
    _, cache = jl.prefill(model, TOKENS, capacity=1000)
    stack = model.weights["model.layers.*.mlp.up_proj"]["weight"]
    view = cache._weights.layers[1]["mlp.up_proj"]["weight"]
    assert view.unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + view.nbytes

    tokens = TOKENS[:, 0].astype(np.int32)
    program = caching._advance_in_place.lower(cache._weights, cache._kv_cache, tokens, None).compile()
    one_array = cache._kv_cache.states[0][0].nbytes
    assert program.memory_analysis().alias_size_in_bytes >= 4 * one_array
    assert program.memory_analysis().temp_size_in_bytes < one_array
    assert not re.search(r"f32\[(1,)?4,(8,1000|1000,8)\]\S* (copy|transpose)\(", program.as_text())


def test_few_shapes_cover_all_sizes():
    sizes = {size: caching.round_up(size) for size in range(1, 1025)}
    assert sorted(set(sizes.values())) == [32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert all(size <= rounded <= max(32, 1.5 * size) for size, rounded in sizes.items())


BAD = {
    "Token id 96": lambda model: jl.prefill(model, [[1], [2, 96]]),
    "Prompt 1 is empty": lambda model: jl.prefill(model, [[1], []]),
    "at least one integer": lambda model: jl.prefill(model, []),
    "has shape": lambda model: jl.prefill(model, TOKENS[None]),
    "capacity is 5.*at least 10": lambda model: jl.prefill(model, TOKENS, capacity=5),
    "reward adapter": lambda model: jl.prefill(model, TOKENS, adapter=trained_adapter(model, task_type="SEQ_CLS")),
    "Expected a cache": lambda model: jl.decode_step(model, [1]),
    "cache's 2 rows": lambda model: jl.decode_step(jl.prefill(model, TOKENS[:, :6], capacity=10)[1], [1]),
    "Token id -1": lambda model: jl.decode_step(jl.prefill(model, TOKENS[:, :6], capacity=10)[1], [1, -1]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(model, message):
    with pytest.raises(jl.InputError, match=message):
        BAD[message](model)
