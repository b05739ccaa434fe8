"""Whole runs of GRPO and KTO beside TRL's trainers, and classifiers beside PEFT's."""

import numpy as np
import optax
import pytest

pytest.importorskip("trl")

from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl

import jaxlora as jl
from jaxlora.objectives import GRPO, KTO
from tests.inference import player
from tests.parity import reference
from tests.tiny import trained_adapter

EOS, STEPS, RATE = 1, 4, 0.3
TEXTS = ["w3 w4 w5", "w6 w7", "w3 w4 w9 w10 w11", "w8", "w2 w9", "w11 w5 w5", "w7 w7 w7", "w10 w3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A vocabulary so small that many answers stop, and some start alike."""
    folder = tmp_path_factory.mktemp("base")
    reference.write_reference(folder, vocab_size=12, eos_token_id=EOS, bos_token_id=None, pad_token_id=None)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(2, 12)} | {"<p>": 0, "</s>": 1}, "w2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder


def ours(folder, scratch, records, name, objective, batch_size):
    model = jl.load_model(folder)
    start = trained_adapter(model, target_modules=["v_proj", "up_proj"])
    jl.save_adapter(start, scratch / "start")
    data = jl.load_data(records, jl.load_tokenizer(folder), objective=name)
    config = jl.TrainConfig(
        steps=STEPS, batch_size=batch_size, shuffle=False, max_grad_norm=None, devices=1, progress=False
    )
    return start, jl.train(model, start, data, config, objective=objective, optimizer=optax.sgd(RATE))


def assert_same_run(folder, scratch, start, run, records, kind, settings, **options):
    """With plain descent, the change in the adapter is the sum of the gradients."""
    peer = reference.load_reference(folder, scratch / "start")
    fixed = {
        "max_steps": STEPS,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "optim": "sgd",
        "max_grad_norm": 0,
    }
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = getattr(trl, f"{kind}Config")(
        scratch, use_cpu=True, bf16=False, gradient_checkpointing=False, **fixed, **quiet, **settings
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        peer,
        args=config,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        **options,
    )
    trainer.train()
    logged, before = trainer.state.log_history[:STEPS], start.tensors()
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose([x[name] for x in run.history], [x[name] for x in logged], rtol=2e-4, atol=2e-6)
    theirs = {
        name: x.detach().numpy() - before[name] for name, x in reference.trainable(peer).items() if name in before
    }
    reference.assert_same_tensors({name: x - before[name] for name, x in run.adapter.tensors().items()}, theirs, 2e-4)
    return logged


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({}, {}),
        (
            {
                "loss": "grpo",
                "beta": 0.3,
                "temperature": 0.7,
                "iterations": 2,
                "epsilon_low": 0.02,
                "epsilon_high": 0.05,
            },
            {
                "loss_type": "grpo",
                "beta": 0.3,
                "temperature": 0.7,
                "num_iterations": 2,
                "epsilon": 0.02,
                "epsilon_high": 0.05,
            },
        ),
        (
            {"loss": "dr_grpo", "scale_rewards": "none", "ratio": "sequence", "iterations": 2, "epsilon_low": 0.01},
            {"loss_type": "dr_grpo", "scale_rewards": "none", "importance_sampling_level": "sequence"}
            | {"num_iterations": 2, "epsilon": 0.01},
        ),
        (
            {"scale_rewards": "batch", "mask_truncated": True},
            {"scale_rewards": "batch", "mask_truncated_completions": True},
        ),
    ],
    ids=["dapo", "grpo", "dr_grpo", "masked"],
)
def test_grpo_on_the_same_answers(folder, tmp_path, settings, theirs):
    records, drawn = [{"prompt": text, "flat": n == 1} for n, text in enumerate(TEXTS)], []

    def varied(completion_ids, flat, **_):
        return [0.0 if same else float(sum(ids) % 5) for ids, same in zip(completion_ids, flat, strict=True)]

    def partial(completion_ids, flat, **_):
        return [
            None if same or ids[0] % 3 == 0 else len(ids) / 4 for ids, same in zip(completion_ids, flat, strict=True)
        ]

    def noted(completion_ids, flat):
        drawn.append(completion_ids)
        return varied(completion_ids, flat)

    objective = GRPO(reward=[noted, (partial, 0.5)], generations=4, max_new_tokens=9, **settings)
    start, run = ours(folder, tmp_path, records, "grpo", objective, 2)
    assert {ids[-1] == EOS for batch in drawn for ids in batch} == {False, True}

    def replay(prompts, trainer):
        answers = drawn.pop(0)
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": answers,
            "logprobs": None,
        }

    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 9}
    config = sizes | {"shuffle_dataset": False, "reward_weights": [1, 0.5]} | theirs
    options = {"reward_funcs": [varied, partial], "rollout_func": replay}
    logged = assert_same_run(folder, tmp_path, start, run, records, "GRPO", config, **options)
    for own, their in {
        "reward": "reward",
        "rewards/partial": "rewards/partial/mean",
        "answer_length": "completions/mean_length",
    }.items():
        assert run.history[0][own] == pytest.approx(logged[0][their], rel=1e-5)
    assert run.history[0]["logprob_gap"] < 1e-5
    if "iterations" in settings:
        assert run.history[0]["clipped"] == 0 < run.history[1]["clipped"]
    else:
        assert settings or run.history[0]["entropy"] == pytest.approx(logged[0]["entropy"], rel=1e-4)
    if "beta" in settings:
        assert run.history[3]["kl"] == pytest.approx(logged[3]["kl"], rel=1e-3)


