"""A run's programs and its plan, compiled for cards that are not there. `make test-compiled` runs these."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.core.learning import Learning
from jaxlora.data.arrays import ArrayLoader, ArraySource
from jaxlora.kernels.gpu.cards import CARDS, compiling_offline, described_devices
from jaxlora.lora.adapter import outline_adapter
from jaxlora.models.loading import outline_model
from jaxlora.objectives import Loss
from jaxlora.parallel.group import OutlineGroup
from jaxlora.planning import memory
from tests.compiles import watching_compiles
from tests.objectives.packed import pairs

pytestmark = pytest.mark.compiled

OPTION = "xla_gpu_deterministic_ops"
CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
CONFIG |= {"vocab_size": 1000, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}
LORA = jl.LoraConfig(r=8, target_modules=["v_proj"])


@pytest.fixture(autouse=True)
def uncached():
    with compiling_offline():
        yield


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


class DryGroup(OutlineGroup):
    """It compiles what it is asked to run, and gives shapes for results and zeros for what is fetched."""

    def run(self, function, *args, threaded=False, **settings):
        lowered = self.trace(function, *args, **settings).lower()
        lowered.compile()
        return self.outline(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), lowered.out_info))

    def fetch(self, tree, device=None):
        return jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), tree)

    def fetch_all(self, tree):
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tree)


def outlined(group, model, adapter, objective, **settings):
    """A trainer on cards that are not there."""
    trainer = jl.Trainer.__new__(jl.Trainer)
    Learning.__init__(trainer, model, adapter, jl.TrainConfig(batch_size=2, **settings), group, objective, None)
    trainer.learner = group.outline(jax.eval_shape(trainer.rule.start, adapter))
    assert trainer.placed  # Placing asks the compiler once which options it knows.
    return trainer


def options_of_a_run(group, model, adapter, objective, data, **settings):
    """The compiler's options for each program of an update and an evaluation."""
    trainer = outlined(group, model, adapter, objective, **settings)
    with watching_compiles() as programs:
        update = next(trainer.updates(data))
        trainer.step(update)
        trainer.losses(update, trainer.objective, trainer.reference_table(trainer.objective))
    return [options for _, _, options in programs]


def looked_up(model, adapter, batch, key):
    """Its gradient is a scatter, which by default adds in whatever order the threads come."""
    return Loss(jnp.sum(adapter["table"][batch] * model), len(batch))


OWN = np.ones(64, np.float32), {"table": np.ones((500, 64), np.float32)}, looked_up, np.zeros((2, 32), np.int32)


def test_every_program_of_a_float16_run_on_two_cards_is_deterministic(tmp_path):
    group = DryGroup(described_devices("t4", 2))
    model = outline_model(write_config(tmp_path), group.devices[0], dtype=None, quantize=None, revision=None)
    found = options_of_a_run(group, model, outline_adapter(model, LORA), "dpo", jl.load_data(pairs(count=2)))
    # Reference values, gradients, no sums, accumulating, the exchange, the loss scale, the optimiser and the losses.
    assert model.dtype == np.float16 and [each.get(OPTION) for each in found] == [True] * 8


@pytest.mark.parametrize("reproducible", [False, True])
def test_so_is_every_program_for_your_own_model(reproducible):
    found = options_of_a_run(DryGroup(described_devices("h100", 2)), *OWN, reproducible=reproducible)
    assert len(found) == 6 - reproducible and all(each == {OPTION: True} for each in found)


def test_the_option_changes_how_a_scatter_is_compiled(monkeypatch):
    group, (model, adapter, objective, data) = OutlineGroup(described_devices("h100", 1)), OWN
    (batch,) = (
        ArrayLoader(ArraySource.of(data), batch_size=2, block=2, devices=1, seed=0, shuffle=False).update(0).batches
    )

    def sorts():
        trainer = outlined(group, model, adapter, objective)
        text = trainer.placed.compile_step(trainer.objective, trainer.learner, batch).as_text()
        return re.search(r' sort\(|custom_call_target="[^"]*[sS]ort', text)

    assert sorts()
    monkeypatch.setattr("jaxlora.core.programs.determinism", lambda model, device: ())
    assert not sorts()


@pytest.mark.parametrize("card", ["rtx4090", "b200"])
def test_newer_cards_are_known_by_name(tmp_path, card):
    plan = jl.plan(write_config(tmp_path), config=jl.TrainConfig(batch_size=1), length=128, gpu=card, lora=LORA)
    assert (plan.fits, plan.device, plan.dtype, plan.attention) == (True, CARDS[card].name, "bfloat16", "cudnn")
    assert 0.85 < plan.available_bytes / CARDS[card].memory < 0.92


def test_the_plan_counts_cudnns_workspace_which_determinism_makes_large(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "working_bytes", lambda program: 0)
    config = jl.TrainConfig(batch_size=2, devices=2)
    with watching_compiles() as programs:
        exact, fast = (
            jl.plan(write_config(tmp_path), config=config, length=4096, gpu="h100", deterministic=each, lora=LORA)
            for each in (True, False)
        )
    scores = CONFIG["num_attention_heads"] * 4096**2 * 2
    assert exact.device_bytes - fast.device_bytes == scores
    assert [options.get(OPTION) for _, text, options in programs if "fmha" in text] == [True, None]


def test_a_long_example_on_a_small_card_is_offloaded_and_only_the_cards_share_counts(tmp_path):
    layers, length = 64, 4096
    folder, config = write_config(tmp_path, num_hidden_layers=layers), jl.TrainConfig(batch_size=1)
    full = jl.plan(folder, config=dataclasses.replace(config, remat="full"), length=length, gpu="l4", lora=LORA)
    (tmp_path / "card.txtpb").write_text(CARDS["l4"]._replace(memory=full.device_bytes).description())
    lean = jl.plan(folder, config=config, length=length, gpu=tmp_path / "card.txtpb", lora=LORA)
    inputs = layers * length * CONFIG["hidden_size"] * 2
    assert (lean.fits, lean.remat, full.host_bytes) == (True, "offload", 0)
    assert lean.host_bytes == pytest.approx(inputs, rel=0.1) and lean.device_bytes < full.device_bytes - 0.7 * inputs
