"""Each kind of layer on a GPU, against the CPU, which tests/parity holds to transformers. Run `pytest -m gpu`."""

import os

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.models.random_model import write_random_model
from jaxlora.objectives import SFT
from tests.families import FAMILIES, WINDOW
from tests.objectives.packed import assert_close, measure
from tests.tiny import CONFIG, trained_adapter

pytestmark = pytest.mark.gpu

ONE, OTHER = np.random.default_rng(0).integers(3, 96, (2, 36)).tolist()
TEXTS = [{"input_ids": tokens} for tokens in (ONE, ONE[:7] + OTHER[:10], OTHER[2:14])]
# ALL_FAMILIES=1 in the environment makes the tests take them all.
KINDS = FAMILIES if os.environ.get("ALL_FAMILIES") else ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "lfm2"]


def results(folder, dtype):
    """The loss and the gradient of a row with a shared prefix, and the logits of tokens that follow from a cache."""
    model = jl.load_model(folder, dtype=dtype)
    adapter = trained_adapter(model)
    loss, gradient, _ = measure(SFT(), model, adapter, TEXTS)
    logits, cache = jl.prefill(model, [ONE[:10], OTHER[:20]], adapter=adapter, capacity=48)
    for token in ONE[: 2 * WINDOW]:
        logits, cache = jl.decode_step(cache, [token, token])
    return loss, gradient, np.asarray(logits)


@pytest.mark.parametrize("family", KINDS)
def test_gpu_training_and_decoding_match_the_cpu(tmp_path, family):
    sizes = {} if "text_config" in FAMILIES[family] else CONFIG
    write_random_model(tmp_path, sizes | FAMILIES[family] | {"model_type": family})
    with jax.default_device(jax.devices("cpu")[0]):
        expected_loss, expected_gradient, expected_logits = results(tmp_path, "float32")

    loss, gradient, logits = results(tmp_path, "float32")
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(gradient, expected_gradient, 1e-3)
    np.testing.assert_allclose(logits, expected_logits, atol=2e-4)

    # In bfloat16 a router may choose another expert, so only the whole is compared.
    loss, gradient, logits = results(tmp_path, "bfloat16")
    assert loss == pytest.approx(expected_loss, rel=0.01)
    found, expected = (np.concatenate([x.ravel() for x in each.values()]) for each in (gradient, expected_gradient))
    assert np.corrcoef(found, expected)[0, 1] > 0.95
    assert np.corrcoef(logits.ravel(), expected_logits.ravel())[0, 1] > 0.95
