"""What transformers and servers make of an adapter's own folder is what was trained."""

import json
import math
import shutil

import numpy as np
import pytest
import tokenizers

import jaxlora as jl
from jaxlora.core.formats import run_format
from jaxlora.lora.adapter import add_head
from jaxlora.lora.chat_format import ChatFormat, with_format
from jaxlora.lora.portable import serving_advice
from tests.inference.talker import TEMPLATE, chat, talker, write_talker
from tests.parity.reference import load_reference
from tests.tiny import trained_adapter, write_model

peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))

YEAR = "In 2023,\n\n4 ships"


def write_digits_base(folder, model_type):
    """Its tokenizer.json splits numbers in threes, and its tokenizer_class would not."""
    merges = [("2", "3"), ("2", "0"), ("20", "2"), ("Ċ", "Ċ")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    split = tokenizers.pre_tokenizers
    threes = split.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = split.Sequence([threes, split.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    write_model(folder, model_type=model_type, vocab_size=264, pad_token_id=None, eos_token_id=260, bos_token_id=260)
    backend.save(str(folder / "tokenizer.json"))
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": TEMPLATE} | names
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("model_type", ["olmo3", "phi3", "mistral", "llama"])
def test_text_is_split_as_in_training(model_type, tmp_path):
    base = write_digits_base(tmp_path / "base", model_type)
    model, tokenizer = jl.load_model(base), jl.load_tokenizer(base)
    trained = tokenizer.encode_prompt(chat(YEAR))
    assert ("202" in [tokenizer.decode([each]) for each in trained]) == (model_type != "llama")
    adapter = jl.init_adapter(model, jl.LoraConfig(target_modules="all-linear"))
    saved = with_format(adapter, run_format(model, adapter, jl.load_data([chat(YEAR, "A")], tokenizer)))
    jl.save_adapter(saved, tmp_path / "ours")
    jl.save_model(jl.merge(model, saved), tmp_path / "merged")
    for folder in (base, tmp_path / "ours", tmp_path / "merged"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert theirs.apply_chat_template(chat(YEAR), add_generation_prompt=True, return_dict=False) == trained
        assert jl.load_tokenizer(folder).encode_prompt(chat(YEAR)) == trained

    jl.save_adapter(adapter, other := tmp_path / "another trainer's")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, other)
    (other / "chat_template.jinja").write_text(f"!{TEMPLATE}")
    for given in (None, model):
        assert jl.load_tuned(other, model=given).tokenizer.encode_prompt(chat(YEAR)) == [0, *trained]


@pytest.mark.parametrize("pads", [True, False])
@pytest.mark.parametrize("classes", [(), ("calm", "rough", "wild")])
def test_the_documented_recipe_gives_a_heads_scores_and_names(classes, pads, tmp_path):
    base, folder = write_talker(tmp_path / "base"), tmp_path / "adapter"
    settings = json.loads((base / "tokenizer_config.json").read_text())  # It pads with its EOS.
    (base / "tokenizer_config.json").write_text(json.dumps(settings | ({} if pads else {"pad_token": None})))
    model, tokenizer = jl.load_model(base), jl.load_tokenizer(base)
    adapter = add_head(model, trained_adapter(model), labels=len(classes) or 1)
    inputs = [chat("Sea?", "Flat."), chat("And the wind by night?", "It rises.")]
    adapter = with_format(adapter, ChatFormat(classes=classes))
    adapter = with_format(adapter, run_format(model, adapter, jl.load_data(inputs, tokenizer)))
    jl.save_adapter(adapter, folder)
    ours = jl.score(model, tokenizer, inputs, adapter=adapter)

    head = json.loads((folder / "head_config.json").read_text())
    options = {"id2label": dict(enumerate(head["labels"])), "pad_token_id": head["pad_token_id"]}
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)
    reader = transformers.AutoTokenizer.from_pretrained(folder)
    logits = theirs(**reader.apply_chat_template(inputs, padding=True, return_tensors="pt")).logits.detach().numpy()
    np.testing.assert_allclose(logits, [each.logits for each in ours] if classes else ours[:, None], atol=2e-5)
    assert not classes or [theirs.config.id2label[n] for n in logits.argmax(1)] == [each.label for each in ours]
    assert jl.load_tuned(folder).tokenizer.encode_prompt(inputs[0]) == tokenizer.encode_prompt(inputs[0])


@pytest.mark.parametrize("settings", [{"use_rslora": True, "r": 5}, {"rank_pattern": {".*_proj": 3}}])
def test_a_reader_that_knows_only_r_and_alpha_gets_the_trained_scale(settings, tmp_path):
    t, ids = talker(), np.arange(20)[None]
    adapter = trained_adapter(t.model, **settings)
    jl.save_adapter(adapter, tmp_path)
    file, again = tmp_path / "adapter_config.json", jl.load_adapter(tmp_path, t.model).config
    assert (again.r, again.lora_alpha, again.use_rslora) == (adapter.config.r, 8, adapter.config.use_rslora)
    saved = json.loads(file.read_text())
    assert saved["lora_alpha"] / saved["r"] == pytest.approx(8 / math.sqrt(5) if again.use_rslora else 8 / 3)
    file.write_text(json.dumps({x: saved[x] for x in ("peft_type", "task_type", "r", "lora_alpha", "target_modules")}))
    found = load_reference(t.folder, tmp_path)(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(found, jl.forward(t.model, ids, adapter=adapter), atol=2e-5)
    assert serving_advice(adapter) is None
    file.write_text(json.dumps(saved | {"lora_alpha": 1}))
    assert jl.load_adapter(tmp_path, t.model).targets[0].scales[0] == 1 / saved["r"]


def test_where_the_config_cannot_say_the_scale_the_card_says_to_export(tmp_path):
    adapter = trained_adapter(talker().model, rank_pattern={"q_proj": 7})
    for portable in (False, True):
        jl.save_adapter(adapter, tmp_path, portable=portable)
        assert ("jaxlora export" in (tmp_path / "README.md").read_text()) != portable
