"""The load-balancing loss against transformers'."""

import functools
import json

import jax
import numpy as np
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.objectives import DPO, KTO, SFT
from tests import families
from tests.objectives import packed
from tests.parity import reference
from tests.tiny import tiny_model

ONE, OTHER = np.random.default_rng(0).integers(0, 96, (2, 20)).tolist()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = reference.write_reference(folder, family, **families.FAMILIES[family], router_aux_loss_coef=3.0)
        targets = {
            "target_modules": ["v_proj"],
            "target_parameters": ["router.weight" if family == "gpt_oss" else "gate.weight"],
        }
        tuned = reference.write_peft_adapter(theirs, folder / "adapter", r=2, **targets)
        config = json.loads((folder / "config.json").read_text()) | {"output_router_logits": True}
        (folder / "config.json").write_text(json.dumps(config))
        return tuned, (model := jl.load_model(folder)), jl.load_adapter(folder / "adapter", model)

    return write


def run(tuned, tokens):
    ids = torch.tensor([tokens])
    return tuned(input_ids=ids, labels=ids, output_router_logits=True, use_cache=False)


def mean_aux_loss(tuned, sequences, weights):
    return np.average([run(tuned, tokens).aux_loss.item() for tokens in sequences], weights=weights)


@pytest.mark.parametrize(("family", "in_chunks"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_a_config_that_asks_for_it_gives_each_packed_sequence_the_loss_of_transformers(written, family, in_chunks):
    tuned, model, adapter = written(family)
    model = model.replace(kernels=GpuKernels(mlp_chunk=24), remat="offload") if in_chunks else model
    sequences = [ONE, ONE[:7] + OTHER[:9], OTHER[2:16]]
    loss, gradients = reference.loss_and_gradients(adapter, model, reference.forest(sequences, [1, 1, 1], 64))
    expected = sum(run(tuned, tokens).loss * (len(tokens) - 1) for tokens in sequences)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert loss > 2 * reference.summed_loss(tuned, sequences).item()
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, expected))


def means(objective, model, adapter, records, /, **options):
    data = jl.load_data(records, None, **options)
    batches = next(jl.batches(data, batch_size=len(data), layout=packed.LAYOUT, workers=0)).batches

    @reference.quick_jit
    def sums(batch):
        batch = batch.replace(reference=np.zeros(batch.sequence_id.shape), extras={"kl": 0.0, **batch.extras})
        return [each(model, adapter, batch, None) for each in (objective(), objective(router_aux_loss_coef=0))]

    on, off = jax.tree.map(lambda *each: sum(each), *jax.device_get(list(map(sums, batches))))
    assert "aux_loss" not in off.metrics
    assert on.total - off.total == pytest.approx(3 * on.metrics["aux_loss"], rel=1e-5)
    return on.metrics["aux_loss"] / on.weight


def test_sft_weighs_by_labels_the_tokens_that_it_reads(written):
    tuned, model, adapter = written("qwen3_moe")
    sequences = [ONE, ONE[:7] + OTHER[:3], OTHER]
    found = means(SFT, model, adapter, [{"input_ids": tokens} for tokens in sequences])
    assert found == pytest.approx(mean_aux_loss(tuned, [each[:-1] for each in sequences], [19, 9, 19]), rel=1e-5)


def test_dpo_and_kto_weigh_all_answers_alike(written):
    (tuned, model, adapter), pairs = written("qwen3_moe"), packed.pairs(count=4)
    sequences = [pair["prompt_ids"] + pair[side] for pair in pairs for side in ("chosen_ids", "rejected_ids")]
    expected = pytest.approx(mean_aux_loss(tuned, sequences, None), rel=1e-5)
    assert means(DPO, model, adapter, pairs) == expected
    assert means(KTO, model, adapter, pairs, objective="kto") == expected


def test_grpo_weighs_by_the_tokens_of_the_answers(written):
    (tuned, model, adapter), seen = written("qwen3_moe"), []

    def reward(completion_ids):
        seen.extend(completion_ids)
        return [*range(len(completion_ids))]

    data = jl.load_data([{"input_ids": ONE[:5]}], None, objective="grpo")
    objective = jl.objectives.GRPO(reward=reward, generations=2, max_new_tokens=3)
    (step,) = jl.train(
        model, adapter, data, jl.TrainConfig(steps=1, batch_size=1, progress=False), objective=objective
    ).history
    expected = mean_aux_loss(tuned, [ONE[:5] + answer[:-1] for answer in seen], list(map(len, seen)))
    assert step["aux_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_model_without_such_a_router_refuses_it():
    with pytest.raises(jl.InputError, match=r"router_aux_loss_coef is .*, but this llama model has no router"):
        jl.evaluate(tiny_model(), jl.load_data([{"input_ids": ONE}], None), objective=SFT(router_aux_loss_coef=0.1))
