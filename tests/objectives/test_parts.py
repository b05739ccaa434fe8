"""The public parts from which objectives are written, against each sequence run by itself."""

import ast
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora import objectives
from jaxlora.objectives.named import OBJECTIVES
from tests import tiny
from tests.objectives.packed import assert_close, micro_batches
from tests.training import toy

SEQUENCES = [[5, 6, 7, 8, 9], [5, 6, 7, 20, 21, 22], [30, 31, 32]]
(BATCH,) = micro_batches([{"input_ids": ids} for ids in SEQUENCES])


def by_label(values):
    return [np.asarray(values)[0][(BATCH.label_sequence[0] == n) & (BATCH.label_weight[0] > 0)] for n in range(3)]


def alone(model, adapter):
    """The logits of each sequence's labels, in the row's order."""
    padded = np.array([np.pad(ids, (0, 6 - len(ids))) for ids in SEQUENCES])
    logits = jl.forward(model, padded, adapter=adapter)
    return [logits[n, : len(SEQUENCES[n]) - 1] for n in BATCH.sequence_id[0, :3]]


def test_forward_and_hidden_states_keep_a_rows_sequences_apart():
    model = tiny.tiny_model()
    adapter = tiny.trained_adapter(model)
    logits, states = jl.forward(model, BATCH, adapter=adapter), objectives.hidden_states(model, adapter, BATCH)
    head = np.asarray(model.module("lm_head")["weight"], np.float64)
    for slots, expected in zip(by_label(BATCH.label_slot), alone(model, adapter), strict=True):
        np.testing.assert_allclose(logits[0, slots], expected, atol=1e-5)
        np.testing.assert_allclose(np.asarray(states)[0, slots] @ head.T, expected, atol=1e-5)


@pytest.mark.parametrize("lora", [{"target_modules": ["v_proj"]}, {"target_modules": ["v_proj", "lm_head"]}])
def test_map_logits_gives_the_values_and_gradients_of_whole_logits(lora):
    model = tiny.tiny_model()
    model = model.replace(kernels=type(model.kernels)(head_tile=(4, 32)))  # Several chunks, some of them unused.
    adapter, scales = tiny.trained_adapter(model, **lora), np.arange(BATCH.label_token.size, dtype="f")[None] + 1

    def entropy(logits, tokens, scale):
        return {"scaled": scale * -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1), "top": logits[:, :2]}

    def chunked(adapter):
        found = objectives.map_logits(entropy, model, adapter, BATCH, None, scales)
        return found["scaled"].sum() + found["top"].sum()

    def whole(adapter):
        parts = [entropy(x, None, own) for x, own in zip(alone(model, adapter), by_label(scales), strict=True)]
        return sum(leaf.sum() for leaf in jax.tree.leaves(parts))

    (found, gradient), (expected, wanted) = (jax.jit(jax.value_and_grad(each))(adapter) for each in (chunked, whole))
    assert float(found) == pytest.approx(float(expected), rel=1e-5)
    assert_close(gradient.tensors(), wanted.tensors())
    with pytest.raises(jl.InputError, match="a result for each label"):
        objectives.map_logits(lambda logits, _: logits.sum(), model, adapter, BATCH, None)


def test_for_each_label_is_the_transpose_of_sum_by_sequence():
    values = jnp.arange(1.0, 1 + BATCH.sequence_id.size)[None]
    spread = objectives.for_each_label(BATCH, values)
    assert [set(each) for each in by_label(spread)] == [{1}, {2}, {3}] and not spread[BATCH.label_weight == 0].any()


@pytest.mark.parametrize("tokens", [lambda batch: batch.tokens, lambda batch: batch.tokens[:, :-1]])
def test_a_packed_rows_tokens_alone_are_refused(tokens):
    model, adapter = tiny.tiny_model(), jl.init_adapter(tiny.tiny_model())

    def natural(model, adapter, batch, key):
        return objectives.Loss(jl.forward(model, tokens(batch), adapter=adapter).sum(), 1)

    for call in (
        lambda: toy.train(model=model, adapter=adapter, data=toy.text([3, 4, 5]), objective=natural, row_length=64),
        lambda: jl.train_step(model, jl.init_state(model, adapter, objective=natural), BATCH),
        lambda: jl.train_step(model, jl.init_state(model, adapter), tokens(BATCH)),
        lambda: natural(model, adapter, BATCH, None),
        lambda: jax.jit(lambda batch: jl.forward(model, tokens(batch)))(BATCH),
        lambda: jl.forward(model, jnp.asarray(tokens(BATCH))),
    ):
        with pytest.raises(jl.InputError, match="Give forward the batch itself"):
            call()
    assert np.isfinite(jax.jit(jl.forward)(model, np.ones_like(BATCH.tokens))).all()  # Those traces have ended.
    assert np.isfinite(jax.jit(lambda batch: jl.forward(model, jnp.arange(3)))(BATCH)).all()
    # Each row of plain token ids is one sequence.
    assert np.isfinite(jl.train_step(model, jl.init_state(model, adapter, objective=natural), [[1, 2, 3]])[1].loss)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_built_in_objective_imports_only_public_names(name):
    public = {*jl.__all__, *objectives.__all__, *jl.data.__all__}
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(OBJECTIVES[name])))):
        if isinstance(node, ast.Import | ast.ImportFrom) and "jaxlora" in ast.unparse(node):
            assert {alias.name for alias in node.names} <= public, ast.unparse(node)
