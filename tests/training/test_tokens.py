"""New tokens, and an end token that the base never learnt."""

import json
import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxlora as jl
from jaxlora.core.token_rows import with_token_rows
from tests.inference.taught import END, EOS, LORA, RECORDS, TEMPLATE, VOCABULARY, ask, config, write_base
from tests.tiny import trained_adapter

NEW = [{"prompt": "1", "completion": "<yes>"}, {"prompt": "2", "completion": "<no>!"}]


def base(folder, untrained=False, **settings):
    write_base(folder, **settings)
    if untrained:  # The end token and two others have one row, as when none of them was ever a label.
        tensors = load_file(folder / "model.safetensors")
        table = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        table[[END, END + 1]] = table[END - 1]
        save_file(tensors, folder / "model.safetensors")
    return jl.load_model(folder)


def data_of(folder, records=RECORDS, **options):
    return jl.load_data(records, jl.load_tokenizer(folder, chat_template=TEMPLATE, **options), chat=True)


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_are_learnt_as_rows_and_reach_a_merge(tmp_path, tied):
    model = base(tmp_path / "base", tie_word_embeddings=tied)
    data = data_of(tmp_path / "base", NEW, add_tokens=["<yes>", "<no>"])
    run = jl.train(model, jl.init_adapter(model, LORA), data, config(out=tmp_path / "run"))
    rows = [x.shape for name, x in run.adapter.tensors().items() if "lora_" not in name]
    assert rows == [(2, 32)] * (1 if tied else 2)
    for source in (tmp_path / "run" / "adapter", tmp_path / "run" / "checkpoints" / "step-00000060"):
        _, tokenizer, adapter = jl.load_tuned(source, model=model)
        found = jl.generate(model, tokenizer, [ask("1"), ask("2")], adapter=adapter, details=True)
        assert [(x.text, x.token_ids[0]) for x in found] == [("<yes>", VOCABULARY), ("<no>!", VOCABULARY + 1)]

    jl.save_model(jl.merge(model, adapter), tmp_path / "merged")
    merged, tokenizer = jl.load_model(tmp_path / "merged"), jl.load_tokenizer(tmp_path / "merged")
    assert jl.generate(merged, tokenizer, [ask("1"), ask("2")]) == ["<yes>", "<no>!"]
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["eos_token_id"] == [END, EOS]
    with pytest.raises(jl.InputError, match="for added tokens, the adapter"):
        jl.evaluate(model, data)


def test_an_untrained_end_token_gets_a_row_so_that_sampled_answers_stop(tmp_path, caplog):
    model, data = base(tmp_path, untrained=True), data_of(tmp_path, [{"prompt": "1", "completion": "a"}])

    def stop_rate(lora):
        adapter = jl.train(model, jl.init_adapter(model, lora), data, config()).adapter
        options = {"adapter": adapter, "temperature": 0.7, "max_new_tokens": 2, "details": True}
        return np.mean(
            [x.finish_reason == "stop" for x in jl.generate(model, data.tokenizer, [ask("1")] * 32, **options)]
        )

    assert stop_rate(LORA) > 0.9
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert stop_rate(jl.LoraConfig(**LORA.to_dict() | {"trainable_token_indices": []})) < 0.7
    assert "<|im_end|>, whose row was never trained" in caplog.text


def test_a_trained_end_token_gets_no_row(tmp_path):
    model = base(tmp_path)
    assert jl.train(model, jl.init_adapter(model, LORA), data_of(tmp_path), config(steps=1)).adapter.config == LORA


def test_a_run_that_began_without_the_row_resumes_without_it(tmp_path, monkeypatch):
    model, data = base(tmp_path / "base", untrained=True), data_of(tmp_path / "base")
    start = jl.init_adapter(model, LORA)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("jaxlora.core.token_rows._is_untrained", lambda *_: False)
        jl.train(model, start, data, config(steps=1, out=tmp_path / "run"))
    run = jl.train(model, start, data, config(steps=2, out=tmp_path / "run"))
    assert (run.step, run.adapter.config) == (2, LORA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable_token_indices": [VOCABULARY + 1]}, "must list every id in between"),
        ({"trainable_token_indices": {"norm": [1]}}, "can name only"),
        ({"trainable_token_indices": [1, 1]}, "twice"),
        ({"trainable_token_indices": [1], "modules_to_save": ["embed_tokens"]}, "neither target_modules nor"),
        ({"trainable_token_indices": []}, "New tokens need rows"),
        ({"modules_to_save": ["lm_head"]}, "New tokens are trained as rows of their own"),
    ],
)
def test_rows_that_cannot_be_are_refused(tmp_path, settings, message):
    model, data = base(tmp_path), data_of(tmp_path, NEW, add_tokens=["<yes>"])
    with pytest.raises(jl.InputError, match=message):
        jl.train(model, jl.init_adapter(model, jl.LoraConfig(**settings)), data, config(steps=1))


def test_continuing_a_trained_adapter_starts_from_what_it_was(tmp_path):
    model, data = base(tmp_path, untrained=True), data_of(tmp_path)
    trained = trained_adapter(model)
    with_row = jl.train(model, trained, data, config(steps=1, learning_rate=0)).adapter
    assert with_row.config.trainable_token_indices
    tokens = data[0].tokens[0]
    np.testing.assert_allclose(*(jl.forward(model, tokens, adapter=each) for each in (with_row, trained)), atol=1e-5)
    both = jl.combine_adapters([with_row, with_row], weights=[0.5, 0.5])
    np.testing.assert_allclose(*(jl.forward(model, tokens, adapter=each) for each in (both, trained)), atol=1e-5)


def test_rows_fill_a_gap_and_go_to_the_table_that_is_not_adapted(tmp_path):
    short = base(tmp_path / "short", vocab_size=VOCABULARY - 1, tie_word_embeddings=True)
    grown = with_token_rows(short, jl.init_adapter(short), data_of(tmp_path / "short", NEW, add_tokens=["<yes>"]))
    assert grown.config.trainable_token_indices == (VOCABULARY - 1, VOCABULARY)
    model = base(tmp_path / "base", untrained=True, tie_word_embeddings=True)
    start = jl.init_adapter(model, jl.LoraConfig(target_modules=["embed_tokens"]))
    assert with_token_rows(model, start, data_of(tmp_path / "base")).config.trainable_token_indices == {
        "lm_head": (END,)
    }