def test_grpo_with_tools(tmp_path, monkeypatch):
    """TRL gets only the sampled turns. It reads the calls, runs them, joins the ids and masks results itself."""
    folder, turns, seen = tmp_path / "base", {}, []
    reference.write_reference(
        folder, vocab_size=player.VOCABULARY, eos_token_id=player.END, max_position_embeddings=2048
    )
    player.write_words(folder, (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text())
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setitem(trl.chat_template_utils.qwen3_template, "start_anchor", "<|im_start|> assistant")  # As decoded.

    def noted(prompts, completions, completion_ids, environments, **_):
        results = [[(x["name"], x["content"]) for x in each if x["role"] == "tool"] for each in completions]
        seen.append(list(zip(prompts, results, completion_ids, [each.total for each in environments], strict=True)))
        return [len(each) / 3 for each in results]

    def draw(self, *args, **options):
        rollout = own_draw(self, *args, **options)
        for each in (each for group in rollout for each in group):
            starts = np.flatnonzero(np.diff(each.sampled, prepend=False, append=False)).reshape(-1, 2)
            for start, end in starts:
                turns.setdefault(tuple(each.tokens[:start].tolist()), []).append(each.tokens[start:end].tolist())
        return rollout

    own_draw = jl.Trainer.draw
    monkeypatch.setattr(jl.Trainer, "draw", draw)
    tools = {"tools": [player.fail], "environment": player.Counter, "max_turns": 3}
    objective = GRPO(reward=noted, generations=4, max_new_tokens=200, beta=0.3, iterations=2, **tools)
    start, run = ours(folder, tmp_path, player.RECORDS, "grpo", objective, 2)
    count = len(seen)

    def replay(self, prompt_ids, *args, **options):
        return [turns[tuple(ids)].pop(0) for ids in prompt_ids], None, None

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", replay)
    config = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 200}
    config |= {"shuffle_dataset": False, "max_tool_calling_iterations": 2, "beta": 0.3, "num_iterations": 2}
    options = {"reward_funcs": noted, "tools": [player.fail], "environment_factory": player.Counter}
    logged = assert_same_run(folder, tmp_path, start, run, player.RECORDS, "GRPO", config, **options)
    assert seen[:count] == seen[count:] and not any(turns.values())
    for name in ("reward", "tools/call_frequency", "tools/failure_frequency"):
        assert 0 < run.history[0][name] == pytest.approx(logged[0][name], rel=1e-5)
    assert max(each["logprob_gap"] for each in run.history) < 1e-5


def test_kto(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)  # TRL has no setting for this.
    records = [
        {"prompt": a, "completion": f" {b}", "label": n % 3 > 0}
        for n, (a, b) in enumerate(zip(TEXTS, TEXTS[::-1], strict=True))
    ]
    settings = {"beta": 0.5, "desirable_weight": 1.3, "undesirable_weight": 0.7}
    start, run = ours(folder, tmp_path, records, "kto", KTO(**settings), 4)
    config = settings | {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    logged = assert_same_run(folder, tmp_path, start, run, records, "KTO", config)
    assert [x["kl"] for x in run.history] == pytest.approx([x["kl"] for x in logged], abs=1e-4)
    assert max(x["kl"] for x in logged) > 0.01


def test_a_classifier_goes_to_peft_and_back(folder, tmp_path):
    records = [{"text": text, "label": ["red", "green", "blue"][n % 3]} for n, text in enumerate(TEXTS)]
    start, run = ours(folder, tmp_path, records, "classify", "classify", 8)
    model, tokenizer = jl.load_model(folder), jl.load_tokenizer(folder)
    jl.save_adapter(run.adapter, tmp_path / "ours")
    options = {"kind": transformers.AutoModelForSequenceClassification, "num_labels": 3, "pad_token_id": 0}
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    base = reference.load_reference(folder, **options)
    written = reference.write_peft_adapter(base, tmp_path / "theirs", task_type="SEQ_CLS", target_modules="all-linear")
    labels = torch.tensor([["blue", "green", "red"].index(each["label"]) for each in records])
    for name, peer in {
        "theirs": written,
        "ours": reference.load_reference(folder, tmp_path / "ours", **options),
    }.items():
        expected, adapter = peer(**inputs, labels=labels), jl.load_adapter(tmp_path / name, model)
        found = jl.score(model, tokenizer, TEXTS, adapter=adapter)
        np.testing.assert_allclose([each.logits for each in found], expected.logits.detach(), atol=1e-4)
    assert adapter.classes == ("blue", "green", "red") and not start.classes
    data = jl.load_data(records, tokenizer, objective="classify")
    measured = jl.evaluate(model, data, adapter=adapter, objective="classify", devices=1)
    assert measured["loss"] == pytest.approx(expected.loss.item(), rel=1e-4)
    assert measured["accuracy"] == (expected.logits.argmax(-1) == labels).float().mean().item()
