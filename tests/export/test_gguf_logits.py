"""llama.cpp computes from each family's GGUF files what jaxlora computes."""

import re
import urllib.error

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference.tuned import carrying
from jaxlora.models.random_model import write_random_model
from tests.export.servers import llama_cpp, ollama, program
from tests.inference.talker import VOCABULARY, chat, write_talker
from tests.tiny import CONFIG, trained_adapter

pytest.importorskip("gguf")

TOKENS = np.random.default_rng(0).integers(0, 256, 300)
EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
_TRAINED = {"original_max_position_embeddings": 128}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_TRAINED}
_LONG = {"type": "longrope", "short_factor": [1.2, 1.5], "long_factor": [2.0, 6.0]}
_GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5}
_GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 1e4, "rope_local_base_freq": 100.0}
CASES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 12,
        "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, **_TRAINED},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 64, "rope_scaling": _YARN | {"beta_fast": 2}},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 12,
        "rope_parameters": _YARN
        | {"rope_theta": 1e3, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen2": {"model_type": "qwen2", "rope_scaling": _YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gemma3": _GEMMA | {"sliding_window_pattern": 2, "tie_word_embeddings": False},
    "phi3": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 256,
        "rope_scaling": _LONG,
    },
}


@pytest.fixture(autouse=True)
def needs_llama_cpp():
    program("llama-server")


def model_of(folder, values, **options):
    write_talker(folder)
    write_random_model(folder, CONFIG | {"vocab_size": VOCABULARY + 2} | values)  # Two of its rows have no token.
    return jl.load_model(folder, **options)


def gap(server, logits, length=40, **options):
    """The largest difference between log-probabilities, after the first token and after `length` of them."""
    ours = np.asarray(jax.nn.log_softmax(logits))
    return max(np.abs(server.logprobs(TOKENS[:n], ours.shape[1], **options) - ours[n - 1]).max() for n in (1, length))


@pytest.mark.parametrize("family", CASES)
def test_a_merge_and_an_adapter_give_our_logits(tmp_path, family):
    model = model_of(tmp_path / "base", CASES[family])
    names = {site.name.rpartition(".")[2] for site in model.sites if site.kind == "linear"}
    names |= set() if model.config.tie_word_embeddings else {"embed_tokens", "lm_head"}
    patterns = {"rank_pattern": {"o_proj": 2, "1.mlp.down_proj": 6}, "alpha_pattern": {"down_proj": 3}}
    adapter = trained_adapter(model, target_modules=sorted(names), use_rslora=True, **patterns)
    logits = jl.forward(model, TOKENS[:40], adapter=adapter)
    jl.save_gguf(model, tmp_path / "merged.gguf", adapter=adapter, dtype="f32")
    jl.save_gguf_adapter(model, adapter, tmp_path / "adapter.gguf", base=tmp_path / "base.gguf", dtype="f32")
    tolerance = 5e-3 if family == "gemma3" else 2e-4  # llama.cpp looks GELU up in a table of float16.
    with llama_cpp(tmp_path / "merged.gguf", *EXACT) as server:
        assert gap(server, logits) < tolerance
    with llama_cpp(tmp_path / "base.gguf", "--lora", tmp_path / "adapter.gguf", *EXACT) as server:
        assert gap(server, logits) < tolerance
        assert gap(server, logits, lora=[{"id": 0, "scale": 0}]) > 0.5


def test_the_text_model_of_a_gemma_with_a_tower_and_the_usual_windows(tmp_path):
    text = CONFIG | _GEMMA | {"vocab_size": VOCABULARY, "num_hidden_layers": 7}
    model = model_of(tmp_path / "base", {"model_type": "gemma3", "text_config": text})
    assert model.config.windows == (5, 5, 5, 5, 5, None, 5) and model.config.tie_word_embeddings
    jl.save_gguf(model, tmp_path / "base.gguf", dtype="f32")
    with llama_cpp(tmp_path / "base.gguf", *EXACT) as server:
        assert gap(server, jl.forward(model, TOKENS[:40])) < 2e-2


