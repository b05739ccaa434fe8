"""Cached decoding, generation and embedding against transformers and PEFT."""

import numpy as np
import pytest

pytest.importorskip("peft")

import torch
import transformers

import jaxlora as jl
from jaxlora.inference.sampling import filtered, sampling
from tests.hub import SMOL, served_commit
from tests.inference.talker import chat, talker
from tests.parity import reference
from tests.tiny import trained_adapter


def greedy_text(model, tokenizer, prompt, count):
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**inputs, do_sample=False, max_new_tokens=count, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def assert_same_greedy_text(source, model, adapter, folder, prompts, count, revision=None):
    jl.save_adapter(adapter, folder)
    theirs, tokenizer = reference.load_reference(source, folder), transformers.AutoTokenizer.from_pretrained(source)
    expected = [greedy_text(theirs, tokenizer, prompt, count) for prompt in prompts]
    assert all(expected) and len(set(expected)) == len(prompts)
    ours = jl.load_tokenizer(source, revision=revision)
    assert jl.generate(model, ours, prompts, adapter=adapter, max_new_tokens=count) == expected


def test_greedy_text_matches(tmp_path):
    t = talker()
    prompts = ["a", "a longer prompt", chat("hi"), chat("one", "two", "three")]
    assert_same_greedy_text(t.folder, t.model, t.adapter, tmp_path, prompts, 40)


@pytest.mark.hub
def test_greedy_text_matches_on_smollm2(tmp_path):
    commit, prompts = served_commit(SMOL), ["The capital of France is", chat("Name a fruit.")]
    model = jl.load_model(SMOL, revision=commit)
    adapter = trained_adapter(model, target_modules=["q_proj", "v_proj"])
    assert_same_greedy_text(SMOL, model, adapter, tmp_path, prompts, 12, commit)


def test_sampling_keeps_the_tokens_that_transformers_keeps():
    logits = np.random.default_rng(0).normal(0, 3, (50, 200)).astype(np.float32)
    warpers = transformers.TemperatureLogitsWarper(1.7), transformers.TopKLogitsWarper(20)
    expected = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(0.8)])(
        None, torch.tensor(logits)
    )
    ours = torch.tensor(np.asarray(filtered(logits, sampling(1.7, 20, 0.8))))
    np.testing.assert_allclose(ours.softmax(-1), expected.softmax(-1), rtol=1e-4)


def test_embeddings_are_the_mean_of_the_last_hidden_states():
    t = talker()
    theirs, rows = reference.load_reference(t.folder).model, [[5, 6, 7, 8], [5, 6, 9], [200]]
    expected = [theirs(torch.tensor([row])).last_hidden_state[0].mean(0).detach() for row in rows]
    np.testing.assert_allclose(jl.embed(t.model, None, rows), np.stack(expected), atol=1e-5)
