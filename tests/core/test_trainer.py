"""Loops over a `Trainer`, against `train`."""

import dataclasses
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.objectives import DPO, GRPO, SFT, Loss, label_logprobs
from jaxlora.parallel.group import Group
from jaxlora.planning import memory
from tests import tiny
from tests.core.notebook import SOURCES, own
from tests.inference.talker import chat, talker
from tests.objectives.packed import pairs
from tests.objectives.rollout_job import LORA, PROMPTS
from tests.training import toy

CONFIG = jl.TrainConfig(steps=5, batch_size=3, row_length=64, learning_rate=0.02, devices=1, progress=False)
SAMPLING = {"generations": 4, "max_new_tokens": 6}
CHATS = [chat(f"q{n}", "ab" * n + "<new>") for n in range(5)]


def changed(**settings):
    return dataclasses.replace(CONFIG, **settings)


def start(**lora):
    return jl.init_adapter(talker().model, dataclasses.replace(LORA, **lora))


def prompts(**options):
    return jl.load_data(PROMPTS, talker().tokenizer, objective="grpo", **options)


def has_letters(completions):
    return [float(sum(map(str.isalpha, text)) > 1) for text in completions]


def finish(trainer, data, objective=None, stop=None):
    for update in trainer.updates(data):
        trainer.step(update, objective)
        if trainer.steps_done == stop:
            break
    return trainer


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in ("README.md", ".export.json")}


def test_each_objective_of_the_notebook_is_short():
    assert all(len(SOURCES[name].splitlines()) < 40 for name in ("focal", "dpo", "grpo"))


@pytest.mark.optimised
@pytest.mark.parametrize("devices", [1, 2])
def test_the_notebooks_dpo_and_grpo_give_the_bytes_of_train(devices):
    model, config = talker().model, changed(devices=devices, schedule="cosine")
    adapter, data = tiny.trained_adapter(model, target_modules=["v_proj"], lora_dropout=0.1), jl.load_data(pairs())
    found, losses = own.fit(model, adapter, data, config, own.OwnDPO())
    run = jl.train(model, adapter, data, config)
    assert toy.bits(found) == toy.bits(run.adapter) != toy.bits(adapter) and losses == toy.column(run)

    found, rewards = own.grpo(model, adapter, prompts(), config, has_letters, **SAMPLING)
    run = jl.train(model, adapter, prompts(), config, objective=GRPO(reward=has_letters, **SAMPLING))
    assert toy.bits(found) == toy.bits(run.adapter) != toy.bits(adapter)
    assert rewards == pytest.approx(toy.column(run, "reward")) and max(toy.column(run, "flat_groups")) > 0


@pytest.mark.parametrize("objective", ["sft", "kto", "classify", "reward"])
def test_a_loop_saves_the_files_of_train_even_after_a_load(tmp_path, objective):
    t, tokenizer = talker(), jl.load_tokenizer(talker().folder, add_tokens=["<new>"] * (objective == "sft"))
    records = {
        "sft": CHATS,
        "reward": [{"prompt": chat(f"q{n}"), "chosen": "a", "rejected": "bb"} for n in range(5)],
    }.get(objective, [{"prompt": chat(f"q{n}"), "completion": "ab" * n + "c", "label": n % 2} for n in range(5)])
    data, adapter = jl.load_data(records, tokenizer, objective=objective, system="Be brief."), start(lora_dropout=0.1)
    jl.train(t.model, adapter, data, changed(out=tmp_path / "run"))
    finish(jl.Trainer(t.model, adapter, CONFIG), data, stop=3).save(tmp_path / "state")
    (resumed := jl.Trainer(t.model, adapter, CONFIG)).load(tmp_path / "state")
    finish(resumed, data).save(tmp_path / "state")
    (ended := jl.Trainer(t.model, adapter, CONFIG)).load(tmp_path / "state")
    for name, trainer in {"resumed": resumed, "loaded": ended, "run again": finish(ended, data)}.items():
        jl.save_adapter(trainer.adapter, tmp_path / name)
        found, expected = files_in(tmp_path / name), files_in(tmp_path / "run" / "adapter")
        assert found == {key: x for key, x in expected.items() if key in found} and "chat_format.json" in found


