"""Adapters with the oddities that other trainers leave in them, against PEFT."""

import json

import numpy as np
import pytest

pytest.importorskip("peft")

import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxlora as jl
from tests import families
from tests.parity import reference

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 12))
forward = reference.quick_jit(lambda model, adapter: jl.forward(model, TOKENS, adapter=adapter))


def write(folder, family):
    return reference.write_reference(folder, family, **families.FAMILIES[family])


def assert_loads_as(tuned, folder):
    model = jl.load_model(folder / "base")
    adapter = jl.load_adapter(folder / "adapter", model)
    np.testing.assert_allclose(forward(model, adapter), reference.logits(tuned, TOKENS), atol=1e-4)
    jl.save_adapter(adapter, folder / "again")
    again = reference.load_reference(folder / "base", folder / "again")
    np.testing.assert_allclose(reference.logits(again, TOKENS), reference.logits(tuned, TOKENS), atol=1e-4)


@pytest.mark.parametrize("task", ["SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"])
def test_a_task_type_that_adds_no_head_is_a_language_model(tmp_path, task):
    tuned = reference.write_peft_adapter(write(tmp_path / "base", "llama"), tmp_path / "adapter", r=2)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_type": task}))
    assert_loads_as(tuned, tmp_path)


def test_keys_and_values_of_layers_that_share_them_are_passed_over(tmp_path):
    base, path = write(tmp_path / "base", "gemma4_text"), tmp_path / "adapter" / "adapter_model.safetensors"
    reference.write_peft_adapter(base, tmp_path / "adapter", r=2, target_modules=["q_proj", "k_proj", "v_proj"])
    tensors = load_file(path)
    unread = {
        key.replace(".0.", ".2."): torch.ones_like(x) for key, x in tensors.items() if ".0.self_attn.q" not in key
    }
    unread = {key: x for key, x in unread.items() if key not in tensors}
    assert len(unread) == 4
    save_file(tensors | unread, path)
    assert_loads_as(reference.load_reference(tmp_path / "base", tmp_path / "adapter"), tmp_path)


def test_patterns_for_the_text_model_alone_mean_the_same_modules_in_the_whole(tmp_path):
    whole = write(tmp_path / "base", "gemma3")
    text = transformers.Gemma3ForCausalLM(whole.config.text_config).eval()
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    tuned = reference.write_peft_adapter(
        text,
        tmp_path / "adapter",
        r=2,
        target_modules=r"model\.layers\.\d+\.(self_attn\.[qv]|mlp\.up)_proj",
        exclude_modules=r"model\.layers\.1\.mlp.*",
        rank_pattern={"model.layers.0.self_attn.q_proj": 3},
        alpha_pattern={r"^model\.layers\.1\..*": 20, "v_proj": 5},
    )
    assert_loads_as(tuned, tmp_path)
