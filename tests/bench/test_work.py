import json
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jaxlora as jl
from bench import __main__ as command
from bench import long, padding
from bench.harness import Job, Skip
from bench.lm import examples, generated, ours
from bench.lm import work as shared


def turn(role, content):
    return [{"role": role, "content": content}]


def chat(question, answer):
    return {"prompt": turn("user", question), "completion": turn("assistant", answer)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench") / "model"
    generated.write_model("random-tiny", folder)
    return str(folder)


@pytest.fixture
def job_for(tmp_path, model):
    def make(records):
        shared.write_records(tmp_path / "given.jsonl", records)
        return Job(data=tmp_path / "given.jsonl", model=model, quick=True, inputs=tmp_path, scratch=tmp_path, started=0)

    return make


def test_every_form_becomes_a_prompt_and_a_completion(job_for):
    records = [
        {"instruction": "how many", "input": "the box", "output": "two"},
        {"messages": turn("user", "how much") + turn("assistant", "ten")},
        chat("the day", "first") | {"id": 7},
    ]
    expected = [chat("how many\n\nthe box", "two"), chat("how much", "ten"), chat("the day", "first")]
    assert examples.source(job_for(records)) == expected


def test_an_unknown_form_is_refused_by_its_place(job_for):
    with pytest.raises(ValueError, match=r"given\.jsonl, record 2"):
        examples.source(job_for([chat("a", "b"), {"Q": "a"}]))


def test_examples_that_would_be_cut_are_passed_over(job_for):
    records = [chat("how many", "two"), chat("the " * 100, "two"), chat("how much", "ten"), chat("the day", "one")]
    job = job_for(records)
    work = examples.fill(job, shared.create(job, batch_size=2, max_length=64))
    assert shared.read_records(work.data) == [records[0], records[2]]
    assert shared.load(job) == work and 0 < work.labels < work.tokens <= 128


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"batch_size": 2}, "the data has 1"),
        ({"batch_size": 1, "objective": "dpo"}, "needs chosen and rejected"),
        ({"batch_size": 1, "system_tokens": 5}, "needs conversations"),
    ],
)
def test_data_that_does_not_suit_is_skipped_with_the_reason(job_for, options, reason):
    with pytest.raises(Skip, match=reason):
        examples.prepare(job_for([{"text": "the red car"}]), updates=1, **options)


def test_the_system_prompt_has_the_stated_length(job_for, model):
    job = job_for([chat("how many", "two")])
    examples.prepare(job, updates=1, batch_size=1, system_tokens=300)
    (record,) = shared.read_records(shared.load(job).data)
    assert [each["role"] for each in record["prompt"]] == ["system", "user"]
    assert len(jl.load_tokenizer(model).encode(record["prompt"][0]["content"], add_special_tokens=False)) == 300


def test_the_starting_adapter_covers_every_linear_layer(job_for):
    work = shared.create(job_for([]))
    model, adapter = ours.load(work)
    fresh = jl.init_adapter(model, jl.LoraConfig(r=shared.RANK, target_modules="all-linear"), seed=0)
    assert adapter.tensors().keys() == fresh.tensors().keys()
    assert work.adapter_weights == sum(tensor.size for tensor in fresh.tensors().values())
    norms = 5 * 32
    assert work.layer_weights + work.head_weights + norms == model.parameter_count()


def test_the_share_of_the_matmul_rate_counts_two_flop_a_weight_and_pass(tmp_path):
    sizes = {"layer_weights": 100, "head_weights": 50, "adapter_weights": 10}
    work = shared.Work(tmp_path, model="", dtype="float32", vocabulary=5, matmul_rate=5000, **sizes)
    flop = 4 * (10 * 100 + 4 * 50) + 6 * 10 * 10
    assert work.throughput(tokens=10, labels=4, seconds=2) == {"tokens/s": 5, "matmul %": 100 * flop / 2 / 5000}


def test_padding_to_the_longest(job_for):
    job = job_for([{"text": "the" + " red" * count} for count in (2, 12)])
    padding.prepare(job)
    short, longer = sorted(len(example.tokens[0]) for example in (padding.load(job)[index] for index in (0, 1)))
    assert longer - short == 10
    assert padding.padded(job)["padding %"] == pytest.approx(100 * 10 / (2 * longer))


def test_compiling_is_counted_once():
    counter, start = ours.Compiling(), time.time()
    inner = jax.jit(lambda x: x * np.random.default_rng().random())
    outer = jax.jit(lambda x: inner(x) + 1)
    for _ in range(2):
        outer(np.ones(3, np.float32))
    assert counter.programs == 1
    assert 0 < counter.seconds <= time.time() - start


def test_growth_shows_memory_that_is_not_linear():
    lines = long.growth({f"jaxlora-{length}": {"host GB": (length / 2048) ** 2} for length in long.LENGTHS})
    assert ["1.46 MB" in lines[0], "2.93 MB" in lines[1]] == [True, True]


def test_the_gpu_preset_imports_none_of_the_packages_that_a_bare_gpu_machine_lacks(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2]}')
    script = (
        "import sys; sys.modules |= dict.fromkeys(['chardet', 'lazy_loader', 'trl', 'datasets', 'matplotlib']);"
        "import bench.gpu, jaxlora as jl, tests.test_accelerator, tests.test_accelerator_families;"
        "[getattr(jl, name) for name in jl.__all__];"
        "jl.load_data(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "data.jsonl"], check=True)


def test_the_gpu_preset_runs_at_a_tiny_shape_and_agrees_with_peft(tmp_path):
    assert (
        command.main(["gpu", "--quick", "--only", "jaxlora-uneven-1b,peft-defaults-uneven-1b", "--out", str(tmp_path)])
        == 0
    )
    result = json.loads((tmp_path / "gpu.json").read_text())
    assert result["contestants"]["jaxlora-uneven-1b"]["summary"]["tokens/s"]["median"] > 0
    if reason := result["contestants"]["peft-defaults-uneven-1b"].get("skipped"):
        pytest.skip(reason)
    assert [check["agrees"] for check in result["agreement"]] == [True]
