import json

import jax
import numpy as np
import pytest
import tokenizers

import jaxlora as jl
from jaxlora.inference import answers, decode_loop, decoding
from jaxlora.models.random_model import write_random_model
from tests.compiles import counting_compiles
from tests.inference.talker import BOS, EOS, chat, greedy_without_cache, talker
from tests.tiny import tiny_model, trained_adapter

PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (7, 1, 30, 12)]


@pytest.fixture
def t():
    return talker()


def ids(t, prompts=PROMPTS, **options):
    return jl.generate(t.model, None, prompts, **{"adapter": t.adapter, "max_new_tokens": 40} | options)


def test_uneven_prompts_give_the_same_tokens_together_alone_and_without_a_cache(t):
    expected = [greedy_without_cache(t.model, prompt, 40, t.adapter) for prompt in PROMPTS]
    assert len(expected[0]) > decoding.STRIDE and len({tuple(tokens) for tokens in expected}) == 4
    assert ids(t) == expected
    assert [ids(t, prompt) for prompt in PROMPTS] == expected
    assert ids(t, PROMPTS[:3]) == expected[:3]
    assert ids(t, PROMPTS * 2 + PROMPTS[:3], batch_size=4) == expected * 2 + expected[:3]


@pytest.mark.parametrize("count", [1, 2, 32, 33, 34])
def test_exactly_max_new_tokens_are_made(t, count):
    assert ids(t, max_new_tokens=count) == [tokens[:count] for tokens in ids(t)]


def test_each_stop_token_stops_and_is_left_out(t):
    free = ids(t)
    stops = [free[0][0], free[1][3], free[2][35]]

    def cut(tokens, stops):
        return tokens[: next((n for n, token in enumerate(tokens) if token in stops), None)]

    for chosen in (stops, *([stop] for stop in stops)):
        assert ids(t, stop_tokens=chosen) == [cut(tokens, chosen) for tokens in free] != free


def test_the_models_own_stop_tokens_are_the_default_and_can_be_replaced(t, tmp_path):
    free = ids(t, [BOS, *t.tokenizer.encode("hi", add_special_tokens=False)])
    place, stop = next((n, token) for n, token in enumerate(free) if n and t.tokenizer.decode([token]).isalnum())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((t.folder / name).read_bytes())
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, stop]}))
    options = {"adapter": t.adapter, "max_new_tokens": 40}
    short, stopping = t.tokenizer.decode(free[:place]), jl.load_tokenizer(tmp_path)
    assert jl.generate(t.model, stopping, "hi", **options) == short
    assert jl.generate(t.model, t.tokenizer, "hi", stop_tokens=[t.tokenizer.decode([stop])], **options) == short
    assert jl.generate(t.model, stopping, "hi", stop_tokens=[], **options) == t.tokenizer.decode(free) != short


def test_strings_and_chats_start_with_exactly_one_bos(t):
    def raw(text):
        return t.tokenizer.encode(text, add_special_tokens=False)

    spelt = [[BOS, *raw("hi")], [BOS, *raw("hi")], [BOS, *raw("u:hi"), EOS, *raw("a:")]]
    expected = [t.tokenizer.decode(tokens) for tokens in ids(t, spelt, stop_tokens=[EOS])]
    options = {"adapter": t.adapter, "max_new_tokens": 40}
    assert jl.generate(t.model, t.tokenizer, ["hi", "<s>hi", chat("hi")], **options) == expected
    assert jl.generate(t.model, t.tokenizer, chat("hi"), **options) == expected[2]
    assert ids(t, [BOS, *spelt[0]]) != ids(t, spelt[0])
    assert jl.generate(t.model, t.tokenizer, []) == []


def test_draws_follow_the_seed_and_not_the_batching(t):
    prompts = [PROMPTS[2], PROMPTS[0], PROMPTS[0], PROMPTS[1]]
    drawn = ids(t, prompts, temperature=1.0, seed=3)
    assert drawn[1] != drawn[2]
    assert ids(t, prompts, temperature=1.0, seed=3, batch_size=1) == drawn
    assert all(a != b for a, b in zip(ids(t, prompts, temperature=1.0, seed=4), drawn, strict=True))
    assert ids(t, temperature=5.0, top_k=1) == ids(t, temperature=5.0, top_p=1e-6) == ids(t)


