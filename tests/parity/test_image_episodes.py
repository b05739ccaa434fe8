"""Episodes whose prompts have images. The model needs torch to write."""

import numpy as np
import pytest

pytest.importorskip("peft")

import jaxlora as jl
from tests.parity.test_image_runs import PICTURES, config, folder, model, tiles_run, tokenizer  # noqa: F401
from tests.tiny import trained_adapter


def test_an_environment_plays_on_prompts_with_images(model, tokenizer):  # noqa: F811
    class Asker:
        def reset(self, **record):
            return " Why?"

    asked = [{"image": each, "prompt": [{"role": "user", "content": "?"}]} for each in PICTURES]
    trainer = jl.Trainer(model, trained_adapter(model), config())
    update = next(trainer.updates(jl.load_data(asked, tokenizer, objective="grpo")))
    rollout = trainer.sample(update, generations=2, max_new_tokens=4, environment=Asker)
    trained = trainer.logprobs(trainer.pack(rollout))
    for row, (index, (first, _)) in enumerate(zip(rollout.indices, rollout, strict=True)):
        prompt = tokenizer.encode_prompt({"image": PICTURES[index], "prompt": [{"role": "user", "content": "? Why?"}]})
        assert first.tokens[~first.sampled].tolist() == list(prompt)
        np.testing.assert_allclose(trained[2 * row], first.logprobs, atol=1e-4)
