"""`plan` for this machine's devices, and the rows that an accelerator gets."""

import json
import re

import jax
import numpy as np
import pytest

import jaxlora as jl
from bench.lm import generated
from jaxlora.cli import main
from jaxlora.core.programs import PlacedModel
from jaxlora.data import Loader
from jaxlora.data.source import TextSource
from jaxlora.kernels.gpu import GpuKernels, cards
from jaxlora.models.loading import outline_model
from jaxlora.parallel.group import Group
from jaxlora.planning import choices, memory, occupancy
from tests.compiles import counting_compiles
from tests.objectives.packed import pairs
from tests.tiny import CONFIG, tiny_model, write_model

LORA = jl.LoraConfig(r=4, target_modules=["q_proj"], use_dora=True)


def uneven(count, low, high, prefix=()):
    random = np.random.default_rng(0)
    lengths = random.integers(low, high, count)
    return jl.load_data(
        [{"input_ids": [*prefix, *random.integers(0, 96, n).tolist()]} for n in lengths], max_length=None
    )


def test_a_second_run_on_other_data_of_like_size_compiles_nothing():
    model = tiny_model()
    adapter = jl.init_adapter(model)
    jl.train(model, adapter, uneven(40, 100, 330), jl.TrainConfig(devices=1))
    with counting_compiles() as compiles:
        jl.train(model, adapter, uneven(56, 60, 400), jl.TrainConfig(devices=1, learning_rate=1e-3))
    assert not compiles


def instructions(text):
    """A compiled program, less the names and the lines of source that it came from."""
    return re.findall(r" = (\S+ [\w-]+)\(", text)


@pytest.mark.parametrize(("objective", "quantize", "devices"), [("sft", "nf4", 2), ("reward", None, 1)])
def test_it_compiles_the_step_that_train_runs_without_reading_weights(
    tmp_path, monkeypatch, objective, quantize, devices
):
    model = jl.load_model(write_model(tmp_path), quantize=quantize)
    (tmp_path / "model.safetensors").unlink()
    data = uneven(4, 9, 12) if objective == "sft" else jl.load_data(pairs(count=2))
    config = jl.TrainConfig(steps=1, devices=devices, progress=False)
    plan = jl.plan(tmp_path, data, config, lora=LORA, objective=objective, quantize=quantize)

    programs, compile_step = [], PlacedModel.compile_step
    monkeypatch.setattr(PlacedModel, "compile_step", lambda *args: programs.append(compile_step(*args)) or programs[-1])
    jl.train(model, jl.init_adapter(model, LORA), data, config, objective=objective)
    assert plan.fits and plan.device_bytes > plan.weight_bytes + memory.working_bytes(programs[0])
    assert instructions(plan.hlo) == instructions(programs[0].as_text())


def test_the_command_prints_json_and_saves_the_step(tmp_path, capsys):
    flags = ["--model", str(write_model(tmp_path)), "--length", "20", "--devices", "1", "--targets", "v_proj", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["plan", *flags, "--remat", "full", "--save-hlo", str(tmp_path / "step.txt")])
    found = json.loads(capsys.readouterr().out)
    assert (found["fits"], found["remat"], found["attention"], found["dtype"]) == (True, "full", "portable", "float32")
    assert (tmp_path / "step.txt").read_text().startswith("HloModule")