@pytest.mark.parametrize("seed", range(3))
def test_streamed_pieces_join_to_the_generated_text(t, seed):
    options = {"adapter": t.adapter, "max_new_tokens": 60, "temperature": 1.0, "seed": seed, "stop_tokens": []}
    pieces = list(jl.stream(t.model, t.tokenizer, chat("hi"), **options))
    assert len(pieces) > 10 and "".join(pieces) == jl.generate(t.model, t.tokenizer, chat("hi"), **options)


def test_a_stream_does_only_the_work_that_is_asked_for(t, monkeypatch):
    counts, original = [], decode_loop.advance_rows
    monkeypatch.setattr(decode_loop, "advance_rows", lambda *args: counts.append(args[-3]) or original(*args))
    tokens = jl.stream(t.model, None, PROMPTS[0], adapter=t.adapter, max_new_tokens=40)
    first = [next(tokens) for _ in range(3)]
    assert counts == [1, 1]
    assert first + list(tokens) == ids(t, PROMPTS[0])


def test_a_character_split_over_tokens_is_streamed_whole(t):
    tokens = t.tokenizer.encode("é日🙂a", add_special_tokens=False)
    assert len(tokens) == 10
    assert list(answers.Stream(answers.Transcript(t.tokenizer, [BOS], 20), iter(tokens))) == ["é", "日", "🙂", "a"]


