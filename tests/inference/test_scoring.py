import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.lora.apply import bind
from jaxlora.models.decoder import run_decoder
from jaxlora.models.layers.layer import Rows
from tests.compiles import counting_compiles
from tests.inference.talker import BOS, EOS, chat, talker

# Shared prefixes, a repeat, and lengths in no order.
TEXTS = ["the same start, then one", "b", "the same start, then another", "b", "the same"]
hidden = jax.jit(lambda model, bound, tokens, *rows: run_decoder(model, bound, tokens, Rows(*rows))[0])


@pytest.fixture
def t():
    return talker()


def states_alone(t, text, adapter):
    ids = [BOS, *t.tokenizer.encode(text, add_special_tokens=False), EOS]
    row = np.pad(ids, (0, 64 - len(ids)))[None]
    states = hidden(t.model, bind(t.model, adapter), row, np.arange(64)[None], np.full((1, 64), 64))
    return np.asarray(states)[0, : len(ids)]


def score_alone(t, text):
    return states_alone(t, text, t.reward)[-1] @ np.asarray(t.reward.weights["score"]["weight"])[0]


def test_scores_come_in_order_and_equal_those_of_each_text_alone(t):
    scores = jl.score(t.model, t.tokenizer, TEXTS, adapter=t.reward)
    assert scores.dtype == np.float32 and len(set(scores.round(4))) == 4
    np.testing.assert_allclose(scores, [score_alone(t, text) for text in TEXTS], atol=1e-5)


def test_a_chat_with_several_end_tokens_is_scored_at_its_last_after_one_bos(t):
    turns = chat("a", "b", "c", "d")
    expected = score_alone(t, "u:a</s>a:b</s>u:c</s>a:d")
    records = [turns, {"messages": turns}, {"prompt": turns[:3], "completion": "d"}]
    np.testing.assert_allclose(jl.score(t.model, t.tokenizer, records, adapter=t.reward), [expected] * 3, atol=1e-5)
    np.testing.assert_allclose(jl.score(t.model, t.tokenizer, turns, adapter=t.reward), [expected], atol=1e-5)


def test_more_inputs_than_are_packed_at_once_keep_their_order(t):
    texts = [str(number * 7919 % 1000) for number in range(300)]
    scores = jl.score(t.model, t.tokenizer, texts, adapter=t.reward)
    picked = [0, 100, 255, 256, 299]
    np.testing.assert_allclose(scores[picked], [score_alone(t, texts[n]) for n in picked], atol=1e-5)


@pytest.mark.parametrize(("pooling", "pool"), [("mean", lambda x: x.mean(0)), ("last", lambda x: x[-1])])
def test_embeddings_pool_each_texts_own_tokens(t, pooling, pool):
    vectors = jl.embed(t.model, t.tokenizer, TEXTS, adapter=t.reward, pooling=pooling)
    np.testing.assert_allclose(vectors, [pool(states_alone(t, text, t.reward)) for text in TEXTS], atol=1e-5)


def test_no_inputs_give_no_results(t):
    assert jl.score(t.model, t.tokenizer, [], adapter=t.reward).shape == (0,)
    assert jl.embed(t.model, t.tokenizer, []).shape == (0, 32)


def test_best_of_n_keeps_the_answer_that_the_reward_adapter_scores_highest(t):
    prompts, options = ["one", chat("two")], {"adapter": t.adapter, "max_new_tokens": 4, "temperature": 1.0}
    results = jl.best_of_n(t.model, t.tokenizer, prompts, reward=t.reward, n=4, batch_size=4, **options)
    drawn = jl.generate(t.model, t.tokenizer, [prompts[0]] * 4 + [prompts[1]] * 4, batch_size=4, **options)
    assert results[0].answers + results[1].answers == drawn
    for best, start in zip(results, ["one", "u:two</s>a:"], strict=True):
        expected = [score_alone(t, start + answer) for answer in best.answers]
        np.testing.assert_allclose(best.scores, expected, atol=1e-5)
        assert best.text == best.answers[np.argmax(expected)] and best.score == max(best.scores) > min(best.scores)


def test_best_of_n_takes_a_value_function_over_embeddings(t):
    def vectors(answers):
        return jl.embed(t.model, t.tokenizer, [{"prompt": "one", "completion": answer} for answer in answers])

    value = jl.OnlineValueFunction(32, embed_pooling="mean")
    options = {"reward": value, "adapter": t.adapter, "max_new_tokens": 4}
    with pytest.raises(jl.InputError, match="too little feedback"):
        jl.best_of_n(t.model, t.tokenizer, "one", **options)
    rated = np.random.default_rng(0).normal(size=(20, 32))
    value.train_on_many(rated, rated[:, 0], rounds=1)
    best = jl.best_of_n(t.model, t.tokenizer, "one", **options)
    np.testing.assert_allclose(best.scores, value.score_many(vectors(best.answers)), atol=1e-5)
    assert best.text == best.answers[value.rank(vectors(best.answers))[0]]


BAD = {
    "needs a reward adapter": lambda t: jl.score(t.model, t.tokenizer, ["a"], adapter=t.adapter),
    "token id 999": lambda t: jl.score(t.model, None, [[1, 999]], adapter=t.reward),
    "pooling is 'max'": lambda t: jl.embed(t.model, t.tokenizer, ["a"], pooling="max"),
    "load_inputs": lambda t: jl.embed(t.model, None, jl.load_data([{"text": "ab"}], t.tokenizer)),
    "which has a head": lambda t: jl.best_of_n(t.model, t.tokenizer, "a", reward=t.adapter),
    "cannot predict": lambda t: jl.best_of_n(t.model, t.tokenizer, "a", reward=t.reward, adapter=t.reward),
    "answers are the same": lambda t: jl.best_of_n(t.model, t.tokenizer, "a", reward=t.reward, temperature=0),
    "n is 0": lambda t: jl.best_of_n(t.model, t.tokenizer, "a", reward=t.reward, n=0),
    "not token ids": lambda t: jl.best_of_n(t.model, t.tokenizer, [[1, 2]], reward=t.reward),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_compiling(t, message):
    with counting_compiles() as compiles, pytest.raises(jl.InputError, match=message):
        BAD[message](t)
    assert not compiles