def test_the_cache_that_metrics_generate_with_is_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory._Scratch, "_compile", lambda *_: 0)
    generated.write_model("random-tiny", folder := tmp_path / "model")
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, generated.records(4, scale=0.1))))

    def planned(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", "--model", str(folder), "--data", str(data), "--devices", "1", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    plain, answering = planned(), planned("--metric", "exact_match", "--eval-max-new-tokens", "65536")
    cache = 4 * 65536 * 2 * 2 * 16 * 4  # Answers, tokens, layers, keys and values, their width, and bytes.
    assert answering["fits"] and cache < answering["device_bytes"] - plain["device_bytes"] < 1.05 * cache

    monkeypatch.setattr(memory, "_capacity", lambda group: cache)
    model, examples = jl.load_model(folder), jl.load_data(data, jl.load_tokenizer(folder))
    config = jl.TrainConfig(devices=1, eval_max_new_tokens=65536)
    assert "lower eval_max_new_tokens" in jl.plan(folder, examples, config, metrics=["stop_rate"]).advice
    with pytest.raises(jl.InputError, match=r"answers for the metrics needs .* lower eval_max_new_tokens"):
        jl.train(model, jl.init_adapter(model), examples, config, eval_data=examples, metrics=["stop_rate"])


def test_by_default_experts_share_the_adapters_rank(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory._Scratch, "_compile", lambda *_: 0)
    write_model(tmp_path, model_type="qwen3_moe", num_experts=8, num_experts_per_tok=4, moe_intermediate_size=16)

    def command(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", "--model", str(tmp_path), "--length", "20", "--json", *flags])
        return json.loads(capsys.readouterr().out)["device_bytes"]

    assert jl.plan(tmp_path, length=20).device_bytes == command() < command("--targets", "all-linear")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either data or a length"),
        ({"length": 10**9}, "length is 1000000000"),
        ({"length": 8, "gpu": "h10"}, "choose one of t4, l4, rtx4090, a100, h100, b200"),
        ({"length": 8, "gpu": __file__}, "has no device_memory_size"),
        ({"length": 8, "gpu": "h100"}, r"pip install '\.\[cuda13\]'"),
        ({"data": uneven(2, 5, 6), "objective": "dpo"}, "chosen and rejected"),
    ],
)
def test_bad_requests_name_the_fix(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(cards, "_PLUGINS", ())
    with pytest.raises(jl.InputError, match=message):
        jl.plan(write_model(tmp_path), **options)


@pytest.mark.parametrize(("batch_size", "devices", "rows"), [(64, 8, 1), (128, 8, 2), (64, 1, 4)])
def test_two_row_lengths_fill_nine_slots_in_ten(batch_size, devices, rows):
    data = uneven(1024, 100, 300, prefix=range(25))
    loader = Loader(data, batch_size=batch_size, layout=jl.Layout(2048, rows, devices, max_shapes=2))
    updates = [loader.update(step) for step in range(loader.steps_per_epoch)]
    assert len(loader.row_lengths) <= 2
    assert sum(each.padding for each in updates) < 0.1 * sum(each.slots for each in updates)
    assert sum(int(batch.label_weight.sum()) for each in updates for batch in each.batches) == data.n_tokens - len(data)


@pytest.mark.parametrize("seed", range(6))
def test_with_few_shapes_every_example_still_has_a_row(seed):
    random = np.random.default_rng(seed)
    data = uneven(20, 2, random.choice([10, 300, 3000]), prefix=range(random.choice([0, 90])))
    layout = jl.Layout(int(random.choice([16, 100, 512])), 1, int(random.integers(1, 5)), max_shapes=1 + seed % 2)
    loader = Loader(data, batch_size=7, layout=layout)
    assert len(loader.row_lengths) <= 2 * layout.max_shapes
    batches = [batch for step in range(loader.steps_per_epoch) for batch in loader.update(step).batches]
    assert sorted(n for batch in batches for n in batch.sequence_id.ravel() if n >= 0) == list(range(20))


def test_a_run_that_leaves_accelerators_empty_is_told_a_batch_size_that_fills_them(monkeypatch):
    for module in (choices, occupancy):
        monkeypatch.setattr(module, "kernels_for", lambda device: GpuKernels)
    source = TextSource(uneven(1024, 100, 300))

    def advice(batch_size):
        work = choices.Work(None, None, source, jl.TrainConfig(batch_size=batch_size), Group.of(8))
        return occupancy.larger_batch_advice(work, occupancy.filled(work.first_plan(), work))

    assert advice(int(re.search(r"batch_size=(\d+) would fill", advice(8))[1])) is None


@pytest.mark.parametrize(("width", "rows"), [(4096, 1), (512, 3)])
def test_a_wide_model_takes_fewer_rows_at_a_time_to_leave_fewer_slots_empty(monkeypatch, tmp_path, width, rows):
    for module in (choices, occupancy):
        monkeypatch.setattr(module, "kernels_for", lambda device: GpuKernels)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": width, "intermediate_size": 4 * width}))
    model = outline_model(tmp_path, jax.devices()[0], dtype=None, quantize=None, revision=None)
    lengths = np.clip(340 * np.random.default_rng(0).lognormal(0, 0.6, 512), 4, 2040).astype(int)
    data = jl.load_data([{"input_ids": [n] * length} for n, length in enumerate(lengths)], max_length=None)
    work = choices.Work(model, None, TextSource(data), jl.TrainConfig(batch_size=8), Group.of(1))
    plan = occupancy.filled(work.first_plan(), work)
    assert plan.rows_per_device == rows
    assert (occupancy.occupancy(work, plan)[0] > 0.85) == (rows == 1)


@pytest.mark.parametrize(("longest", "lengths"), [(500, (512,)), (600, (640,)), (760, (768,)), (800, (512, 896))])
def test_a_short_runs_one_length_grows_a_little_to_take_its_longest_example(longest, lengths):
    data = jl.load_data([{"input_ids": [n] * length} for n, length in enumerate((100,) * 31 + (longest,))])
    assert Loader(data, batch_size=8, layout=jl.Layout(512, max_shapes=1)).row_lengths == lengths