def test_a_loop_that_samples_resumes_to_the_same_bits_and_its_adapter_stays_on_the_devices(tmp_path, monkeypatch):
    def loop(trainer, stop=None):
        for update in trainer.updates(prompts(extras=["parity"])):
            rollout = trainer.sample(update, **SAMPLING)
            answers = trainer.pack(rollout)
            old = trainer.logprobs(answers)
            np.testing.assert_allclose(old[5], rollout[1][1].logprobs, atol=1e-5) if len(rollout) > 1 else None
            for _ in range(2):
                trainer.step(answers.with_extras(old=old), drift)
            if trainer.steps_done == stop:
                break
        return trainer

    def drift(model, adapter, batch, key):
        gains = jl.objectives.sum_by_sequence(batch, label_logprobs(model, adapter, batch) - batch.extras["old"])
        return Loss((gains * (batch.extras["parity"] - 0.3)).sum(), batch.label_weight.sum())

    config, fetched, fetch = changed(steps=8, devices=2), [], Group.fetch
    with monkeypatch.context() as patch:
        patch.setattr(Group, "fetch", lambda self, tree, *args: fetched.append(tree) or fetch(self, tree, *args))
        unbroken = loop(jl.Trainer(talker().model, start(), config))
    assert unbroken.steps_done == 8 and fetched and not any(isinstance(each, jl.Adapter) for each in fetched)
    loop(jl.Trainer(talker().model, start(), config), stop=4).save(tmp_path)
    (resumed := jl.Trainer(talker().model, start(), config)).load(tmp_path)
    assert toy.bits(loop(resumed).adapter) == toy.bits(unbroken.adapter) != toy.bits(start())


def test_only_training_on_data_moves_its_place_the_schedule_and_the_format(tmp_path):
    t, config = talker(), changed(steps=None, batch_size=2, schedule="linear")
    data, other = jl.load_data(CHATS, t.tokenizer, system="Be brief."), jl.load_data(CHATS * 3, t.tokenizer)
    trainer = jl.Trainer(t.model, start(), config)
    assert len(list(trainer.updates(other))) == 8
    for update in list(trainer.updates(data))[:2]:
        rate = trainer.step(update).learning_rate
        assert len(list(trainer.updates(other))) == 8
    assert rate == pytest.approx(0.02 * 2 / 3) and trainer.format.system == "Be brief."
    trainer.save(tmp_path)
    early = (resumed := jl.Trainer(t.model, start(), config)).updates(data)
    resumed.load(tmp_path)
    with pytest.raises(jl.InputError, match="Call load first"):
        next(early)
    assert toy.bits(finish(resumed, data).adapter) == toy.bits(jl.train(t.model, start(), data, config).adapter)


def test_a_loop_over_two_kinds_of_data_resumes_to_the_same_bits(tmp_path):
    def loop(trainer, stop=None):
        chats = jl.load_data(CHATS, talker().tokenizer)
        for update, questions in zip(trainer.updates(chats), trainer.updates(prompts(extras=["parity"])), strict=False):
            rollout = trainer.sample(questions, **SAMPLING)
            del rollout[0]
            answers = trainer.pack(rollout)
            assert sum(batch.extras["parity"].sum() for batch in answers.batches) == 4 * sum(
                group[0].fields["parity"] for group in rollout
            )
            trainer.step(answers, "sft")
            trainer.step(update)
            if trainer.steps_done == stop:
                break
        return trainer

    config = changed(steps=4, row_length=None)
    loop(jl.Trainer(talker().model, start(), config), stop=2).save(tmp_path)
    (resumed := jl.Trainer(talker().model, start(), config)).load(tmp_path)
    assert toy.bits(loop(resumed).adapter) == toy.bits(loop(jl.Trainer(talker().model, start(), config)).adapter)


def test_an_objective_that_is_defined_again_gets_its_own_reference_values():
    def defined(value):
        class Own(jl.objectives.Objective):
            needs_reference = True

            def reference(self, model, adapter, batch):
                return jax.numpy.full(batch.sequence_id.shape, value)

            def __call__(self, model, adapter, batch, key):
                return Loss(batch.reference.sum(), (batch.sequence_id >= 0).sum())

        return Own()

    update = next((trainer := jl.Trainer(talker().model, start(), CONFIG)).updates(toy.text([3, 4, 5])))
    assert [trainer.step(update, defined(value)).loss for value in (1.0, 2.0)] == [1, 2]


