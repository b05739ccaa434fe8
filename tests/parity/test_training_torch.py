"""Whole updates against PEFT and torch's AdamW, on a tiny model and on a real one."""

import codecs
import importlib

import numpy as np
import optax
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.objectives import SFT
from tests.core.notebook import own
from tests.hub import SMOL, served_commit
from tests.objectives.packed import assert_close, measure, tokens
from tests.parity import reference
from tests.tiny import trained_adapter


def as_records(sequences, firsts):
    return [{"input_ids": ids, "labels": [-100] * n + ids[n:]} for ids, n in zip(sequences, firsts, strict=True)]


def mean_loss(peer, sequences, firsts):
    return reference.summed_loss(peer, sequences, firsts) / (sum(map(len, sequences)) - sum(firsts))


def test_twenty_adamw_updates(tmp_path):
    reference.write_reference(tmp_path / "base")
    model = jl.load_model(tmp_path / "base")
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    jl.save_adapter(adapter, tmp_path / "start")
    random = np.random.default_rng(0)
    sequences = [[5, 6, 7, *tokens(random, 4, 25)] for _ in range(20)]
    firsts = random.integers(1, 6, 20).tolist()

    settings = {"learning_rate": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "schedule": "cosine", "warmup": 3}
    config = jl.TrainConfig(steps=20, batch_size=4, shuffle=False, devices=1, row_length=64, progress=False, **settings)
    run = jl.train(model, adapter, jl.load_data(as_records(sequences, firsts), None), config)

    peer = reference.load_reference(tmp_path / "base", tmp_path / "start")
    tensors = reference.trainable(peer)
    optimizer = torch.optim.AdamW(tensors.values(), lr=3e-3, weight_decay=0.1)
    schedule = reference.transformers.get_cosine_schedule_with_warmup(optimizer, 3, 20)
    losses = []
    for step in range(20):
        part = slice(step % 5 * 4, step % 5 * 4 + 4)
        loss = mean_loss(peer, sequences[part], firsts[part])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[4] - 0.2
    np.testing.assert_allclose([record["loss"] for record in run.history], losses, atol=1e-3)
    assert_close(run.adapter.tensors(), {name: tensor.detach().numpy() for name, tensor in tensors.items()}, 1e-3)


@pytest.mark.hub
def test_smollm2_logits_and_gradients(tmp_path):
    commit = served_commit(SMOL)
    model, tokenizer = jl.load_model(SMOL, revision=commit), jl.load_tokenizer(SMOL, revision=commit)
    adapter = trained_adapter(model, lora_alpha=1)
    jl.save_adapter(adapter, tmp_path)
    peer = reference.load_reference(SMOL, tmp_path)
    prompt = tokenizer.encode_prompt([{"role": "user", "content": "Name a colour."}])
    sequences = [prompt + tokenizer.encode(answer) for answer in ("Blue, like the sea.", "I would say green.")]
    firsts = [len(prompt)] * 2

    logits = jl.forward(model, sequences[:1], adapter=adapter)
    np.testing.assert_allclose(logits, reference.logits(peer, sequences[:1]), atol=1e-3)
    loss, gradient, _ = measure(SFT(), model, adapter, as_records(sequences, firsts))
    expected = mean_loss(peer, sequences, firsts)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradient, reference.gradients(peer, expected), 1e-3)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_peft_agrees_with_an_adapter_trained_on_real_weights(tmp_path, name):
    paragraphs = [text for text in codecs.decode(importlib.import_module("this").s, "rot13").splitlines() if text][:8]
    commit = served_commit(name)
    model, tokenizer = jl.load_model(name, dtype="float32", revision=commit), jl.load_tokenizer(name, revision=commit)
    data = jl.load_data([{"text": text} for text in paragraphs], tokenizer)
    config = jl.TrainConfig(steps=6, learning_rate=1e-3, devices=1, progress=False, out=tmp_path)
    run = jl.train(model, jl.init_adapter(model, jl.LoraConfig(target_modules="all-linear")), data, config)
    assert run.history[-1]["loss"] < run.history[0]["loss"] - 0.1

    peer, theirs = (
        reference.load_reference(name, tmp_path / "adapter"),
        reference.transformers.AutoTokenizer.from_pretrained(name),
    )
    sequences = [[*theirs.encode(text), theirs.eos_token_id] for text in paragraphs]
    expected = mean_loss(peer, sequences, [1] * len(sequences)).item()
    assert jl.evaluate(model, data, adapter=run.adapter, devices=1)["loss"] == pytest.approx(expected, abs=1e-3)
    inputs = theirs("Simple is", return_tensors="pt")
    made = peer.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    found = jl.generate(model, tokenizer, "Simple is", adapter=run.adapter, max_new_tokens=12)
    assert found == theirs.decode(made, skip_special_tokens=True)


def test_the_notebooks_focal_loss_matches_torch_one_example_at_a_time(tmp_path):
    reference.write_reference(tmp_path / "base")
    model = jl.load_model(tmp_path / "base")
    jl.save_adapter(adapter := trained_adapter(model), tmp_path / "start")
    random = np.random.default_rng(0)
    sequences, firsts, weights = [[5, 6, 7, *tokens(random, 4, 25)] for _ in range(6)], [1, 2, 3, 4, 5, 3], range(6)
    records = [each | {"weight": weight} for each, weight in zip(as_records(sequences, firsts), weights, strict=True)]
    config = jl.TrainConfig(steps=1, row_length=64, devices=2, max_grad_norm=None)
    trainer = jl.Trainer(model, adapter, config, optimizer=optax.sgd(1.0))
    stats = trainer.step(next(trainer.updates(jl.load_data(records, extras=["weight"]))), own.focal)

    peer, total = reference.load_reference(tmp_path / "base", tmp_path / "start"), 0
    for ids, first, weight in zip(map(torch.tensor, sequences), firsts, weights, strict=True):
        losses = torch.nn.functional.cross_entropy(
            peer(ids[None]).logits[0, first - 1 : -1], ids[first:], reduction="none"
        )
        total = total + weight * ((1 - torch.exp(-losses)) ** 2 * losses).sum()
    loss = total / (sum(map(len, sequences)) - sum(firsts))
    assert stats.loss == pytest.approx(loss.item(), rel=1e-5)
    gradients = {name: before - trainer.adapter.tensors()[name] for name, before in adapter.tensors().items()}
    assert_close(gradients, reference.gradients(peer, loss))
