"""Tokenizers and sources against transformers and datasets."""

import json

import pytest
import tokenizers

from jaxlora.data import load_data, load_tokenizer
from tests.data.toy import CHATML, read, turns, write_tokenizer

transformers = pytest.importorskip("transformers")

TEXTS = ["a b", " b  a\n", "é😀 12", "a</s>b </s> a", "<extra>b", "a:\n\n1. b \n2  3"]


def agree(source):
    ours, theirs = load_tokenizer(source), transformers.AutoTokenizer.from_pretrained(source)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
    assert (ours.eos_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))

    question, answer = turns("What is 6 b 7?", "It is 42.\n\nb é")
    (example,) = load_data([{"prompt": [question], "completion": [answer]}], ours)
    whole = theirs.apply_chat_template([question, answer])["input_ids"]
    prompt = theirs.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    assert example.tokens[0].tolist() == whole
    assert example.tokens[0][~example.trained[0]].tolist() == prompt == ours.encode_prompt([question])
    assert ours.decode(whole) == theirs.decode(whole, skip_special_tokens=True)


def test_byte_level_with_a_token_that_only_the_config_adds(tmp_path):
    added = {"261": {"content": "<extra>", "special": True, "normalized": False}}
    agree(write_tokenizer(tmp_path, tokenizer_class="PreTrainedTokenizerFast", added_tokens_decoder=added))


@pytest.mark.parametrize(("model_type", "legacy"), [("llama", False), ("llama", True), ("mistral", True)])
def test_sentencepiece_in_the_old_layout(tmp_path, model_type, legacy):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    write_tokenizer(tmp_path, CHATML, tokenizer_class="LlamaTokenizer", legacy=legacy)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    agree(tmp_path)


@pytest.mark.hub
def test_smollm2():
    agree("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_datasets_dataset():
    datasets = pytest.importorskip("datasets")
    records = [{"messages": turns("Q", "A")}, {"messages": [*turns("Q"), {"role": "gpt", "content": "B", "weight": 1}]}]
    assert read(datasets.Dataset.from_list(records)) == read(records)
