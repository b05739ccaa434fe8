"""A base divided among devices, against the same base on one."""

import dataclasses
import json
import signal
import tracemalloc

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.cli import main
from tests.objectives.packed import assert_close, pairs
from tests.parallel import sharded_job as job
from tests.tiny import trained_adapter, write_model
from tests.training import toy
from tests.training.test_processes import run_job

PROMPTS = [[5, 6, 7], [96, 3, 9, 9, 2]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # No count of devices here divides the vocabulary or the MLP's width.
    sizes = {"vocab_size": 97, "intermediate_size": 50, "attention_bias": True}
    return write_model(tmp_path_factory.mktemp("base"), **sizes)


@pytest.mark.parametrize(
    ("devices", "objective", "lora", "load"),
    [
        (2, "dpo", {}, {}),
        (3, "sft", {"use_dora": True, "target_modules": ["up_proj", "embed_tokens", "lm_head"]}, {}),
        (4, "reward", {}, {"quantize": "int8"}),
        (8, "sft", {}, {"quantize": "nf4"}),
    ],
)
def test_losses_and_gradients_are_one_devices_also_where_a_device_has_no_example(
    folder, devices, objective, lora, load
):
    whole, sharded = jl.load_model(folder, **load), jl.load_model(folder, shard=True, devices=devices, **load)
    assert (sharded.fingerprint, sharded.quantization) == (whole.fingerprint, whole.quantization)
    records = job.TEXTS[:3] if objective == "sft" else pairs(count=2)[:1] if devices == 2 else pairs(count=3)
    adapter, data = trained_adapter(whole, **lora), jl.load_data(records)
    found, expected = (job.gradients(model, adapter, data, objective) for model in (sharded, whole))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
    assert_close(found[1], expected[1])


@pytest.mark.parametrize("devices", [3, 8])
def test_each_device_holds_its_share_and_loading_holds_little_else(tmp_path, devices):
    write_model(tmp_path, hidden_size=128, intermediate_size=1000, num_hidden_layers=16)
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(jl.load_model(tmp_path)))
    tracemalloc.start()  # A virtual device's memory is the host's, so the weights themselves are counted.
    try:
        model, peak = jl.load_model(tmp_path, shard=True, devices=devices), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    held = np.sum([[shard.data.nbytes for shard in leaf.addressable_shards] for leaf in jax.tree.leaves(model)], axis=0)
    assert held == pytest.approx([total / devices] * devices, rel=0.02)
    assert peak < held.sum() + 3 * 128 * 1000 * 4


def test_generation_scores_and_a_loop_of_ones_own_are_the_same(folder, tmp_path):
    jl.save_model(jl.load_model(folder), tmp_path, dtype="bfloat16")  # So that it is held in 16 bits.
    whole, sharded = jl.load_model(tmp_path), jl.load_model(tmp_path, shard=True, devices=3)
    adapter, reward = trained_adapter(whole), trained_adapter(whole, task_type="SEQ_CLS")
    assert sharded.fingerprint == whole.fingerprint

    def results(model):
        answers = jl.generate(model, None, PROMPTS, adapter=[adapter, None], max_new_tokens=6)
        state, _ = jl.train_step(model, jl.init_state(model, adapter, accumulate=2), PROMPTS[1])
        return answers, jl.score(model, None, job.TEXTS, adapter=reward), state.pending.acc_grads.gradients.tensors()

    found, expected = results(sharded), results(whole)
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)
    assert_close(found[2], expected[2])
    assert np.isnan(jax.jit(jl.forward)(sharded, np.array([[1], [97]]))).all(axis=(1, 2)).tolist() == [False, True]


def test_a_merge_stays_sharded_and_saves_the_same_weights(folder, tmp_path):
    whole, sharded = jl.load_model(folder), jl.load_model(folder, shard=True, devices=3)
    lora = {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["layers.1.mlp.up_proj"]}
    jl.save_adapter(adapter := trained_adapter(whole, **lora), tmp_path / "adapter")
    assert_close(*(jl.init_adapter(model, adapter.config).tensors() for model in (sharded, whole)))
    merged = jl.merge(sharded, adapter)
    assert jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), merged) == jax.tree.map(
        lambda x: x.sharding.shard_shape(x.shape), sharded
    )
    jl.save_model(jl.merge(whole, adapter), tmp_path / "whole")
    paths = ["--model", folder, "--adapter", tmp_path / "adapter", "--out", tmp_path / "sharded"]
    with pytest.raises(SystemExit, match="0"):
        main(["merge", *map(str, paths), "--shard", "--devices", "3"])
    toy.assert_close(*(jl.load_model(tmp_path / name).weights for name in ("sharded", "whole")))


