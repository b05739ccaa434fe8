"""Preference losses and gradients against TRL's trainers, and against the papers' formulas in float64."""

import types

import numpy as np
import pytest

pytest.importorskip("trl")

import datasets
import tokenizers
import torch
import transformers
import trl

import jaxlora as jl
from jaxlora.objectives import DPO, Reward
from tests.objectives.packed import assert_close, measure, pairs
from tests.parity import reference
from tests.tiny import trained_adapter

PAD, EOS = 0, 1
PAIRS = [pair | {side: [*pair[side], EOS] for side in ("chosen_ids", "rejected_ids")} for pair in pairs()]
CLASSIFIER = {"kind": transformers.AutoModelForSequenceClassification, "num_labels": 1, "pad_token_id": PAD}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    reference.write_reference(folder)
    return folder


def both_sides(folder, scratch, *, seed=0, head=False):
    model = jl.load_model(folder)
    adapter = trained_adapter(model, seed, task_type="SEQ_CLS" if head else None)
    jl.save_adapter(adapter, scratch / str(seed))
    return model, adapter, reference.load_reference(folder, scratch / str(seed), **(CLASSIFIER if head else {}))


def trainer_for(kind, settings, peer, scratch, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(96)}, "<2>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<1>")
    unused = datasets.Dataset.from_list([{"prompt": "<3>", "chosen": " <4>", "rejected": " <5>"}])
    args = settings(output_dir=scratch, use_cpu=True, bf16=False, report_to="none", **options)
    return kind(model=peer, args=args, train_dataset=unused, processing_class=tokenizer)


def assert_same(ours, peer, loss):
    assert ours[0] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(ours[1], reference.gradients(peer, loss))


@pytest.mark.parametrize(("loss", "beta"), [("sigmoid", 0.1), ("ipo", 0.3), ("hinge", 0.5)])
def test_dpo_from_a_continued_adapter(folder, tmp_path, loss, beta):
    model, start, peer = both_sides(folder, tmp_path)
    trainer = trainer_for(trl.DPOTrainer, trl.DPOConfig, peer, tmp_path, loss_type=[loss], beta=beta)
    # TRL has now frozen a copy of the starting adapter. The policy moves on from it.
    moved = trained_adapter(model, 1)
    with torch.no_grad():
        for name, tensor in reference.trainable(peer).items():
            tensor.copy_(torch.tensor(moved.tensors()[name]))
    expected = trainer.compute_loss(peer, trainer.data_collator(PAIRS))

    ours = measure(DPO(loss=loss, beta=beta), model, moved, PAIRS, reference=start)
    assert_same(ours, peer, expected)
    logged = trainer._metrics["train" if peer.training else "eval"]
    names = {"chosen_reward": "chosen", "rejected_reward": "rejected", "margin": "margins", "accuracy": "accuracies"}
    assert ours[2] == pytest.approx({name: logged[f"rewards/{key}"][0] for name, key in names.items()}, abs=1e-4)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_reference_free_losses(folder, tmp_path, loss):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    model, adapter, peer = both_sides(folder, tmp_path)
    peer.double()

    def mean_logprob(prompt, answer):
        return -reference.summed_loss(peer, [prompt + answer], [len(prompt)]) / len(answer)

    chosen, rejected = (
        torch.stack([mean_logprob(pair["prompt_ids"], pair[side]) for pair in PAIRS])
        for side in ("chosen_ids", "rejected_ids")
    )
    settings = types.SimpleNamespace(
        accelerator=types.SimpleNamespace(device="cpu"),
        **{"beta": 0.7, "loss_type": "simpo", "simpo_gamma": 0.3, "label_smoothing": 0.0, "alpha": 0.0},
    )
    if loss == "simpo":
        formula = torch.log1p(torch.exp(0.3 - 0.7 * (chosen - rejected)))
        theirs = CPOTrainer.cpo_loss(settings, chosen, rejected)[0]
    else:
        odds = [side.exp() / (1 - side.exp()) for side in (chosen, rejected)]
        formula = -chosen + 0.7 * torch.log1p(odds[1] / odds[0])
        theirs = -chosen - ORPOTrainer.odds_ratio_loss(settings, chosen, rejected)[0]
    torch.testing.assert_close(theirs.double(), formula, rtol=1e-6, atol=1e-6)
    # Most rows of this layout are padding, where ORPO's odds have no finite value.
    layout = jl.Layout(row_length=64, rows_per_device=8)
    ours = measure(DPO(loss=loss, beta=0.7, gamma=0.3), model, adapter, PAIRS, layout=layout)
    assert_same(ours, peer, formula.mean())


def test_reward_with_margins_and_centring(folder, tmp_path):
    model, adapter, peer = both_sides(folder, tmp_path, head=True)
    trainer = trainer_for(trl.RewardTrainer, trl.RewardConfig, peer, tmp_path, center_rewards_coefficient=0.2)
    records = [pair | {"margin": index / 4} for index, pair in enumerate(PAIRS)]
    whole = [
        each | {side: each["prompt_ids"] + each[side] for side in ("chosen_ids", "rejected_ids")} for each in records
    ]
    expected = trainer.compute_loss(peer, trainer.data_collator(whole))

    ours = measure(Reward(center=0.2), model, adapter, records)
    assert_same(ours, peer, expected)
    logged = trainer._metrics["train" if peer.training else "eval"]
    assert [ours[2][name] for name in ("accuracy", "margin")] == pytest.approx(
        [logged[name][0] for name in ("accuracy", "margin")], abs=1e-4
    )


@pytest.mark.parametrize("writer", ["jaxlora", "peft"])
def test_reward_scores_in_both_directions(folder, tmp_path, writer):
    model, adapter, peer = both_sides(folder, tmp_path, head=True)
    if writer == "peft":
        base = reference.load_reference(folder, **CLASSIFIER)
        peer = reference.write_peft_adapter(base, tmp_path / "peft", task_type="SEQ_CLS", target_modules="all-linear")
        adapter = jl.load_adapter(tmp_path / "peft", model)
    chats = [[*pair["prompt_ids"], EOS, *pair["chosen_ids"]] for pair in PAIRS]
    expected = [reference.logits(peer, [chat])[0, 0] for chat in chats]
    scores = jl.score(model, None, [{"input_ids": chat} for chat in chats], adapter=adapter)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
