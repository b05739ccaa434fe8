import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.batch import Layout
from jaxlora.kernels import Kernels
from jaxlora.objectives import SFT
from tests.objectives.packed import assert_close, measure, micro_batches, tokens
from tests.tiny import tiny_model, trained_adapter

COUNT, LONGEST = 8, 64


def examples(seed):
    """Examples that branch off one another at any depth, with labels anywhere: repeats and whole prefixes too."""
    random = np.random.default_rng(seed)
    sequences = [tokens(random, LONGEST, LONGEST + 1)]
    while len(sequences) < COUNT:
        parent = sequences[random.integers(len(sequences))]
        sequence = (parent[: random.choice([0, 3, 10, len(parent)])] + tokens(random, 0, 12))[:LONGEST]
        sequences += [sequence] * (len(sequence) > 1)
    records = []
    for ids in sequences:
        trained = random.random(len(ids)) < 0.6
        trained[0], trained[random.integers(1, len(ids))] = False, True
        records.append({"input_ids": ids, "labels": np.where(trained, ids, -100).tolist()})
    return records


@jax.jit
@jax.value_and_grad
def _plain_loss(adapter, model, ids, labels):
    logprob = jax.nn.log_softmax(jl.forward(model, ids, adapter=adapter)[:, :-1])
    picked = jnp.take_along_axis(logprob, ids[:, 1:, None], -1)[..., 0]
    return -jnp.mean(picked, where=labels[:, 1:] >= 0)


def one_at_a_time(model, adapter, records):
    def padded(name, value):
        return np.array([record[name] + [value] * (LONGEST - len(record[name])) for record in records])

    loss, gradient = _plain_loss(
        adapter, model.replace(kernels=Kernels()), padded("input_ids", 0), padded("labels", -1)
    )
    return float(loss), gradient.tensors()


def assert_packing_changes_nothing(model, adapter, records, **options):
    loss, gradient, _ = measure(SFT(), model, adapter, records, **options)
    expected_loss, expected_gradient = one_at_a_time(model, adapter, records)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(gradient, expected_gradient)


@pytest.mark.parametrize("seed", range(12))
def test_packed_and_shared_rows_equal_the_examples_run_one_at_a_time(seed):
    model = tiny_model()
    assert_packing_changes_nothing(model, trained_adapter(model), examples(seed))


def test_shared_prefixes_are_held_once():
    prompt = list(range(3, 43))
    records = [{"input_ids": [*prompt, n, n], "labels": [-100] * 40 + [n, n]} for n in range(50, 58)]
    assert sum(batch.tokens.size for batch in micro_batches(records)) == 64


@pytest.mark.parametrize("remat", ["none", "full"])
def test_rematerialisation_and_rows_per_device_change_nothing(remat):
    model = tiny_model().replace(remat=remat)
    layout = Layout(row_length=64, rows_per_device=4)
    assert_packing_changes_nothing(model, trained_adapter(model), examples(0), layout=layout)


def test_the_head_is_the_same_in_any_tiles():
    # 7 divides no number of labels here, and the last block of 40 overlaps the one before.
    model, batch = tiny_model().replace(kernels=Kernels(head_tile=(7, 40))), micro_batches(examples(1))[0]
    adapter = trained_adapter(model)

    def loss(model, adapter):
        return jax.jit(jax.value_and_grad(lambda adapter: SFT()(model, adapter, batch, None).total))(adapter)

    (tiled, tiled_gradient), (whole, gradient) = loss(model, adapter), loss(model.replace(kernels=Kernels()), adapter)
    assert float(tiled) == pytest.approx(float(whole), rel=1e-5)
    assert_close(tiled_gradient.tensors(), gradient.tensors())


def test_replacing_a_packed_neighbour_changes_nothing():
    model, random = tiny_model(), np.random.default_rng(0)
    adapter, own = trained_adapter(model), list(range(50, 70))
    results = []
    for _ in range(2):
        (batch,) = micro_batches([{"input_ids": [3, *tokens(random, 40, 41)]}, {"input_ids": own}])
        mine = batch.sequence_id[0, batch.label_sequence] == 1
        assert batch.label_slot[mine & (batch.label_weight > 0)].min() > 0, "the neighbour comes first in the row"
        batch = batch.replace(label_weight=batch.label_weight * mine)
        results.append(jl.train_step(model, jl.init_state(model, adapter, accumulate=2), batch)[0].pending.acc_grads)
    assert results[0].loss.weight == 19
    assert results[0].loss.total == results[1].loss.total
    assert_close(results[0].gradients.tensors(), results[1].gradients.tensors(), 1e-6)


def test_an_answer_of_three_tokens_in_a_padded_row_has_three_labels():
    data = jl.load_data([{"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, 0]}], None)
    result = jl.evaluate(tiny_model(), data, devices=1)
    logprob = np.asarray(jax.nn.log_softmax(jl.forward(tiny_model(), [5, 6, 7, 8, 0])))
    assert result["labels"] == 3
    assert result["loss"] == pytest.approx(-(logprob[1, 7] + logprob[2, 8] + logprob[3, 0]) / 3, rel=1e-5)


def test_base_weights_get_no_gradient():
    model, batch = tiny_model(), micro_batches(examples(0))[0]
    adapter = trained_adapter(model)
    gradient = jax.jit(jax.grad(lambda model: SFT()(model, adapter, batch, None).total))(model)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_a_token_outside_the_vocabulary_is_refused():
    with pytest.raises(jl.InputError, match=r"token id 96, outside .* vocabulary of 96"):
        jl.evaluate(tiny_model(), jl.load_data([{"input_ids": [1, 96, 2]}], None))
