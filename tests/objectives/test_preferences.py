import math

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.batch import Layout
from jaxlora.objectives import DPO, Reward
from tests.inference.talker import talker
from tests.objectives.packed import assert_close, measure, pairs, tokens
from tests.tiny import tiny_model, trained_adapter


def adapter_for(objective, model):
    return trained_adapter(model, task_type="SEQ_CLS" if isinstance(objective, Reward) else None)


@pytest.mark.parametrize("objective", [DPO(), Reward()], ids=["dpo", "reward"])
def test_a_shared_prompt_equals_separate_sequences_even_beyond_the_row_length(objective):
    model, random = tiny_model(), np.random.default_rng(1)
    long = {name: tokens(random, 40, 41) for name in ("prompt_ids", "chosen_ids", "rejected_ids")}
    ranked = {"prompt_ids": [4, 5, 6], "answers": [[7, 8], [7, 9, 9], [10]], "scores": [2, 0, 1]}
    adapter = adapter_for(objective, model)
    for records in ([*pairs(), long], [ranked]):
        loss, gradient, _ = measure(objective, model, adapter, records)
        apart = Layout(row_length=64, share_prefixes=False)
        expected_loss, expected_gradient, _ = measure(objective, model, adapter, records, layout=apart)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_close(gradient, expected_gradient)


def test_dpo_from_an_sft_adapter_starts_at_ln_2():
    model = tiny_model()
    config = jl.TrainConfig(steps=2, batch_size=6, learning_rate=1e-2, devices=1, row_length=64, progress=False)
    run = jl.train(model, trained_adapter(model), jl.load_data(pairs(), None), config, objective="dpo")
    first, second = run.history
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert second["loss"] < first["loss"] - 0.01
    assert second["margin"] == pytest.approx(second["chosen_reward"] - second["rejected_reward"], abs=1e-5)
    assert second["accuracy"] == 1


def test_a_reward_is_read_at_the_last_token_even_when_that_is_the_padding_id():
    model = tiny_model()
    adapter = adapter_for(Reward(), model)

    def margin(chosen, rejected):
        record = {"prompt_ids": [5, 0, 6], "chosen_ids": chosen, "rejected_ids": rejected}
        return measure(Reward(), model, adapter, [record])[2]["margin"]

    assert abs(margin([7, 0], [7])) > 1e-3
    assert abs(margin([7, 0, 8, 0], [7, 0, 9, 0])) > 1e-3


@pytest.mark.parametrize(
    ("objective", "records", "head", "message"),
    [
        ("dpo", [{"input_ids": [1, 2]}], False, "needs preference data, with chosen and rejected"),
        ("reward", [{"input_ids": [1, 2]}], False, "needs preference data, with chosen and rejected"),
        ("sft", pairs(), False, "This is preference data"),
        ("dpo", pairs(), True, "This is a reward adapter"),
        ("ppo", pairs(), False, "choose one of 'sft', 'dpo', 'reward'"),
    ],
)
def test_what_does_not_go_together_is_refused_and_nothing_is_written(tmp_path, objective, records, head, message):
    model = tiny_model()
    adapter = trained_adapter(model, task_type="SEQ_CLS" if head else None)
    with pytest.raises(jl.InputError, match=message):
        jl.train(model, adapter, jl.load_data(records, None), jl.TrainConfig(out=tmp_path / "a"), objective=objective)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: DPO(loss="kto"), "loss is 'kto'"), (lambda: DPO(beta=0), "beta"), (lambda: Reward(center=-1), "center")],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(jl.InputError, match=message):
        make()


def test_dpo_says_that_it_does_not_read_a_margin(caplog):
    t = talker()
    for margin in (0, 2):
        data = jl.load_data([{"prompt": "a", "chosen": "b", "rejected": "c", "margin": margin}], t.tokenizer)
        jl.objectives.DPO().check(t.model, t.adapter, data)
        assert ("'margin' is not read" in caplog.text) == bool(margin)
