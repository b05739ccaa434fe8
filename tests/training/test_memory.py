"""The memory planner, on devices that are said to be small."""

import dataclasses
import logging
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora import device_memory
from jaxlora.kernels import Kernels
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.objectives import SFT, Loss
from jaxlora.parallel.group import Group
from jaxlora.planning import memory, occupancy
from jaxlora.planning.choices import Plan
from tests.tiny import tiny_model

CONFIG = jl.TrainConfig(steps=1, batch_size=16, devices=1, shuffle=False, progress=False)
MIB = 2**20


def task_of(model, adapter, objective, data):
    return types.SimpleNamespace(model=model, adapter=adapter, objective=objective, data=data)


def trainer_for(task, **changes):
    trainer = jl.Trainer(task.model, task.adapter, dataclasses.replace(CONFIG, **changes), objective=task.objective)
    trainer.prepare(task.data, fit=False)
    return trainer


def text_task(lengths, **model_config):
    random = np.random.default_rng(0)
    data = jl.load_data(
        [{"input_ids": random.integers(0, 96, n).tolist()} for n in lengths], cache=False, progress=False
    )
    model = tiny_model(**model_config)
    return task_of(model, jl.init_adapter(model, jl.LoraConfig(r=3)), "sft", data)


@pytest.fixture
def fit(monkeypatch):
    def fit(task, capacity, earlier=None, **changes):
        monkeypatch.setattr(memory, "_capacity", lambda group: capacity)
        (trainer := trainer_for(task, **changes)).fit(earlier)
        return trainer.plan

    return fit


@pytest.fixture
def measured(monkeypatch):
    """Stands in for the compiler: a slot takes 1 MiB, a quarter of that with full recomputing, and so on."""
    seen = []

    def measure(self, plan, batch):
        seen.append((plan.remat, batch.tokens.shape))
        self.program = types.SimpleNamespace(
            memory_analysis=lambda: types.SimpleNamespace(host_temp_size_in_bytes=batch.tokens.size * 64 * MIB)
        )
        return batch.tokens.size * MIB // {"full": 4, "offload": 16}.get(plan.remat, 1)

    monkeypatch.setattr(memory._Scratch, "_compile", measure)
    return seen


def test_a_run_that_fits_says_what_it_needs_and_compiles_its_step_once(caplog):
    task = text_task([4] * 16 + [300])
    with caplog.at_level(logging.INFO, "jaxlora"):
        jl.train(task.model, task.adapter, task.data, CONFIG)
    assert re.search(r"A step needs up to [\d.]+ MiB of [\d.]+ GiB on each device, with remat=", caplog.text)

    events = []
    jax.monitoring.register_event_duration_secs_listener(note := lambda event, *_, **__: events.append(event))
    try:  # With a new objective, the step is the only program that is not yet compiled.
        jl.train(task.model, task.adapter, task.data, CONFIG, objective=lambda *args: SFT()(*args))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert sum(event.endswith("backend_compile_duration") for event in events) == 1


def test_a_real_step_that_is_too_large_is_cut_until_the_compiled_program_fits(monkeypatch, tmp_path):
    def wide(model, adapter, batch, key):  # 1 MiB of activations for each example.
        return Loss(jnp.sort(jnp.outer(batch * adapter, jnp.arange(2.0**18)))[:, 0].sum(), len(batch))

    task = task_of(None, np.ones(1, np.float32), wide, np.ones(16, np.float32))
    monkeypatch.setattr(memory, "_capacity", lambda group: 12 * MIB)
    (trainer := trainer_for(task)).fit()
    plan, scratch = trainer.plan, memory._Scratch(trainer.work, trainer.compiler(trainer.objective))
    assert scratch.most(plan, 0) <= 0.9 * 12 * MIB < scratch.most(Plan(None, 2 * plan.row_length, 1), 0)

    with pytest.raises(jl.InputError, match="lower row_length"):
        config = dataclasses.replace(CONFIG, row_length=16, out=tmp_path / "run")
        jl.train(None, task.adapter, np.ones(16, np.float32), config, objective=wide)
    assert not list(tmp_path.glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("mebibytes", "expected"),
    [(1000, ("matmuls", 512, 1)), (200, ("full", 512, 1)), (100, ("full", 256, 1)), (40, ("full", 128, 1))],
)
def test_less_memory_brings_recomputing_and_then_shorter_rows(fit, measured, mebibytes, expected):
    assert fit(text_task([100] * 16), mebibytes * MIB) == Plan(*expected, max_shapes=1)
    assert len(measured) <= 3


def test_rows_fill_an_accelerator_as_far_as_the_update_and_the_memory_allow(fit, measured, monkeypatch):
    task = text_task([128] * 64)
    assert fit(task, np.inf, batch_size=64).rows_per_device == 1
    monkeypatch.setattr(occupancy, "useful_slots", lambda group: 4096)
    assert fit(task, np.inf, batch_size=64).rows_per_device == 8
    assert fit(task, np.inf, batch_size=8).rows_per_device == 2
    assert fit(task, 2500 * MIB, batch_size=64) == Plan("matmuls", 512, 4, max_shapes=1)
    assert fit(task, np.inf, batch_size=64, reproducible=True).rows_per_device == 1
    assert fit(task, np.inf, Plan("full", 256, 2), batch_size=64) == Plan("full", 256, 2)


