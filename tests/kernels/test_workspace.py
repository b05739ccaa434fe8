"""Steps that hand their activations' memory on, which tiny models do only when told to."""

import gc

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.core import programs as core
from jaxlora.data import Loader
from jaxlora.kernels.cpu import workspace
from jaxlora.objectives import SFT
from jaxlora.planning.memory import working_bytes
from tests import tiny
from tests.compiles import counting_compiles
from tests.training import toy

pytestmark = pytest.mark.filterwarnings("error:Some donated buffers")


@pytest.fixture
def rooms(monkeypatch):
    """Every room that a step was given."""
    take, taken = workspace.Workspace.take, []

    def spy(self, shapes):
        taken.append(room := take(self, shapes))
        return room

    monkeypatch.setattr(workspace.Workspace, "take", spy)
    return taken


def train(**options):
    model = tiny.tiny_model()
    adapter = tiny.trained_adapter(model, target_modules=tiny.ATTENTION)
    options |= {"objective": "sft", "steps": 2, "batch_size": 3, "row_length": 16, "learning_rate": 2e-4}
    return toy.train(model=model, adapter=adapter, data=toy.text([1, 9, 5, 3, 2]), **options)


def test_the_step_overwrites_its_room_and_learns_the_same(monkeypatch, rooms):
    expected = train()
    assert not any(rooms)
    rooms.clear()
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    run = train()
    assert rooms and all(rooms) and all(array.is_deleted() for room in rooms for array in room)
    toy.assert_close((run.adapter, toy.column(run)), (expected.adapter, toy.column(expected)))


@pytest.mark.optimised
def test_reproducible_bits_do_not_depend_on_the_devices(monkeypatch, rooms):
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    assert toy.bits(train(reproducible=True).adapter) == toy.bits(train(reproducible=True, devices=2).adapter)
    assert rooms and all(rooms)


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_fresh_room_a_used_one_and_the_memory_plan_share_one_program(monkeypatch, rooms, reproducible):
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    train(reproducible=reproducible)
    real = core.gradients
    monkeypatch.setattr(core, "gradients", lambda *args: real(*args))  # The only program not yet compiled.
    with counting_compiles() as programs:
        train(reproducible=reproducible)
    assert len(programs) == 1 and len(rooms) > 2


def test_a_run_frees_its_room_as_it_ends(monkeypatch):
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    gc.collect()
    gc.disable()
    try:
        train()
        assert not [each for each in gc.get_objects() if type(each) is workspace.Workspace and each._spare]
    finally:
        gc.enable()


def test_the_memory_plan_counts_the_room(monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=12)
    trainer = jl.Trainer(model, tiny.trained_adapter(model, target_modules=["v_proj"]), jl.TrainConfig(devices=1))
    batch = Loader(toy.text([9] * 9), batch_size=9).update(0).batches[0]
    without = working_bytes(trainer.placed.compile_step(SFT(), trainer.learner, batch))
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    assert working_bytes(trainer.placed.compile_step(SFT(), trainer.learner, batch)) == pytest.approx(without, rel=0.2)


def test_a_program_for_several_devices_takes_no_room(monkeypatch, rooms):
    monkeypatch.setattr(workspace, "LEAST_STATES", 0)
    train(devices=2)
    assert rooms and not any(rooms)


def test_a_room_is_used_again_or_makes_way():
    spare = workspace.Workspace(lambda shapes: workspace.zeros(shapes, None))
    short, long = ((jax.ShapeDtypeStruct((n,), np.float32),) for n in (3, 5))
    spare.give_back(short, room := spare.take(short))
    assert spare.take(short) is room
    spare.give_back(short, room)
    assert spare.take(long)[0].shape == (5,)
    assert spare.take(short) is not room
