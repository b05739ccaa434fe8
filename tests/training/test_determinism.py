"""On a GPU, every program of a run is compiled for the same bits. Here the CPU is given a GPU's kernels."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora import kernels
from jaxlora.kernels.gpu import GpuKernels
from tests.compiles import watching_compiles
from tests.objectives.packed import pairs
from tests.tiny import write_model
from tests.training import toy, worker
from tests.training.test_processes import run_job

OPTION = "xla_gpu_deterministic_ops"
# Sums, whose order a GPU may choose.
SUMS = re.compile(r"stablehlo\.(dot_general|all_reduce|scatter)|stablehlo\.reduce.*stablehlo\.add.*x(f32|bf16|f16)>")


@pytest.fixture(autouse=True)
def as_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "CpuKernels", GpuKernels)


def with_sums(programs):
    """The names of the programs that add things up, with and without the option."""
    found = [(name, options.get(OPTION, False)) for name, text, options in programs if SUMS.search(text)]
    return [name for name, has in found if has], [name for name, has in found if not has]


def test_your_own_model_is_deterministic_in_train_and_in_your_own_loop():
    with watching_compiles() as programs:
        toy.train(steps=1, devices=2, eval_data=toy.HELD_OUT)
        toy.train(steps=1, devices=2, reproducible=True)
        worker.steps(worker.new_state(), [0])
    exact, free = with_sums(programs)
    assert len(exact) >= 7 and not free


def spread(completion_ids):
    return list(range(len(completion_ids)))


def test_a_decoder_is_deterministic_from_reference_values_to_sampling(tmp_path):
    model = jl.load_model(write_model(tmp_path, num_hidden_layers=1), dtype="float16")
    lora, config = jl.LoraConfig(r=2, use_dora=True), jl.TrainConfig(steps=1, batch_size=2, devices=1, progress=False)
    prompts = jl.load_data([{"input_ids": [5, 6]}, {"input_ids": [7]}], objective="grpo")
    objective = jl.objectives.GRPO(reward=spread, generations=2, max_new_tokens=2, beta=0.1)
    with watching_compiles() as programs:
        (record,) = jl.train(model, jl.init_adapter(model, lora), prompts, config, objective=objective).history
    exact, free = with_sums(programs)
    assert len(exact) >= 5 and not free
    assert record["grad_norm"] > 0 and record["skipped"] == 0 and record["logprob_gap"] < 0.01


def test_one_option_gives_that_up(tmp_path):
    model = jl.load_model(write_model(tmp_path, num_hidden_layers=1), deterministic=False)
    data, config = jl.load_data(pairs(count=2)), jl.TrainConfig(steps=1, devices=1, progress=False)
    with watching_compiles() as programs:
        toy.train(model=model, steps=1, objective=lambda _, *args: toy.squared_error(toy.MODEL, *args))
    exact, free = with_sums(programs)
    assert len(free) >= 2 and not exact
    with pytest.raises(jl.InputError, match="Leave out deterministic=False"):
        jl.train(model, jl.init_adapter(model), data, dataclasses.replace(config, reproducible=True), objective="dpo")


def test_the_options_reach_a_job_of_two_processes(tmp_path):
    statuses, outputs = run_job("with_options", tmp_path)
    assert statuses == [0, 0], outputs
    for rank in range(2):
        default, reproducible = (dict(np.load(tmp_path / f"{name}-{rank}.npz")) for name in ("default", "reproducible"))
        toy.assert_close(default, jax.device_get(toy.train().adapter))
        assert toy.bits(reproducible) == toy.bits(toy.train(**worker.JOB).adapter)
