"""Whole reward models and classifiers, against transformers."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("peft")

import tokenizers
import torch
import transformers

import jaxlora as jl
from jaxlora.cli import main
from tests import families
from tests.data.toy import write_tokenizer
from tests.inference.talker import chat, talker
from tests.parity import reference

CLASSIFIER = transformers.AutoModelForSequenceClassification
INPUTS = [chat("Hi", "Hello b"), chat("Hi", "No"), "A calm sea.", "A calm sea. A storm."]


def write(folder, family="llama", labels=("LABEL_0",), pad=260):
    """Its tokenizer and template are not the policy's. Token 260 ends a turn, and 198 is the newline after it."""
    sizes = families.FAMILIES[family] | {"vocab_size": 264, "pad_token_id": pad, "max_position_embeddings": 512}
    reference.write_reference(folder / "language", family, **sizes)
    torch.manual_seed(0)
    model = reference.load_reference(folder / "language", kind=CLASSIFIER, id2label=dict(enumerate(labels)))
    torch.nn.init.normal_(model.score.weight)
    model.save_pretrained(folder)
    write_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast")
    return model


def expected(model, folder, inputs):
    """As the model cards of reward models do it."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = [
        (tokenizer if isinstance(each, str) else tokenizer.apply_chat_template)(each)["input_ids"] for each in inputs
    ]
    return np.concatenate([reference.logits(model, [each]) for each in ids])


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Its conversations end with its padding token, so the head is read before that."""
    folder = tmp_path_factory.mktemp("judge")
    return folder, write(folder, pad=198)


@pytest.mark.parametrize(("family", "pad"), [("llama", 260), ("llama", 198), ("qwen3", None), ("gpt2", 260)])
def test_a_reward_model_gives_transformers_scores(tmp_path, family, pad):
    theirs = write(tmp_path, family, pad=pad)
    found = jl.score(jl.load_model(tmp_path), jl.load_tokenizer(tmp_path), INPUTS)
    np.testing.assert_allclose(found, expected(theirs, tmp_path, INPUTS)[:, 0], atol=1e-4)


def test_plain_text_gets_the_eos_that_the_models_tokenizer_adds(tmp_path):
    theirs, t = write(tmp_path), talker()
    backend = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    special = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    backend.save(path)
    model = jl.load_model(tmp_path)
    found = jl.score(model, jl.load_tokenizer(tmp_path), INPUTS)
    np.testing.assert_allclose(found, expected(theirs, tmp_path, INPUTS)[:, 0], atol=1e-4)
    best = jl.best_of_n(t.model, t.tokenizer.with_defaults(chat=False), "Hi:", reward=model, n=3, max_new_tokens=4)
    texts = [f"Hi:{answer}" for answer in best.answers]
    np.testing.assert_allclose(best.scores, expected(theirs, tmp_path, texts)[:, 0], atol=1e-4)


def test_a_classifier_names_its_classes_also_when_sharded_saved_or_on_the_command_line(tmp_path, capsys):
    names = ("calm", "rough", "unknown")
    logits = expected(write(tmp_path, labels=names), tmp_path, INPUTS)
    model = jl.load_model(tmp_path, shard=True, devices=2)
    found = jl.score(model, jl.load_tokenizer(tmp_path), INPUTS)
    np.testing.assert_allclose([each.logits for each in found], logits, atol=1e-4)
    assert [each.label for each in found] == [names[number] for number in logits.argmax(-1)]
    assert jl.init_adapter(model).classes == names
    with pytest.raises(jl.InputError, match="classifies into 3 labels"):
        jl.best_of_n(talker().model, talker().tokenizer, "Hi", reward=tmp_path)

    jl.save_model(model, tmp_path / "saved")
    saved = reference.load_reference(tmp_path / "saved", kind=CLASSIFIER)
    np.testing.assert_allclose(expected(saved, tmp_path / "saved", INPUTS), logits, atol=1e-5)
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in INPUTS[2:]))
    with pytest.raises(SystemExit, match="0"):
        main(["score", "--model", str(tmp_path), "--data", str(tmp_path / "texts.jsonl")])
    assert [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()] == [x.label for x in found[2:]]


def test_it_picks_the_best_answer_of_another_model_with_its_own_template(judge, capsys):
    (folder, theirs), t = judge, talker()
    for reward in (folder, jl.load_model(folder)):
        best = jl.best_of_n(t.model, t.tokenizer, [chat("Hi")], reward=reward, n=3, max_new_tokens=4)[0]
        scores = expected(theirs, folder, [chat("Hi", answer) for answer in best.answers])[:, 0]
        np.testing.assert_allclose(best.scores, scores, atol=1e-4)
    flags = ["--prompt", "Hi", "--best-of", "3", "--max-new-tokens", "4", "--json", "--reward", str(folder)]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--model", str(t.folder), *flags])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(scores.max(), abs=1e-4)


