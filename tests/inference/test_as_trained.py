"""Prompts, inputs and pooling are those of training, or are refused."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.core.formats import run_format
from jaxlora.inference.generation import make_request
from jaxlora.inference.sampling import sampling
from jaxlora.inference.scoring import pooling_of
from jaxlora.lora.chat_format import ChatFormat, with_format, write_format
from jaxlora.objectives.named import resolve
from jaxlora.rl.recorded import trained_objective, with_rewards
from jaxlora.training.earlier_tokens import why_data_changed
from tests.data.toy import CHATML, shown, toy_tokenizer, turns, warnings
from tests.inference.talker import TEMPLATE, chat, talker
from tests.tiny import trained_adapter

OPENS = TEMPLATE.replace("'a:' if", "'a:<think>\n' if")


@pytest.fixture
def t():
    return talker()


def test_each_adapter_is_prompted_with_its_own_system_prompt(t):
    adapters = [with_format(t.adapter, ChatFormat(system=text)) for text in ("Aye.", "Nay.")] + [None]
    request = make_request(t.model, t.tokenizer, [chat("Q")] * 3, adapters, 1, sampling(0, None, None), None, 0)
    assert list(map(t.tokenizer.decode, request.prompts)) == ["s:Aye.u:Qa:", "s:Nay.u:Qa:", "u:Qa:"]


def test_the_copies_of_a_conversation_are_one_example_with_the_loss_of_its_turns(t):
    tokenizer, messages = jl.load_tokenizer(t.folder, chat_template=OPENS), chat("1", "one", "2", "two", "3", "three")
    whole = jl.load_data([messages], tokenizer)
    apart = jl.load_data([messages[:end] for end in (2, 4, 6)], tokenizer, labels="last")
    assert len(whole) == 1 and shown(whole, tokenizer) == shown(apart, tokenizer)
    assert shown(whole, tokenizer)[1] == "<s>u:1</s>a:one</s>u:2</s>a:<think>\n«\n</think>\n\ntwo</s>»"
    found, expected = (jl.evaluate(t.model, data, adapter=t.adapter, devices=1) for data in (whole, apart))
    assert (found["loss"], found["labels"]) == (pytest.approx(expected["loss"], rel=1e-5), expected["labels"])
    assert jl.load_data([messages], tokenizer, max_length=30).n_sequences == 2


def test_a_masked_part_stays_masked_behind_the_prompt():
    tokenizer = toy_tokenizer(CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"))
    parts = [{"text": "Given.", "weight": 0}, {"text": "Learnt."}]
    (text,) = shown(jl.load_data([[*turns("Q"), {"role": "assistant", "content": parts}]], tokenizer))
    assert text.endswith("<think>«\n</think>\n\n»Given.«Learnt.<|im_end|>\n»")


def test_a_run_of_an_earlier_version_is_told_why_its_tokens_changed(t, tmp_path):
    data = jl.load_data([chat("Q", "A")], jl.load_tokenizer(t.folder, chat_template=OPENS))
    write_format(ChatFormat(), tmp_path / "tokenizer")
    assert why_data_changed(tmp_path, data) == ""
    (tmp_path / "tokenizer" / "chat_format.json").write_text(json.dumps({"version": 1}))
    assert all(x in why_data_changed(tmp_path, data) for x in ("generation starts from", "index 0", "--adapter"))
    assert why_data_changed(tmp_path, jl.load_data([chat("Q", "A")], t.tokenizer)) == ""


def test_a_head_is_not_given_what_it_never_saw(t):
    for trained_on_chats, inputs in ((True, ["Bare text."]), (False, [chat("Q", "A")])):
        with pytest.raises(jl.InputError, match="This adapter was trained on"):
            jl.score(t.model, t.tokenizer, inputs, adapter=with_format(t.reward, ChatFormat(chat=trained_on_chats)))
    tokenizer = jl.load_tokenizer(t.folder, chat_template=OPENS)
    pairs = jl.load_data([{"prompt": chat("Q"), "chosen": "A", "rejected": "B"}], tokenizer)
    with pytest.raises(jl.InputError, match="objective='reward'"):
        jl.train(t.model, t.adapter, pairs, objective="reward")


def test_a_classifier_of_bare_texts_reads_a_lone_question_as_one():
    tokenizer = toy_tokenizer().with_defaults(chat=False, classes=("a", "b"))
    assert shown(jl.data.load_inputs([turns("Q")], tokenizer, add_eos=False)) == ["<s>Q"]


def test_a_folder_names_only_built_in_rewards(t):
    data = jl.load_data([{"prompt": "1+1=", "answer": 2}], t.tokenizer, objective="grpo")
    for reward, recorded in (("last_number", [["last_number", 1]]), ("mine.py:pay", ()), (len, ())):
        objective = jl.objectives.GRPO(reward=reward, generations=3)
        settings = with_rewards(run_format(t.model, t.adapter, data, objective), objective).objective
        assert (trained_objective(settings).reward, trained_objective(settings).generations) == (recorded, 3)
    with pytest.raises(jl.InputError, match="not built in"):
        trained_objective({"name": "grpo", "reward": ["theirs.py:run"]})


def test_a_base_that_is_not_quantised_as_in_training_is_named(t, tmp_path, caplog):
    jl.save_adapter(with_format(t.adapter, ChatFormat(quantize="int8")), tmp_path)
    jl.load_adapter(tmp_path, t.model)
    assert "quantize='int8'" in warnings(caplog)[0]


def test_the_pooling_is_stated_and_never_guessed(t):
    vectors = {name: jl.embed(t.model, t.tokenizer, ["a", "bc"], pooling=name) for name in ("mean", "last")}
    for name, other in (("mean", "last"), ("last", "mean")):
        value = jl.OnlineValueFunction(32, min_samples=2)
        value.train_on_many(np.stack(list(vectors[name])), [1, 1])
        with pytest.raises(jl.InputError, match="embed_pooling"):
            jl.best_of_n(t.model, t.tokenizer, "a", reward=value)
        value.train_on(vectors[name][0], 1)
        assert pooling_of(value) == name == pooling_of(jl.OnlineValueFunction(32, embed_pooling=name))
        with pytest.raises(jl.InputError, match="mix"):
            value.train_on(vectors[other][0], 1)


def test_what_is_far_too_large_is_refused_at_once(t):
    for prompt, message in (([5] * 10**6, "1,000,000 tokens"), ("a " * 10**6, "characters"), ("a" * 3000, "3,001")):
        with pytest.raises(jl.InputError, match=message):
            jl.generate(t.model, t.tokenizer, prompt)
    with pytest.raises(jl.InputError, match="over 4 times"):
        jl.embed(t.model, t.tokenizer, ["a" * 3000])
    roomy = dataclasses.replace(t.model, config=dataclasses.replace(t.model.config, max_position_embeddings=2**20))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(jl.InputError, match="keys and values"):
        patch.setattr("jaxlora.inference.generation.memory_limit", lambda _: 10**6)
        jl.generate(roomy, None, [5] * 10**5)
    with pytest.raises(jl.InputError, match="at most 10000"):
        jl.best_of_n(t.model, t.tokenizer, "a", reward=t.reward, n=10**9)


def test_adapters_whose_new_tokens_differ_are_not_combined(t):
    def adding(text):
        tokens = json.dumps({"added_tokens": [{"id": 257, "content": text}]})
        adapter = trained_adapter(t.model, trainable_token_indices=[257])
        return with_format(adapter, ChatFormat(files={"tokenizer.json": tokens}))

    jl.combine_adapters([adding("<port>"), adding("<port>")])
    with pytest.raises(jl.InputError, match="'<bow>' in adapters"):
        jl.combine_adapters([adding("<port>"), adding("<bow>")])


def test_vectors_that_overflow_float16_are_refused(t):
    model, large = jl.load_model(t.folder, dtype="float16"), jax.tree.map(lambda x: x * 1e4, t.adapter)
    with pytest.raises(jl.InputError, match='dtype="float32"'):
        jl.embed(model, t.tokenizer, ["a"], adapter=large)


def classifier(t, **columns):
    records = [{"review": "Taut.", "topic": "nets", "stars": "good"}, {"review": "Split.", "stars": "bad"}]
    data = jl.load_data(records, t.tokenizer, objective="classify", columns=columns)
    objective = resolve("classify").for_data(t.adapter, data)
    adapter = objective.prepare(t.model, t.adapter, 0)
    return with_format(adapter, run_format(t.model, adapter, data, objective))


@pytest.fixture
def read_by(t, monkeypatch):
    """The texts that `score` gives an adapter."""

    def texts(adapter, inputs):
        seen = []
        monkeypatch.setattr(
            "jaxlora.inference.scoring.read_packed", lambda _, __, data, *rest: seen.extend(data) or np.zeros((0, 2))
        )
        jl.score(t.model, t.tokenizer, inputs, adapter=adapter)
        return [t.tokenizer.decode(each.tokens[0].tolist()) for each in seen]

    return texts


def test_no_record_of_a_generator_is_lost(t, read_by):
    adapter = classifier(t, text="review", label="stars")
    for field in ("review", "text"):
        assert read_by(adapter, ({field: text} for text in "abc")) == ["a", "b", "c"]


def test_a_classifier_is_not_scored_without_its_context(t, read_by):
    adapter, whole = classifier(t, text="review", context="topic", label="stars"), {"review": "a", "topic": "nets"}
    for inputs in (["a"], [{"text": "a"}], [whole, {"review": "b"}], [chat("a")]):
        with pytest.raises(jl.InputError, match=r"'topic' as context.* 1 of"):
            read_by(adapter, inputs)
    found = read_by(adapter, [whole, {"review": "b", "topic": ""}])
    assert "nets" in found[0] and found[1] == "b"
    assert read_by(adapter, [{"text": "a", "topic": "nets"}]) == found[:1]
    assert read_by(adapter, jl.data.load_inputs(["a"], t.tokenizer, add_eos=False)) == ["a"]


def test_built_in_rewards_are_recorded_however_they_are_given(t):
    data = jl.load_data([{"prompt": "1+1=", "answer": 2}], t.tokenizer, objective="grpo")
    for reward, recorded in (
        (jl.rl.last_number, [["last_number", 1]]),
        (("last_number", 2), [["last_number", 2]]),
        (("last_number", jl.rl.exact_match), [["last_number", 1], ["exact_match", 1]]),
        ({"sum": (jl.rl.last_number, 0.5)}, {"sum": ["last_number", 0.5]}),
        ({"sum": "last_number", "own": len}, ()),
    ):
        objective = jl.objectives.GRPO(reward=reward)
        settings = with_rewards(run_format(t.model, t.adapter, data, objective), objective).objective
        assert trained_objective(json.loads(json.dumps(settings))).reward == recorded
    with pytest.raises(jl.InputError, match="not built in"):
        trained_objective({"name": "grpo", "reward": {"last_number": ["theirs.py:run", 1]}})


def test_a_head_reads_reasoning_as_its_template_writes_it(t):
    template = TEMPLATE.replace("m['content']", "m.content.split('</think>')[-1]")
    tokenizer, thought = jl.load_tokenizer(t.folder, chat_template=template), "<think>\nHm.\n</think>A"
    pairs, messages = [{"prompt": chat("Q"), "chosen": thought, "rejected": "B"}], chat("Q", thought)
    labelled = [{"messages": messages, "label": name} for name in "ab"]
    for data in (
        jl.load_data(pairs, tokenizer, objective="reward"),
        jl.load_data(labelled, tokenizer, objective="classify"),
        jl.data.load_inputs([messages], tokenizer),
    ):
        assert tokenizer.decode(data[0].tokens[0].tolist()) == "u:Qa:A"
    with pytest.raises(jl.InputError, match="objective='reward'"):
        jl.train(t.model, t.adapter, jl.load_data(pairs * 2, tokenizer).split(0.5)[0], objective="reward")
    kept = jl.load_data(pairs, tokenizer, keep_reasoning=True)
    jl.objectives.Reward().check(t.model, t.reward, kept)
    assert "Hm." in tokenizer.decode(kept[0].tokens[0].tolist())