def test_a_long_example_late_in_the_data_is_planned_for(fit, measured):
    task = text_task([20] * 16 + [2000], max_position_embeddings=2048)
    assert fit(task, 1000 * MIB).remat == "full"
    with pytest.raises(jl.InputError, match=r"needs 512\.\d MiB .* lower max_length \(the longest example has 2000"):
        fit(task, 300 * MIB)


def test_offloading_is_the_last_resort_and_needs_room_on_the_host(fit, measured, monkeypatch):
    task = text_task([20] * 16 + [2000], max_position_embeddings=2048)
    monkeypatch.setattr(CpuKernels, "can_offload", True)
    monkeypatch.setattr(memory, "host_limit", lambda: 100 * 2**30)
    assert fit(task, 1000 * MIB).remat == "full"
    with pytest.raises(jl.InputError, match='set remat="offload"'):
        fit(task, 300 * MIB, remat="full")
    with pytest.raises(jl.InputError, match=r"keeps 128\.0 GiB .* only 90\.0 GiB"):
        fit(task, 300 * MIB)
    monkeypatch.setattr(memory, "host_limit", lambda: 200 * 2**30)
    with pytest.raises(jl.InputError, match="set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=141 before"):
        fit(task, 300 * MIB)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "141")
    assert fit(task, 300 * MIB) == Plan("offload", 512, 1, max_shapes=1)


@pytest.mark.parametrize(
    ("capacity", "changes", "message"),
    [
        (1000, {}, 'weights and optimiser state alone .* quantize="nf4"'),
        (50 * MIB, {"remat": "matmuls"}, 'set remat="full"'),
        (50 * MIB, {"row_length": 512}, "lower row_length"),
        (200 * MIB, {"reproducible": True}, 'lower row_length, or set remat="full"'),
    ],
)
def test_what_the_user_chose_is_kept_and_the_error_names_what_to_change(fit, measured, capacity, changes, message):
    with pytest.raises(jl.InputError, match=message):
        fit(text_task([100] * 16), capacity, **changes)


def test_cpu_devices_share_the_memory_of_the_container(monkeypatch, tmp_path):
    (tmp_path / "limit").write_text(f"{64 * MIB}\n")
    (tmp_path / "none").write_text("max\n")
    monkeypatch.setattr(
        device_memory, "_CONTAINER_LIMITS", [tmp_path / "none", tmp_path / "limit", tmp_path / "absent"]
    )
    assert memory._capacity(Group.of(4)) == 16 * MIB


def test_a_plan_that_cannot_be_compiled_is_stepped_down(fit, monkeypatch):
    def compile_step(self, plan, batch):
        if plan.remat != "full":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return MIB

    monkeypatch.setattr(memory._Scratch, "_compile", compile_step)
    assert fit(text_task([100] * 16), 1000 * MIB).remat == "full"
    with pytest.raises(jl.InputError, match=r'more memory than it could be compiled with .* set remat="full"'):
        fit(text_task([100] * 16), 1000 * MIB, remat="matmuls")


def test_an_absurd_rank_is_refused_before_memory_is_taken():
    with pytest.raises(jl.InputError, match=r"r=10000000000.* Lower the rank"):
        jl.init_adapter(tiny_model(), jl.LoraConfig(r=10**10))


def test_a_resume_with_other_kernels_says_so(tmp_path, caplog):
    task, config = text_task([9] * 4), dataclasses.replace(CONFIG, out=tmp_path)
    jl.train(task.model, task.adapter, task.data, config)
    jl.train(task.model, task.adapter, task.data, dataclasses.replace(config, steps=2))
    assert "kernels" not in caplog.text
    jl.train(task.model.replace(kernels=Kernels()), task.adapter, task.data, dataclasses.replace(config, steps=3))
    assert "used the kernels cpu/portable and goes on with portable/portable" in caplog.text


@pytest.mark.parametrize("devices", [1, 2])
def test_the_update_that_is_compiled_ahead_is_the_one_that_runs(devices, caplog):
    task = text_task([10] * 4)
    config = jl.TrainConfig(devices=devices, epsilon=1.25e-8)  # A rule that no test has.
    trainer = jl.Trainer(task.model, task.adapter, config, objective="sft")
    update = next(trainer.updates(task.data))
    sums, _ = trainer.placed.sum_gradients(trainer.objective, trainer.learner, update.batches, seed=0)
    with jax.log_compiles():
        trainer.placed.apply(trainer.rule, trainer.learner, sums, None)
        assert "Finished XLA compilation" not in caplog.text
        jax.jit(lambda x: x + 1.25)(np.ones(3))
        assert "Finished XLA compilation" in caplog.text
