"""llama.cpp gives a GGUF file's text and conversations the ids of training, and Ollama writes the same prompts."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

import jaxlora as jl
from tests.export.servers import llama_cpp, ollama, program
from tests.inference.talker import chat, write_talker
from tests.tiny import write_model

pytest.importorskip("gguf")

TEXTS = [
    "The river rises in 2023, and 12345 people LIVE there. They'RE  nearIt's mouth/\n",
    "Two  spaces,   three and a last one   42 ",
    "xY",
    "1234",
    "def f(x):\n        return x\t+ 1\r\n\n",
    "Größe, naïve, 河流, ﬁ, 🙂\u00a0!",
]
CHATS = [
    chat("Name a river."),
    chat("One.", "The Nile.", "Two?", "The Po.", "And 3?"),
    [{"role": "system", "content": "Be brief."}, *chat("One.", "The Nile.", "Two?")],
]
# As in the families' own tokenizer.json files.
LLAMA = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PHI = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}END\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
# Like Mistral's, it writes the system prompt into the last question.
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]


def split_by(pattern, behavior="isolated"):
    words = pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(splitter, *, ignore_merges=False):
    """Its merges cross the edges of words, so that each splitter gives other ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pairs = [text[at : at + 2] for text in TEXTS for at in range(len(text))]
    backend.train_from_iterator(pairs, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    vocabulary = model["vocab"] | {"Ġriver": len(model["vocab"])}  # No merge makes it.
    backend.model = tokenizers.models.BPE(vocabulary, list(map(tuple, model["merges"])), ignore_merges=ignore_merges)
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *ROLES])
    return backend


@functools.cache
def _mistral(folder):
    published = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    folder.mkdir()
    shutil.copy(published / "tokenizer.model.v1", folder / "tokenizer.model")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return jl.load_tokenizer(folder).files["tokenizer.json"]


def sentencepiece(factory, spaces, added=()):
    backend = tokenizers.Tokenizer.from_str(_mistral(factory.getbasetemp() / "mistral"))
    steps = [normalizers.Prepend("▁")] * (spaces == "each") + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    after = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False) if spaces == "first" else after
    )
    backend.add_tokens(list(added))
    return backend


def write(folder, backend, template, *, system=None, variables=None):
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    write_model(folder, vocab_size=backend.get_vocab_size(), num_hidden_layers=1)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = jl.load_tokenizer(folder, chat_template_kwargs=variables).with_defaults(system=system)
    jl.save_gguf(jl.load_model(folder), folder / "phi3-tuned.gguf", tokenizer=tokenizer)  # That name means nothing.
    return tokenizer, folder / "phi3-tuned.gguf"


def assert_same_ids(tokenizer, path, texts=TEXTS):
    with llama_cpp(path) as server:
        for text in texts:
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert server.ids(text, add_special=False) == ids, text
        for messages in CHATS if tokenizer.has_chat_template else ():
            assert server.prompt_ids(messages) == tokenizer.encode_prompt(messages)
        assert tokenizer.has_chat_template or server.ids(texts[0]) == tokenizer.encode(texts[0])


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLITTERS = {
    "gpt-2": (_GPT2, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]), False),
    "llama-bpe": (split_by(LLAMA), True),
    "dbrx": (split_by(LLAMA, "removed"), False),
    "qwen2": (split_by(QWEN), False),
    "tekken": (split_by(TEKKEN), True),
    "gpt-4o": (split_by(PHI, "removed"), False),
}


def test_the_texts_tell_the_splitters_apart():
    backends = [byte_level(splitter, ignore_merges=whole) for splitter, whole in SPLITTERS.values()]
    assert len({str([each.encode(text).tokens for text in TEXTS]) for each in backends}) == len(SPLITTERS)


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level_vocabularies(tmp_path, name):
    """The tokenizer adds a BOS to plain text. Only Llama's template writes one, and Qwen's has a switch."""
    template = "{{ bos_token }}" * (name == "llama-bpe") + TURNS.replace("END", "<|end|>")
    options = {}
    if name == "qwen2":
        template += "{% if add_generation_prompt %}{{ '<think>' if enable_thinking else 'Now:' }}{% endif %}"
        options = {"variables": {"enable_thinking": False}, "system": 'Say "é".\n'}
    backend = byte_level(SPLITTERS[name][0], ignore_merges=SPLITTERS[name][1])
    assert_same_ids(*write(tmp_path, backend, template, **options))


_PHI3 = [AddedToken("<|endoftext|>", special=True), *(AddedToken(x, special=True, rstrip=True) for x in ROLES)]
_GEMMA = [*(AddedToken(x, special=True) for x in ROLES), *(AddedToken(x, normalized=False) for x in ("▁▁", "\n\n"))]


@pytest.mark.parametrize(
    ("spaces", "added", "template", "texts"),
    [
        ("first", (), None, TEXTS),
        ("first", (), INST, ()),
        ("first", (), TURNS.replace("END", "{{ eos_token }}"), ()),
        ("each", _PHI3, TURNS.replace("END", "<|end|>"), TEXTS),
        ("none", _GEMMA, "{{ bos_token }}" + TURNS.replace("END", "<|end|>"), TEXTS),
    ],
    ids=["plain text", "mistral", "zephyr", "phi3", "gemma"],
)
def test_sentencepiece_vocabularies(tmp_path, tmp_path_factory, spaces, added, template, texts):
    program("llama-server")
    assert_same_ids(*write(tmp_path, sentencepiece(tmp_path_factory, spaces, added), template), texts)


def test_ollama_writes_the_prompts_of_training(tmp_path):
    cases = {"turns": (TURNS.replace("END", "<|end|>"), 'Say """é""" {{ so }}\\\u00a0.'), "inst": (INST, None)}
    with ollama(tmp_path) as create:
        for name, (template, system) in cases.items():
            tokenizer, path = write(tmp_path / name, byte_level(_GPT2), template, system=system)
            ask = create(path.with_name("Modelfile"))
            for messages in CHATS:
                prompt = ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
                assert tokenizer.encode(prompt, add_special_tokens=name == "inst") == tokenizer.encode_prompt(messages)
                assert ask(messages)["prompt_eval_count"] == len(tokenizer.encode_prompt(messages))


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("pre_tokenizer", split_by(r"\p{L}+|\p{N}{2}"), r"pre_tokenizer.*N}\{2}"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), '"add_prefix_space": true'),
        ("normalizer", normalizers.Lowercase(), "normalizer Lowercase"),
        ("model", tokenizers.models.Unigram([("a", 0.0)], 0), "Unigram"),
    ],
)
def test_another_kind_of_tokenizer_is_refused_by_name(tmp_path, part, value, named):
    backend = tokenizers.Tokenizer.from_file(path := str(write_talker(tmp_path) / "tokenizer.json"))
    setattr(backend, part, value)
    backend.save(path)
    with pytest.raises(jl.InputError, match=named):
        jl.save_gguf(jl.load_model(tmp_path), tmp_path / "model.gguf")
    assert not list(tmp_path.glob("*gguf*"))


def test_spaces_that_llama_cpp_would_keep_are_refused(tmp_path):
    backend = byte_level(_GPT2)
    backend.add_special_tokens([AddedToken("<|stop|>", rstrip=True, special=True)])
    with pytest.raises(jl.InputError, match="spaces around the special tokens"):
        write(tmp_path, backend, TURNS.replace("END", "<|stop|>"))
