import collections

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.data import Loader
from tests.objectives.packed import pairs
from tests.tiny import tiny_model, trained_adapter
from tests.training import toy


def source(first, count):
    """Examples that their first two tokens tell apart."""
    return jl.load_data([{"input_ids": [first, n, 5, 6]} for n in range(count)])


def drawn(loader, steps):
    return [tuple(loader.data[index].tokens[0][:2].tolist()) for step in steps for index in loader.indices(step)]


@pytest.mark.parametrize("shuffle", [True, False])
def test_batches_have_the_shares_and_no_source_repeats_before_it_is_used_up(shuffle):
    loader = Loader(jl.mix_data([source(1, 7), source(2, 73)], [3, 1]), batch_size=8, shuffle=shuffle)
    examples = drawn(loader, range(50))
    assert collections.Counter(first for first, _ in examples) == {1: 300, 2: 100}
    assert all(5 <= sum(first == 1 for first, _ in drawn(loader, [step])) <= 7 for step in range(50))
    for first, count in ((1, 7), (2, 73)):
        own = [n for each, n in examples if each == first]
        assert all(sorted(own[at : at + count]) == list(range(count)) for at in range(0, len(own) - count, count))
        assert (own[:count] == list(range(count))) != shuffle


def test_any_step_is_a_seek_and_depends_on_the_seed():
    def loader(seed):
        return Loader(jl.mix_data([source(1, 7), source(2, 30)], [1, 1]), batch_size=4, seed=seed)

    assert drawn(loader(0), [37]) == drawn(loader(0), range(38))[-4:] != drawn(loader(1), [37])
    assert len(drawn(loader(0), [10**9])) == 4


def test_a_split_holds_out_of_each_source_and_evaluation_counts_each_example_once():
    small, large = source(1, 5), source(2, 20)
    mixed = jl.mix_data([small, large], [9, 1])
    training, validation = (Loader(part, batch_size=25) for part in mixed.split(0.2))
    assert not set(drawn(training, range(20))) & (held := set(drawn(validation, [0])))
    assert collections.Counter(first for first, _ in held) == {1: 1, 2: 4}
    whole, *parts = (jl.evaluate(tiny_model(), data, devices=1) for data in (mixed, small, large))
    assert whole["loss"] == pytest.approx((5 * parts[0]["loss"] + 20 * parts[1]["loss"]) / 25, rel=1e-5)


def test_dpo_on_a_mixture_with_named_validation_sets_resumes_to_the_same_bits(tmp_path):
    model, (first, second, third) = tiny_model(), (jl.load_data(pairs(seed, count=4)) for seed in range(3))
    adapter, sets = trained_adapter(model), {"seen": first, "new": third}

    def train(steps, out=None, weights=(3, 1), eval_data=sets):
        config = jl.TrainConfig(steps=steps, batch_size=4, learning_rate=0.01, devices=1, out=out, progress=False)
        data = jl.mix_data([first, second], weights)
        return jl.train(model, adapter, data, config, objective="dpo", eval_data=eval_data)

    unbroken, _, resumed = train(4), train(3, tmp_path), train(4, tmp_path)
    assert toy.bits(resumed.adapter) == toy.bits(unbroken.adapter)
    assert unbroken.history[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    last = resumed.history[-1]
    for name, data in sets.items():
        alone = jl.evaluate(model, data, adapter=resumed.adapter, objective="dpo", reference=adapter, devices=1)
        assert [last[f"eval_{name}_{key}"] for key in ("loss", "margin")] == pytest.approx(
            [alone["loss"], alone["margin"]], abs=1e-5
        )
    assert last["eval_loss"] == pytest.approx((last["eval_seen_loss"] + last["eval_new_loss"]) / 2)
    with pytest.raises(jl.InputError, match="training data differs"):
        train(5, tmp_path, weights=(1, 1))
    with pytest.raises(jl.InputError, match="evaluation data differs"):
        train(5, tmp_path, eval_data=sets | {"more": second})


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (["a.jsonl"], [1], "results of load_data"),
        ([source(1, 2)] * 2, [1], "one number for each of the 2"),
        ([source(1, 2)] * 2, [1, 0], "A weight is 0"),
        ([source(1, 2)] * 2, [1, 1e-6], "source 2 gets none"),
        ([source(1, 2), jl.load_data(pairs())], [1, 1], "sft, preference"),
    ],
)
def test_bad_mixtures_are_refused(sources, weights, message):
    with pytest.raises(jl.InputError, match=message):
        jl.mix_data(sources, weights)


@pytest.mark.parametrize("sets", [{"a b": source(1, 2)}, {"a": source(1, 2), "b": "b.jsonl"}])
def test_bad_validation_sets_are_refused(sets):
    with pytest.raises(jl.InputError, match=r"name 'a b'|Expected data from load_data"):
        jl.train(tiny_model(), trained_adapter(tiny_model()), source(1, 2), eval_data=sets)
