"""Whole models that read images, against transformers and PEFT."""

import functools
import types

import jax
import numpy as np
import pytest

pytest.importorskip("peft")

import peft
import torch
import transformers

import jaxlora as jl
from jaxlora.inference.images import ImageEncoder
from jaxlora.objectives import SFT
from tests.parity import reference, vision

KINDS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
WIDE, TALL = vision.picture(20, 12, 1), vision.picture(9, 17, 2)


def user(*parts):
    content = [{"type": "text", "text": each} if each else {"type": "image"} for each in parts]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


# Two share an image, one has two in different turns, and one has none.
RECORDS = [
    {"messages": [user(None, "a?"), assistant("xy")], "images": [WIDE]},
    {"messages": [user(None, "b?"), assistant("z")], "images": [WIDE]},
    {"messages": [user(None, "a?"), assistant("w"), user("c", None), assistant("vu")], "images": [TALL, WIDE]},
    {"messages": [user("a?"), assistant("t")], "images": []},
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs, processor = vision.write_checkpoint(folder, family), vision.load_processor(folder)
        ours = {"model": jl.load_model(folder), "tokenizer": jl.load_tokenizer(folder)}
        return types.SimpleNamespace(folder=folder, theirs=theirs, processor=processor, **ours)

    return write


def adapted(case, folder, targets):
    """One random adapter, in PEFT and in jaxlora."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(type(case.theirs).from_pretrained(case.folder, dtype=torch.float32), config).eval()
    theirs.save_pretrained(folder)
    return theirs, jl.load_adapter(folder, case.model)


def their_total(model, processor, records, data):
    """The summed loss of the labels of `data`, with each record by itself."""
    total = 0
    for number, record in enumerate(records):
        given, example = vision.inputs(processor, record["messages"], record["images"]), data[number]
        (tokens,), (trained,) = example.tokens, example.trained
        ids = given["input_ids"][0, : len(tokens)]
        np.testing.assert_array_equal(ids[tokens >= 0], tokens[tokens >= 0])
        logprobs = model(**given).logits[0, : len(ids) - 1].log_softmax(-1)
        total = total - logprobs.gather(1, ids[1:, None])[torch.tensor(trained[1:])].sum()
    return total


@reference.quick_jit
def total_and_gradients(model, adapter, batch):
    return jax.value_and_grad(lambda own: SFT()(model, own, batch, None).total)(adapter)


@pytest.mark.parametrize(
    ("family", "targets"), [*((family, "text") for family in KINDS), ("idefics3", "all"), ("qwen3_vl", "all")]
)
def test_the_loss_and_gradients_of_a_packed_row_match_peft(written, tmp_path, family, targets):
    case, is_frozen = written(family), targets == "text"
    theirs, adapter = adapted(case, tmp_path, r".*(language|text)_model.*_proj" if is_frozen else "all-linear")
    data = jl.load_data(RECORDS, case.tokenizer)
    loader = jl.data.Loader(data, batch_size=4, layout=jl.Layout(row_length=512, max_shapes=1), shuffle=False)
    (batch,) = loader.update(0).batches
    shared = [each.tokens for each in data.pictures]
    assert (batch.tokens < 0).sum() == 2 * shared[0] + shared[1]

    model = case.model if is_frozen else case.model.with_tower()
    total, gradients = total_and_gradients(model, adapter, ImageEncoder(model).attach(batch) if is_frozen else batch)

    expected = their_total(theirs, case.processor, RECORDS, data)
    expected.backward()
    np.testing.assert_allclose(total, expected.item(), rtol=1e-5)
    wanted = {n.replace(".default", ""): p.grad.numpy() for n, p in theirs.named_parameters() if p.grad is not None}
    found, largest = gradients.tensors(), max(np.abs(each).max() for each in wanted.values())
    assert any("vis" in name for name in wanted) != is_frozen
    for name, value in wanted.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4 * largest, err_msg=name)


def their_answer(model, processor, messages, images, length):
    given = vision.inputs(processor, messages, images, prompt=True)
    made = model.generate(**given, max_new_tokens=length, do_sample=False, eos_token_id=[])
    return made[0, given["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_greedy_answers_match_transformers(written, family):
    case = written(family)
    prompts = [each | {"messages": each["messages"][:-1]} for each in RECORDS]
    found = jl.generate(case.model, case.tokenizer, prompts, max_new_tokens=8, stop_tokens=[], details=True)
    expected = [their_answer(case.theirs, case.processor, each["messages"], each["images"], 8) for each in prompts]
    assert [each.token_ids for each in found] == expected


@pytest.mark.hub
def test_smolvlm_matches_transformers_before_and_after_training(tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).text((40, 100), "Total 41.70", "black", ImageFont.load_default(56))
    records = [{"messages": [user(None, "What is the total?"), assistant("4170 cents")], "images": [image]}]
    model, tokenizer = jl.load_model(name), jl.load_tokenizer(name, max_image_tokens=64)
    data, prompt = jl.load_data(records, tokenizer), records[0] | {"messages": records[0]["messages"][:1]}
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, target_modules="all-linear"))
    run = jl.train(
        model, adapter, data, jl.TrainConfig(steps=3, batch_size=1, learning_rate=1e-3, devices=1, out=tmp_path)
    )

    theirs = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "adapter")
    answer = jl.generate(model, tokenizer, prompt, max_new_tokens=6, stop_tokens=[], details=True)
    assert "41.70" in answer.text
    assert answer.token_ids == their_answer(theirs, processor, prompt["messages"], [image], 6)
    with torch.no_grad():
        before = their_total(theirs, processor, records, data) / data[0].labels
        tuned = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
        after = their_total(tuned, processor, records, data) / data[0].labels
    assert after < before - 0.5
    found = run.history[0]["loss"], jl.evaluate(model, data, adapter=run.adapter)["loss"]
    np.testing.assert_allclose(found, [before, after], atol=1e-3)
