"""Tokenizers that come only as tokenizer.model or tekken.json, against transformers. mistral-common has real ones."""

import json
import shutil
import sys
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
sentencepiece = pytest.importorskip("sentencepiece")
PUBLISHED = Path(pytest.importorskip("mistral_common").__file__).with_name("data")

import jaxlora as jl  # noqa: E402
from jaxlora.data.text.tokenizer_files import with_files  # noqa: E402
from jaxlora.lora.chat_format import write_format  # noqa: E402
from tests.tiny import write_model  # noqa: E402

TEXTS = [
    "The river rises in 2023, and 12345 people live there.",
    " A space first, two  spaces, and a last one ",
    "def f(x):\n        return x\t+ 1\r\n\n",
    "Größe, naïve, 河流, ﬁ, 🙂\u00a0!",
    "",
]
MARKED = ["<s>[INST] Hi [/INST]Hello</s> again</s>", "a<|im_end|>\n<sep>b <sep> c"]
CHAT = [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The Nile."}]
_ADDED = {"added_tokens_decoder": {"32000": {"content": "<|im_end|>", "special": True, "normalized": False}}}


def describe(folder, model_type, config=None):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))


def assert_same_ids(folder, texts):
    """Also from the tokenizer.json that an adapter's folder gets."""
    ours, theirs = jl.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    write_format(with_files(ours, ours.format), folder / "saved")
    others = jl.load_tokenizer(folder / "saved"), transformers.AutoTokenizer.from_pretrained(folder / "saved")
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False), text
        assert text.startswith("<s>") or [each.encode(text) for each in (ours, *others)] == [ids] * 3, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text
    assert ours.eos_id == theirs.eos_token_id
    return ours, theirs


@pytest.mark.parametrize(
    ("file", "model_type", "config"),
    [
        ("tokenizer.model.v1", "llama", {"legacy": False, **_ADDED}),
        ("tokenizer.model.v1", "llama", {"legacy": True, "add_bos_token": False}),
        ("tokenizer.model.v1", "phi3", {"legacy": False, **_ADDED}),
        ("mistral_instruct_tokenizer_240323.model.v3", "mistral", {}),
    ],
)
def test_a_published_sentencepiece_model_gives_transformers_ids(tmp_path, file, model_type, config):
    shutil.copy(PUBLISHED / file, tmp_path / "tokenizer.model")
    describe(tmp_path, model_type, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | config)
    assert_same_ids(tmp_path, TEXTS + MARKED)


@pytest.mark.parametrize("adds_eos", [False, True])
def test_a_saved_sentencepiece_model_ends_a_text_as_it_did_in_transformers(tmp_path, adds_eos):
    shutil.copy(PUBLISHED / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    describe(tmp_path, "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": adds_eos})
    ours = jl.load_tokenizer(tmp_path)
    write_format(with_files(ours, ours.format), tmp_path / "saved")
    before, after = (transformers.AutoTokenizer.from_pretrained(x).encode("Hi") for x in (tmp_path, tmp_path / "saved"))
    assert before == after == ours.encode("Hi") + [ours.eos_id] * ours.adds_eos


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PreTrainedTokenizerFast", {"model_type": "unigram"}),
        ("PreTrainedTokenizerFast", {"model_type": "bpe"}),
        (
            "GemmaTokenizer",
            {"model_type": "bpe", "add_dummy_prefix": False, "normalization_rule_name": "identity"}
            | {"bos_piece": "<bos>", "eos_piece": "<eos>"},
        ),
    ],
)
def test_other_sentencepiece_models_give_transformers_ids(tmp_path, kind, options):
    settings = {"vocab_size": 340, "hard_vocab_limit": False, "byte_fallback": True, "user_defined_symbols": ["<sep>"]}
    with (tmp_path / "tokenizer.model").open("wb") as file:
        lines = iter(TEXTS * 5)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, minloglevel=2, num_threads=1, **settings, **options
        )
    describe(tmp_path, "gemma2" if "Gemma" in kind else "mistral", {"tokenizer_class": kind, "add_bos_token": True})
    assert_same_ids(tmp_path, TEXTS + MARKED)


def test_tekken_gives_transformers_ids_and_chats_and_goes_with_a_saved_model(tmp_path):
    values = json.loads((PUBLISHED / "tekken_240718.json").read_text())
    values["config"] |= {"num_vocab_tokens": 5000, "default_vocab_size": 5000}
    (tmp_path / "tekken.json").write_text(json.dumps(values | {"vocab": values["vocab"][:5000]}))
    write_model(tmp_path, model_type="mistral")
    ours, theirs = assert_same_ids(tmp_path, TEXTS)
    assert type(theirs).__name__ == "MistralCommonBackend"
    prompt = [*CHAT, {"role": "user", "content": "Another?"}]
    assert ours.encode_prompt(prompt) == theirs.apply_chat_template(prompt)["input_ids"]
    example = jl.load_data([{"messages": CHAT}], ours)[0]
    labels = [token for token, is_label in zip(example.tokens[0], example.trained[0], strict=True) if is_label]
    assert ours.decode(labels, skip_special_tokens=False) == "The Nile.</s>"
    jl.save_model(jl.load_model(tmp_path), tmp_path / "model")
    assert jl.load_tokenizer(tmp_path / "model").fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("tokenizer.model", "sentencepiece.sentencepiece_model_pb2", "sentencepiece"),
        ("tekken.json", "mistral_common.tokens.tokenizers.tekken", "tekken"),
    ],
)
def test_a_damaged_file_and_a_missing_library_are_named(tmp_path, monkeypatch, name, module, extra):
    for content in ("", "version https://git-lfs.github.com/spec/v1", "{}"):
        (tmp_path / name).write_text(content)
        with pytest.raises(jl.InputError, match=f"{name} is not a usable tokenizer"):
            jl.load_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jl.InputError, match=rf"pip install '\.\[{extra}\]'"):
        jl.load_tokenizer(tmp_path)