def test_data_that_would_train_something_else_is_refused():
    t = talker()
    texts = jl.load_data([{"text": "a", "label": name} for name in "bc"], t.tokenizer, objective="classify")
    with pytest.raises(jl.InputError, match="with_classes"):
        jl.init_state(t.model, start(), objective=jl.objectives.Classify(classes=["a", "b", "c"]), data=texts)
    records = [{"prompt": "a", "completion": "b", "label": n, "kl": 5} for n in range(2)]
    with pytest.raises(jl.InputError, match="an extra named 'kl'"):
        jl.train(t.model, start(), rated := jl.load_data(records, t.tokenizer, objective="kto", extras=["kl"]))
    with pytest.raises(jl.InputError, match="eval_data lacks the extra 'kl'"):
        jl.train(
            t.model, start(), rated, objective=reads_kl, eval_data=jl.load_data(records, t.tokenizer, objective="kto")
        )
    trainer = jl.Trainer(t.model, start(), CONFIG)
    with pytest.raises(jl.InputError, match="Give it to Trainer"):
        trainer.step(next(trainer.updates(jl.load_data(pairs()))), "reward")


def test_train_checks_its_data_once(caplog):
    jl.train(talker().model, start(), jl.load_data([each | {"margin": 1} for each in pairs()]), changed(steps=1))
    assert caplog.text.count("'margin' is not read") == 1


def reads_kl(model, adapter, batch, key):
    return Loss(batch.extras["kl"].sum(), 1)


def test_a_sharded_base_samples_and_steps_as_a_whole_one_does():
    t, config = talker(), changed(steps=2, devices=None)
    sharded = jl.load_model(t.folder, shard=True, devices=2)
    found, rewards = own.grpo(sharded, start(), prompts(), config, has_letters, **SAMPLING)
    expected, same = own.grpo(t.model, start(), prompts(), changed(steps=2), has_letters, **SAMPLING)
    assert rewards == same
    toy.assert_close(found.tensors(), expected.tensors(), atol=1e-4)


def test_your_own_trajectories_are_packed_with_only_their_sampled_tokens_as_labels():
    model, ids = tiny.tiny_model(), np.arange(1, 13)
    trainer = jl.Trainer(model, tiny.trained_adapter(model), CONFIG)
    sampled = np.isin(ids, [4, 5, 9, 12])  # Two turns of another speaker lie between them.
    update = trainer.pack(
        [[jl.Trajectory(ids, sampled), jl.Trajectory(ids[:6], sampled[:6])]] * 2, keep=[[0, 1], [1, 0]]
    )
    whole = jax.nn.log_softmax(jl.forward(model, ids, adapter=trainer.adapter))[np.arange(11), ids[1:]]
    found = trainer.logprobs(update)
    assert list(found) == [1, 2]
    np.testing.assert_allclose(found[2], whole[sampled[1:]], atol=1e-5)
    assert trainer.step(update, "sft").loss == pytest.approx(-np.hstack(list(found.values())).mean(), abs=1e-5)
    np.testing.assert_array_equal(trainer.logprobs(update, reference=True)[2], found[2])


def test_arrays_and_your_own_model_give_the_bytes_of_train():
    config = changed(batch_size=4, row_length=2, learning_rate=0.05)
    trainer = finish(jl.Trainer(toy.MODEL, toy.ADAPTER, config), toy.DATA, toy.with_dropout)
    assert toy.bits(trainer.adapter) == toy.bits(toy.train().adapter)


def test_an_objective_that_was_not_planned_for_recomputes_more_if_it_must(monkeypatch):
    monkeypatch.setattr(memory._Scratch, "_compile", lambda _, plan, batch: 2**20 if plan.remat == "full" else 2**40)
    trainer = finish(jl.Trainer(talker().model, start(), CONFIG), toy.text([3, 4, 5]), stop=1)
    assert trainer.placed.model.remat == "full"
    with pytest.raises(jl.InputError, match="give Trainer the objective"):
        finish(jl.Trainer(talker().model, start(), changed(remat="matmuls")), toy.text([3, 4, 5]))


def test_a_users_function_runs_on_two_threads_unless_jax_has_settings_for_this_one():
    seen = []

    def noted(model, adapter, batch, key):
        seen.append(jax.config.jax_default_matmul_precision)
        return SFT()(model, adapter, batch, key)

    with jax.default_matmul_precision("highest"):
        trainer = finish(jl.Trainer(talker().model, start(), changed(row_length=16)), toy.text([3, 4, 5]), noted, 1)
    assert trainer.placed.concurrent_batches == 2 and set(seen) == {"highest"}