def test_the_context_ends_where_llama_cpp_would_differ(tmp_path):
    jl.save_gguf(model_of(tmp_path / "mistral", CASES["mistral"]), tmp_path / "mistral.gguf")
    with llama_cpp(tmp_path / "mistral.gguf") as server, pytest.raises(urllib.error.HTTPError, match="400"):
        server.logprobs(TOKENS[:70], 1)
    model = model_of(tmp_path / "phi3", CASES["phi3"])
    jl.save_gguf(model, tmp_path / "phi3.gguf", dtype="f32")
    with llama_cpp(tmp_path / "phi3.gguf", "--override-kv", "phi3.context_length=int:512", *EXACT) as server:
        assert gap(server, jl.forward(model, TOKENS), 300) < 2e-4


def test_each_type_of_a_merge_that_no_adapter_file_could_hold(tmp_path):
    """The base is quantised and tied, the adapter has DoRA and a new token, and rows of 48 are not whole blocks."""
    import gguf

    model = model_of(tmp_path / "base", {"vocab_size": VOCABULARY, "tie_word_embeddings": True}, quantize="nf4")
    tokenizer = jl.load_tokenizer(tmp_path / "base", add_tokens=["<city>"])
    adapter = trained_adapter(model, use_dora=True, trainable_token_indices=[VOCABULARY])
    logits = jl.forward(model, TOKENS[:40], adapter=adapter)
    for dtype, tolerance in (("f16", 0.02), ("bf16", 0.1), ("q8_0", 0.2)):
        jl.save_gguf(model, path := tmp_path / "merged.gguf", adapter=adapter, tokenizer=tokenizer, dtype=dtype)
        types = {each.name: each.tensor_type.name.lower() for each in gguf.GGUFReader(path).tensors}
        assert "output.weight" not in types and types["output_norm.weight"] == "f32"
        assert types["blk.0.attn_q.weight"] == types["token_embd.weight"] == dtype
        assert types["blk.0.ffn_down.weight"] == dtype.replace("q8_0", "f16")
        with llama_cpp(path) as server:
            assert gap(server, logits) < tolerance
            assert server.ids("a<city>") == tokenizer.encode("a<city>")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3", "ministral3"])
def test_ollama_gives_our_logits(tmp_path, family):
    """It has code of its own for all but Qwen 2, which is here for an adapter's Modelfile."""
    # Ollama's window is one token wider than that of transformers and llama.cpp, so this one holds the whole text.
    usual = {"sliding_window": 64, "sliding_window_pattern": 6, "num_hidden_layers": 6} if family == "gemma3" else {}
    model = model_of(tmp_path / "base", CASES[family] | usual)
    tokenizer, adapter = jl.load_tokenizer(tmp_path / "base").with_defaults(chat=False), trained_adapter(model)
    adapter, path = carrying(adapter, tokenizer), tmp_path / "tuned" / "a.gguf"
    if family == "qwen2":
        jl.save_gguf_adapter(model, adapter, path, base=tmp_path / "b.gguf", dtype="f32")
    else:
        jl.save_gguf(model, path, adapter=adapter, dtype="f32")
    text = "Name a river that is far to the north!?"
    ours = np.asarray(jax.nn.log_softmax(jl.forward(model, tokenizer.encode(text), adapter=adapter)))
    # It reports nothing for a token that is part of a character.
    end = max(n for n, row in enumerate(ours) if re.fullmatch("[!-~]", tokenizer.decode([row.argmax()])))
    with ollama(tmp_path) as create:
        reply = create(path.with_name("Modelfile"))(chat(text[:end]), logprobs=True, top_logprobs=8)
    theirs = [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]
    assert end > 10 and np.abs(theirs - np.sort(ours[end])[::-1][:8]).max() < 0.02  # Its cache is in float16.