def test_a_run_resumes_to_the_same_bits_and_moves_between_placements(folder, tmp_path):
    two = jl.load_model(folder, shard=True, devices=2)
    unbroken = job.train(two, 4, dropout=0.1)
    job.train(two, 2, tmp_path / "same", dropout=0.1)
    assert toy.bits(job.train(two, 4, tmp_path / "same", dropout=0.1).adapter) == toy.bits(unbroken.adapter)

    whole = jl.load_model(folder)
    for steps, model in enumerate([whole, two, jl.load_model(folder, shard=True, devices=3), whole], 1):
        moved = job.train(model, steps, tmp_path / "moved")
    toy.assert_close(moved.adapter, job.train(whole, 4).adapter, atol=1e-4)


def test_a_failed_device_ends_the_run_with_a_checkpoint(folder, tmp_path):
    model, failure = jl.load_model(folder, shard=True, devices=2), jl.parallel.simulate_failure(jax.devices()[1])
    try:
        with pytest.raises(jl.TrainingError, match="after step 2") as caught:
            job.train(model, 4, tmp_path, callbacks=toy.at(2, lambda _: failure.__enter__()))
    finally:
        failure.__exit__(None, None, None)
    assert caught.value.recoverable and (tmp_path / "checkpoints" / "step-00000002").exists()
    assert toy.bits(job.train(model, 4, tmp_path).adapter) == toy.bits(job.train(model, 4).adapter)


def test_a_sweep_and_a_plan_take_a_sharded_base(folder):
    config, data = dataclasses.replace(job.CONFIG, steps=2), jl.load_data(job.TEXTS)
    found, expected = (
        jl.sweep(
            model, job.LORA, data, dataclasses.replace(config, devices=count), trials=[{}, {"r": 1}], eval_data=data
        )
        for model, count in ((jl.load_model(folder, shard=True, devices=2), None), (jl.load_model(folder), 1))
    )
    assert [each.eval_loss for each in found.trials] == pytest.approx(
        [each.eval_loss for each in expected.trials], rel=1e-4
    )
    plan = jl.plan(folder, data, dataclasses.replace(config, devices=2), lora=job.LORA, shard=True)
    assert (
        plan.sharded
        and "all-gather" in plan.hlo
        and plan.weight_bytes < 0.52 * 4 * jl.load_model(folder).parameter_count()
    )


def test_what_cannot_go_with_sharding_is_refused_by_name(folder):
    model, data = jl.load_model(folder, shard=True, devices=2), jl.load_data(job.TEXTS)
    with pytest.raises(jl.InputError, match="reproducible and shard"):
        jl.train(model, jl.init_adapter(model), data, jl.TrainConfig(reproducible=True))
    with pytest.raises(jl.InputError, match="sharded over 2 devices"):
        jl.evaluate(model, data, devices=3)
    with pytest.raises(jl.InputError, match="add shard=True"):
        jl.load_model(folder, devices=2)


def test_two_processes_are_killed_resume_answer_and_merge(folder, tmp_path):
    (tmp_path / "base").symlink_to(folder)
    statuses, outputs = run_job("die", tmp_path, module=job.__name__)
    assert statuses[0] != 0 and statuses[1] == -signal.SIGKILL, outputs
    statuses, outputs = run_job("restart", tmp_path, module=job.__name__)
    assert statuses == [0, 0], outputs
    assert (tmp_path / "out" / job.WEIGHTS).read_bytes() == (tmp_path / "unbroken" / job.WEIGHTS).read_bytes()

    whole = jl.load_model(folder)
    expected, found = job.train(whole, 4), json.loads((tmp_path / "found-1.json").read_text())
    np.testing.assert_allclose(toy.logged(tmp_path / "out", "loss"), toy.column(expected), rtol=1e-4)
    np.testing.assert_allclose(toy.logged(tmp_path / "out", "grad_norm"), toy.column(expected, "grad_norm"), rtol=1e-3)
    adapter = jl.load_adapter(tmp_path / "out" / "adapter", whole)
    assert found["answers"] == jl.generate(whole, None, PROMPTS, adapter=adapter, max_new_tokens=4)
    assert found["loss"] == pytest.approx(
        jl.evaluate(whole, jl.load_data(job.TEXTS), adapter=adapter, devices=1)["loss"], rel=1e-5
    )
    np.testing.assert_allclose(found["vectors"], jl.embed(whole, None, job.TEXTS, adapter=adapter), atol=1e-4)
    toy.assert_close(jl.load_model(tmp_path / "merged").weights, jl.merge(whole, adapter).weights)