def test_grpo_learns_from_it_counts_its_weights_and_resumes_only_with_it(judge, tmp_path):
    (folder, theirs), t = judge, talker()
    data, answers = jl.load_data([{"prompt": chat("Hi")}], t.tokenizer, objective="grpo"), []

    def noting(completions):
        answers.extend(each[0]["content"] for each in completions)
        return [0] * len(completions)

    def grpo(*rewards):
        return jl.objectives.GRPO(reward=list(rewards), generations=2, max_new_tokens=4)

    def train(reward, steps):
        config = jl.TrainConfig(steps=steps, batch_size=1, devices=1, out=tmp_path / "run")
        return jl.train(t.model, t.adapter, data, config, objective=grpo(reward, noting))

    found = train(folder, 1).history[0]["rewards/model"]
    assert found == pytest.approx(expected(theirs, folder, [chat("Hi", x) for x in answers[:2]]).mean(), abs=1e-4)
    assert train(jl.load_model(folder), 2).step == 2
    write_tokenizer(other := shutil.copytree(folder, tmp_path / "other"), "{{ messages[-1].content }}!")
    with pytest.raises(jl.InputError, match="reward model"):
        train(other, 3)

    config = jl.TrainConfig(batch_size=1, devices=1)
    alone, both = (jl.plan(t.folder, data, config, objective=grpo(each)) for each in (noting, folder))
    size = 4 * theirs.num_parameters()
    assert (both.weight_bytes - alone.weight_bytes, both.device_bytes - alone.device_bytes) == (size, size)


def test_training_goes_on_from_its_head_and_peft_loads_the_result(judge, tmp_path):
    folder, theirs = judge
    model, tokenizer, chats = jl.load_model(folder), jl.load_tokenizer(folder), INPUTS[:2]
    pair = {"prompt": chats[0][:1], "chosen": chats[0][1:], "rejected": chats[1][1:]}
    data, config = jl.load_data([pair], tokenizer, objective="reward"), jl.TrainConfig(steps=2, devices=1)
    run = jl.train(model, jl.init_adapter(model), data, config, objective="reward")
    before = expected(theirs, folder, chats)[:, 0]
    assert run.history[0]["loss"] == pytest.approx(np.logaddexp(0, before[1] - before[0]), abs=1e-4)
    assert jl.evaluate(model, data, objective="reward", devices=1)["loss"] == pytest.approx(run.history[0]["loss"])
    jl.save_adapter(run.adapter, tmp_path)
    after = expected(reference.load_reference(folder, tmp_path, kind=CLASSIFIER), folder, chats)[:, 0]
    assert not np.allclose(after, before, atol=1e-3)
    padding = transformers.AutoTokenizer.from_pretrained(tmp_path).pad_token_id
    assert padding == json.loads((tmp_path / "head_config.json").read_text())["pad_token_id"] == 198
    np.testing.assert_allclose(
        jl.score(model, tokenizer, chats, adapter=jl.load_adapter(tmp_path, model)), after, atol=1e-4
    )


def test_an_adapter_without_a_head_keeps_the_models_own(judge, tmp_path):
    folder, theirs = judge
    tuned, model = reference.write_peft_adapter(theirs, tmp_path, r=2), jl.load_model(folder)
    found = jl.score(model, jl.load_tokenizer(folder), INPUTS[:2], adapter=jl.load_adapter(tmp_path, model))
    np.testing.assert_allclose(found, expected(tuned, folder, INPUTS[:2])[:, 0], atol=1e-4)


def test_evaluate_refuses_plain_text_that_ends_otherwise_than_the_model_reads_it(judge):
    data = jl.load_data([{"prompt": "a", "chosen": "b", "rejected": "c"}], jl.load_tokenizer(judge[0]))
    with pytest.raises(jl.InputError, match="read with an EOS"):
        jl.evaluate(jl.load_model(judge[0]), data, objective="reward")


def test_what_it_cannot_do_is_refused_by_name(judge):
    model, tokenizer = jl.load_model(judge[0]), jl.load_tokenizer(judge[0])
    texts = jl.load_data([{"text": "A calm sea."}], tokenizer)
    for use in (
        lambda: jl.forward(model, [1, 2]),
        lambda: jl.generate(model, tokenizer, "Hi"),
        lambda: jl.evaluate(model, texts, devices=1),
    ):
        with pytest.raises(jl.InputError, match="is a reward model: it scores text"):
            use()
    with pytest.raises(jl.InputError, match="does not merge"):
        jl.merge(model, jl.init_adapter(model))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"id2label": {"1": "a"}}, "each number from 0"),
        ({"id2label": {"0": "a", "1": "a"}}, "the same name"),
        ({"problem_type": "multi_label_classification"}, "problem_type"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
    ],
)
def test_other_heads_are_refused_from_the_config(tmp_path, values, message):
    usual = {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(usual | values))
    with pytest.raises(jl.InputError, match=message):
        jl.load_model(tmp_path)
