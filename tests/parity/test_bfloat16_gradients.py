"""Adapter gradients in bfloat16, on packed rows, against PEFT's in float32 one example at a time.

The yardstick is how far PEFT's own gradients move when transformers computes in bfloat16.
"""

import numpy as np
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.objectives import SFT
from tests import families
from tests.objectives.packed import measure
from tests.parity import reference

ONE, OTHER = np.random.default_rng(0).integers(3, 96, (2, 45)).tolist()  # Longer than a chunk of the delta rule.
SEQUENCES = [ONE, ONE[:7] + OTHER[:30], ONE[:36] + OTHER[10:18], ONE[:3] + OTHER[5:13], OTHER[2:16]]
TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "attention": ("qwen3", {}),
    "short convolution": ("lfm2", TWO_LAYERS | {"full_attn_idxs": [1]}),
    "gated delta rule": ("qwen3_5_text", TWO_LAYERS | {"layer_types": ["linear_attention", families.FULL]}),
    "experts": ("qwen3_moe", {}),
}


def peft_gradients(folder, dtype):
    """Of the mean loss. As in training with transformers, the adapter and the loss stay in float32."""
    tuned = reference.load_reference(folder / "base", experts_implementation="eager")
    for tensor in tuned.parameters():  # RoPE's frequencies are buffers, which loading in bfloat16 does not round.
        tensor.data = tensor.data.to(dtype)
    tuned.lm_head.register_forward_hook(lambda module, inputs, logits: logits.float())
    tuned = reference.peft.PeftModel.from_pretrained(tuned, folder / "adapter", is_trainable=True).eval()
    labels = sum(len(tokens) - 1 for tokens in SEQUENCES)
    return reference.gradients(tuned, reference.summed_loss(tuned, SEQUENCES) / labels)


def errors(found, exact):
    """Each tensor's distance from the exact one, as a share of that one's length."""
    assert sorted(found) == sorted(exact)
    return np.array([np.linalg.norm(found[name] - each) / np.linalg.norm(each) for name, each in exact.items()])


@pytest.mark.optimised
@pytest.mark.parametrize("kind", MODELS)
def test_bfloat16_gradients_are_as_close_to_float32_as_pefts_are(tmp_path, kind):
    family, config = MODELS[kind]
    base = reference.write_reference(tmp_path / "whole", family, **families.FAMILIES[family] | config)
    reference.write_peft_adapter(base, tmp_path / "adapter", r=4, lora_alpha=6, target_modules="all-linear")
    base.bfloat16().save_pretrained(tmp_path / "base")  # All then read the same weights, and only arithmetic differs.
    exact = peft_gradients(tmp_path, torch.float32)
    theirs = errors(peft_gradients(tmp_path, torch.bfloat16), exact)

    model = jl.load_model(tmp_path / "base", dtype="bfloat16")
    adapter, records = jl.load_adapter(tmp_path / "adapter", model), [{"input_ids": each} for each in SEQUENCES]
    for kernels in (model.kernels, GpuKernels()):
        _, found, _ = measure(SFT(), model.replace(kernels=kernels), adapter, records, layout=jl.Layout(row_length=128))
        ours = errors(found, exact)
        # Which tensor rounding hits hardest is chance, so each is measured against PEFT's worst.
        assert ours.max() < 2 * theirs.max(), list(exact)[ours.argmax()]
        assert theirs.mean() / 10 < ours.mean() < 1.5 * theirs.mean()  # Far less, and it was not in bfloat16.