def test_a_continuation_keeps_its_leading_space(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert answers.answer_text(jl.load_tokenizer(tmp_path), [0], [1, 0]) == " b a"


def test_each_row_can_have_its_own_adapter(t):
    other = trained_adapter(t.model, 1, r=2, target_modules=["q_proj", "embed_tokens", "lm_head"], use_dora=True)
    whole = trained_adapter(t.model, 2, r=6, target_modules=["up_proj"], modules_to_save=["input_layernorm", "norm"])
    adapters, prompts = [t.adapter, None, other, whole], [PROMPTS[3], PROMPTS[0], PROMPTS[0], PROMPTS[0]]
    expected = [greedy_without_cache(t.model, prompt, 12, own) for prompt, own in zip(prompts, adapters, strict=True)]
    assert len({tuple(tokens) for tokens in expected}) == 4
    assert ids(t, prompts, adapter=adapters, max_new_tokens=12) == expected


def test_another_adapter_or_setting_compiles_nothing(t):
    other, first = trained_adapter(t.model, 5, lora_alpha=3, lora_dropout=0.1), ids(t)
    with counting_compiles() as compiles:
        assert ids(t, adapter=other) != first
        shorter = [prompt[:5] for prompt in PROMPTS]
        ids(t, shorter, temperature=0.7, top_k=9, top_p=0.8, seed=7, stop_tokens=[1, 2, 3], max_new_tokens=90)
    assert not compiles


def test_prompts_of_any_usual_length_share_their_programs_and_their_common_start(t, monkeypatch):
    random, read, used = np.random.default_rng(0), decoding.read_prompts, []
    monkeypatch.setattr(decoding, "read_prompts", lambda *args: used.append(args[2].tokens != 0) or read(*args))
    ids(t)
    for lengths in ([200, 3, 90], [1, 1, 2, 255], [40, 50, 60, 70]):
        prompts = [[7] * (length // 2) + random.integers(8, 256, -(-length // 2)).tolist() for length in lengths]
        with counting_compiles() as compiles:
            found = ids(t, prompts, max_new_tokens=3)
        assert not compiles
        assert found == [ids(t, [prompt], max_new_tokens=3)[0] for prompt in prompts]
    assert used[-5].sum() == 35 + (20 + 25 + 30 + 35)


def test_an_adapter_that_diverged_is_an_error_not_text(t):
    with pytest.raises(jl.InputError, match="not finite"):
        ids(t, adapter=jax.tree.map(lambda x: x * np.nan, t.adapter))


BAD = {
    "reward adapter": lambda t: {"adapter": t.reward},
    "a reward adapter": lambda t: {"adapter": [None, t.reward], "prompts": ["a", "b"]},
    "2 adapters for 1 prompts": lambda t: {"adapter": [None, None]},
    "another base model": lambda t: {"adapter": trained_adapter(tiny_model(hidden_size=16))},
    "Expected an adapter": lambda t: {"adapter": "runs/a/adapter"},
    "Prompt 1: Token id 258 is outside": lambda t: {"prompts": [[1], [258]]},
    "Prompt 1: It is empty": lambda t: {"prompts": [[1], []]},
    "Prompt 1: It is a NoneType": lambda t: {"prompts": ["a", None]},
    "prompts is a dict": lambda t: {"prompts": {"role": "user", "content": "a"}},
    "need a tokenizer": lambda t: {"tokenizer": None},
    "load_tokenizer": lambda t: {"tokenizer": "a/name"},
    "load_model": lambda t: {"model": "a/name"},
    "max_new_tokens is 0": lambda t: {"max_new_tokens": 0},
    "temperature is -1": lambda t: {"temperature": -1},
    "top_p is 0": lambda t: {"temperature": 1, "top_p": 0},
    "do nothing at temperature 0": lambda t: {"top_k": 5},
    "is 3 tokens": lambda t: {"stop_tokens": ["end"]},
    "stop token is 258": lambda t: {"stop_tokens": [258]},
    "seed is -1": lambda t: {"seed": -1},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_compiling(t, message):
    arguments = {"model": t.model, "tokenizer": t.tokenizer, "prompts": ["a"]} | BAD[message](t)
    with counting_compiles() as compiles, pytest.raises(jl.InputError, match=message):
        jl.generate(**arguments)
    assert not compiles


def test_stream_refuses_when_it_is_called_not_when_it_is_read(t):
    with pytest.raises(jl.InputError, match="reward adapter"):
        jl.stream(t.model, t.tokenizer, "a", adapter=t.reward)
    with pytest.raises(jl.InputError, match="one prompt"):
        jl.stream(t.model, t.tokenizer, ["a", "b"])


def test_a_row_whose_answer_has_ended_takes_the_next_prompt(t, monkeypatch):
    prompts = np.random.default_rng(0).integers(1, 200, (24, 5)).tolist()
    options = {"adapter": t.adapter, "max_new_tokens": 60, "temperature": 1.0, "stop_tokens": list(range(0, 250, 12))}
    together = jl.generate(t.model, None, prompts, batch_size=32, **options)
    steps, original = [], decode_loop.advance_rows

    def counted(*args):
        state, drawn = original(*args)
        steps.append(int((drawn.tokens >= 0).sum(1).max()))
        return state, drawn

    monkeypatch.setattr(decode_loop, "advance_rows", counted)
    assert jl.generate(t.model, None, prompts, batch_size=4, **options) == together
    assert sum(steps) <= sum(map(len, together)) / 4 + max(map(len, together))


def test_a_model_with_learnt_positions_stops_at_the_last(tmp_path):
    sizes = {"vocab_size": 96, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 12}
    write_random_model(tmp_path, {"model_type": "gpt2", **sizes})
    model = jl.load_model(tmp_path)
    found = jl.generate(model, None, [[1] * 9, [2] * 12, [3]], max_new_tokens=6, details=True)
    assert [(len(x.token_ids), x.finish_reason) for x in found] == [(4, "length"), (1, "length"), (6, "length")]
    with pytest.raises(jl.InputError, match="Prompt 0: It has 13 tokens, but this model has learnt only 12"):
        jl.generate(model, None, [1] * 13)
    with pytest.raises(jl.InputError, match="Lower max_length"):
        jl.evaluate(model, jl.load_data([{"input_ids": [1] * 13}]))


def test_a_row_that_idles_at_the_last_learnt_position_can_take_another_prompt():
    # Of 32 rows, the first to end waits for a second. It then takes the last prompt, and outlasts the first thirty.
    lengths = [222] * 30 + [232, 242, 243, 244]
    model = tiny_model(model_type="gpt2", max_position_embeddings=256, num_hidden_layers=1)
    found = jl.generate(model, None, [[1] * length for length in lengths], batch_size=32)
    assert [len(each) for each in found] == [257 - length for length in lengths]