def test_mistakes_in_a_loop_are_named(tmp_path, caplog):
    t, data = talker(), toy.text([3, 4, 5])
    trainer = finish(jl.Trainer(t.model, start(), changed(steps=1, schedule="linear")), data)
    with pytest.raises(jl.InputError, match="All 1 updates"):
        trainer.updates(data)
    with pytest.raises(jl.InputError, match="Set steps"):
        trainer.step(next(jl.batches(data)))
    trainer.save(tmp_path)
    with pytest.raises(jl.InputError, match=r"learning_rate was 0\.02"):
        jl.Trainer(t.model, start(), changed(schedule="linear", learning_rate=1)).load(tmp_path)

    trainer = jl.Trainer(t.model, start(), changed(out=tmp_path))
    assert "does not use out" in caplog.text and caplog.records[-1].levelno == logging.WARNING
    update = next(trainer.updates(data))
    for call, message in [
        (lambda: trainer.step(update.batches[0]), "Expected an update"),
        (lambda: trainer.step(update, DPO()), "needs preference data"),
        (lambda: trainer.sample(update), "objective='grpo'"),
        (lambda: trainer.step(next(trainer.updates(prompts()))), "prompts with no answers"),
        (lambda: trainer.pack([jl.Trajectory([1, 2], [0, 1])]), "a list of trajectories for each"),
        (lambda: trainer.pack([[jl.Trajectory([1, 999], [0, 1])]]), "outside the vocabulary"),
        (lambda: update.with_extras(w=[1.0]), "no number for the sequence"),
        (lambda: update.with_extras(w=np.ones((3, 2))), "one for each of its labels"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            call()
    with pytest.raises(TypeError) as caught:
        trainer.step(update, lambda model, adapter, batch, key: Loss((1 - batch.reference).sum(), 1))
    assert "needs_reference = True" in caught.value.__notes__[0]


def stored_loop():
    """tests/stored/trainer-v1 is this, saved after two steps."""
    return jl.Trainer(toy.MODEL, toy.ADAPTER, changed(batch_size=4, row_length=2, learning_rate=0.05))


def test_a_stored_trainer_goes_on(tmp_path):
    (trainer := stored_loop()).load(
        shutil.copytree(Path(__file__).parents[1] / "stored" / "trainer-v1", tmp_path / "a")
    )
    assert trainer.steps_done == 2
    toy.assert_close(finish(trainer, toy.DATA, toy.with_dropout).adapter, toy.train().adapter)


@pytest.mark.parametrize("way", ["plain", "placed", "jit", "jit with data"])
def test_the_adapter_of_a_train_step_loop_saves_with_its_format_or_says_how(tmp_path, way):
    t, data = talker(), jl.load_data(CHATS, talker().tokenizer, system="Be brief.")
    state = jl.init_state(t.model, start(), data=data if way == "jit with data" else None)
    step = jax.jit(jl.train_step) if "jit" in way else jl.train_step
    for batch in next(jl.batches(data, place=jax.device_put if way == "placed" else None)).batches:
        state, _ = step(t.model, state, batch)
    jl.save_state(state, tmp_path / "state")
    adapter = jl.load_state(tmp_path / "state", jl.init_state(t.model, start())).adapter
    if way == "jit":
        with pytest.raises(jl.InputError, match="data=data"):
            jl.save_adapter(adapter, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    jl.save_adapter(adapter, tmp_path / "out", data=data if way == "jit" else None)
    assert jl.load_tuned(tmp_path / "out")[1].format.system == "Be brief."


def test_an_adapter_that_jax_has_rebuilt_is_not_saved_in_silence(tmp_path, caplog):
    with pytest.raises(jl.InputError, match="After pmap"):
        jl.save_adapter(jax.tree.map(lambda x: np.stack([x, x]), talker().adapter), tmp_path, data=False)
    jl.save_adapter(jax.device_get(talker().adapter), tmp_path)
    assert "pass data=data" in caplog.text


def test_a_train_step_loop_gets_rows_for_new_tokens():
    t, data = talker(), jl.load_data(CHATS, jl.load_tokenizer(talker().folder, add_tokens=["<new>"]))
    with pytest.raises(jl.InputError, match="Give it to init_state"):
        jl.train_step(t.model, jl.init_state(t.model, start()), next(jl.batches(data)).batches[0])
    assert jl.init_state(t.model, start(), data=data).adapter.config.trainable_token_indices
