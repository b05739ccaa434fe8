"""Distillation: its divergences against float64, its teachers, its share of sampled answers, and resuming."""

import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora.device_memory import bytes_of
from jaxlora.inference.tuned import Tuned
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from jaxlora.lora.sources import AdapterSource
from jaxlora.objectives import Distill, Teacher
from jaxlora.objectives.teacher import _is_same_base
from jaxlora.parallel.group import Group
from tests.compiles import counting_compiles
from tests.inference.talker import VOCABULARY, chat, talker
from tests.objectives import packed
from tests.tiny import trained_adapter, write_model
from tests.training import toy

RECORDS = [{"messages": chat(f"{n} is", "odd." if n % 2 else "even")} for n in range(7)]
RECORDS.append({"messages": chat("a", "b", "c", "d")})
SHA = "01" * 20
LORA = jl.LoraConfig(r=4, target_modules=["v_proj", "up_proj"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A wider model with the talker's tokens, whose vocabulary is padded."""
    folder = shutil.copytree(talker().folder, tmp_path_factory.mktemp("teachers") / "wide")
    return write_model(folder, seed=1, vocab_size=VOCABULARY + 6, hidden_size=64, intermediate_size=64)


@pytest.fixture(scope="module")
def teacher(folder):
    return jl.load_model(folder)


@functools.cache
def data():
    return jl.load_data(RECORDS, talker().tokenizer)


def train(teacher, on_policy=0.5, *, model=None, callbacks=(), eval_data=None, **options):
    model, objective = model or talker().model, Distill(teacher=teacher, on_policy=on_policy, max_new_tokens=6)
    defaults = {"steps": 4, "batch_size": 4, "learning_rate": 0.02, "devices": 1, "progress": False, "row_length": 64}
    own = {"objective": objective, "callbacks": callbacks, "eval_data": eval_data}
    return jl.train(model, jl.init_adapter(model, LORA), data(), jl.TrainConfig(**defaults | options), **own)


@dataclasses.dataclass(frozen=True)
class Nearness(jl.objectives.Objective):
    """A user's own: the mean squared gap between the logits."""

    teacher: Teacher

    def __call__(self, model, adapter, batch, key):
        def gap(student, teacher):
            return ((student - teacher) ** 2).mean(-1), {}

        losses, _ = jl.objectives.compare_logits(gap, model, adapter, batch, key, teacher=self.teacher)
        return jl.objectives.Loss(losses.sum(), batch.label_weight.sum())


def in_16_bits(model):
    """With its head held as a published model's is, and read in blocks that overlap, for several chunks of labels."""
    name = model.config.embedding if model.config.tie_word_embeddings else model.config.head
    bits = np.asarray(model.weights[name]["weight"]).astype(jnp.bfloat16).view(np.uint16)
    weights = model.weights | {name: {"weight": Bfloat16Weight(jnp.asarray(bits))}}
    return model.replace(weights=weights, kernels=dataclasses.replace(model.kernels, head_tile=(8, 100)))


def by_definition(student, teacher, beta):
    """Each label's divergence between two sets of logits, in float64."""
    q, p = (np.exp(z) / np.exp(z).sum(-1, keepdims=True) for z in (student, teacher))

    def kl(a, b):
        return (a * np.log(a / b)).sum(-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    return beta * kl(p, beta * p + (1 - beta) * q) + (1 - beta) * kl(q, beta * p + (1 - beta) * q)


@pytest.mark.parametrize(("beta", "temperature", "head"), [(0, 1.0, []), (1, 0.5, []), (0.3, 2.0, ["lm_head"])])
def test_the_loss_and_its_gradient_match_float64(teacher, beta, temperature, head):
    model, teacher = in_16_bits(talker().model), in_16_bits(teacher)
    adapter, theirs = trained_adapter(model, target_modules=["v_proj", *head]), trained_adapter(teacher, seed=1)
    objective = Distill(
        teacher=Tuned(teacher, talker().tokenizer, theirs), on_policy=0, beta=beta, temperature=temperature
    )
    rows = np.random.default_rng(0).integers(0, VOCABULARY, (3, 14))
    rows[1, :6] = rows[0, :6]
    records = [{"input_ids": ids, "labels": [-100] * 4 + ids[4:]} for ids in rows.tolist()]
    loss, gradient, metrics = packed.measure(objective, model, adapter, records)

    logits, backward = jax.vjp(lambda own: jl.forward(model, rows, adapter=own)[:, 3:-1], adapter)
    z, target = np.float64(logits), np.float64(jl.forward(teacher, rows, adapter=theirs))[:, 3:-1, :VOCABULARY]

    def expected(z, beta=beta):
        return by_definition(z / temperature, target / temperature, beta)

    found = [loss, metrics["forward_kl"], metrics["reverse_kl"]]
    np.testing.assert_allclose(found, [expected(z, each).mean() for each in (beta, 0, 1)], rtol=2e-5)
    slopes = np.stack([expected(z + step) - expected(z - step) for step in 1e-4 * np.eye(VOCABULARY)], -1) / 2e-4
    packed.assert_close(gradient, backward(jnp.float32(slopes / z[..., 0].size))[0].tensors())


def test_a_mixed_run_learns_compiles_once_and_resumes_to_the_same_bits(teacher, tmp_path):
    counts = []
    with counting_compiles() as compiled:
        run = train(teacher, eval_data=data(), eval_every=3, callbacks=[lambda _: counts.append(len(compiled))])
    assert counts[0] == counts[1] and counts[2] == counts[3]
    assert toy.column(run, "examples") == [4] * 4 and len(run.samples) == 4 and repr(run.samples)
    for each in run.history:  # Two of the four examples are sampled.
        assert each["sampled_labels"] * each["labels"] == pytest.approx(2 * each["answer_length"])
    objective = Distill(teacher=teacher, on_policy=0.5, max_new_tokens=6)
    before, found = (
        jl.evaluate(talker().model, data(), adapter=each, objective=objective, devices=1, row_length=64)
        for each in (jl.init_adapter(talker().model, LORA), run.adapter)
    )
    assert found["loss"] < 0.95 * before["loss"]
    assert found["loss"] == pytest.approx(run.history[-1]["eval_loss"], rel=1e-5) and found["examples"] == 8

    train(teacher, out=tmp_path, callbacks=toy.stop_at(1))
    other = teacher.replace(weights=jax.tree.map(lambda x: x * 1.01, teacher.weights))
    with pytest.raises(jl.InputError, match="the teacher differs"):
        train(other, out=tmp_path)
    assert toy.bits(train(teacher.name, out=tmp_path).adapter) == toy.bits(run.adapter)


def test_devices_and_a_sharded_quantised_teacher_give_the_same_run(folder):
    expected = train(Teacher(folder, quantize="int8"), 0, steps=2)
    sharded = jl.load_model(talker().folder, shard=True, devices=2)
    for run in (
        train(Teacher(folder, quantize="int8", shard=True), 0, steps=2, devices=2),
        train(Teacher(folder, quantize="int8", shard=False), 0, steps=2, model=sharded, devices=None),
    ):
        for name in ("loss", "grad_norm"):
            np.testing.assert_allclose(toy.column(run, name), toy.column(expected, name), rtol=1e-4)
    with pytest.raises(jl.InputError, match="sharded over other devices"):
        train(jl.load_model(folder, shard=True, devices=2))


def test_a_teacher_is_an_argument_that_is_placed_once_and_planned_for(teacher, folder, tmp_path):
    model, config = talker().model, jl.TrainConfig(batch_size=4, devices=1, row_length=64)
    jl.save_adapter(talker().adapter, tmp_path)
    own, other = (Distill(teacher=each, on_policy=0) for each in (tmp_path, folder))
    plans = [jl.plan(model.name, data(), config, lora=LORA, objective=each) for each in (own, other)]
    sizes = [bytes_of(jax.tree.leaves((model, each))) for each in (talker().adapter, teacher)]
    assert [plan.weight_bytes for plan in plans] == sizes and plans[1].device_bytes > sizes[1]

    trainer = jl.Trainer(model, jl.init_adapter(model, LORA), config)
    update = next(trainer.updates(data()))
    first = trainer.step(update, Distill(teacher=teacher, on_policy=0)).loss
    flipped = Distill(teacher=teacher.replace(weights=jax.tree.map(jnp.negative, teacher.weights)), on_policy=0)
    with counting_compiles() as compiled:
        assert abs(trainer.step(update, flipped).loss - first) > 1e-3 * first
        trainer.step(update, Distill(teacher=teacher, on_policy=0))
    assert not compiled and len(trainer.placed._teachers) == 2
    with pytest.raises(jl.InputError, match="holds the data's own answers"):
        trainer.step(update, Distill(teacher=teacher))


def test_a_saved_trainer_is_refused_with_another_teacher(teacher, tmp_path):
    def trainer(own):
        objective = own and Distill(teacher=own, on_policy=0)
        return jl.Trainer(talker().model, talker().adapter, jl.TrainConfig(devices=1), objective=objective)

    trainer(teacher).save(tmp_path)
    for same in (teacher.name, None):
        trainer(same).load(tmp_path)
    with pytest.raises(jl.InputError, match="the teacher differs"):
        trainer(talker().adapter).load(tmp_path)


def test_an_adapter_teaches_through_the_students_base_with_a_loss_of_your_own():
    t, rows = talker(), np.random.default_rng(0).integers(0, VOCABULARY, (2, 9))
    texts = jl.load_data([{"input_ids": ids} for ids in rows.tolist()])
    found = jl.evaluate(t.model, texts, objective=Nearness(Teacher(t.adapter)), devices=1)
    gaps = jl.forward(t.model, rows) - jl.forward(t.model, rows, adapter=t.adapter)
    assert found["loss"] == pytest.approx(np.mean(np.float64(gaps)[:, :-1] ** 2), rel=1e-4)


def test_a_teacher_with_the_students_name_shares_only_the_same_weights(tmp_path):
    t, group = talker(), Group(tuple(jax.devices()[:1]))
    assert Teacher(t.folder).beside(t.model, group).model is None
    assert Teacher(t.folder).beside(jl.merge(t.model, t.adapter), group).model.fingerprint == t.model.fingerprint
    origin = dataclasses.replace(t.model.origin, name="a/b", folder=tmp_path / "models--a--b" / "snapshots" / SHA)
    pinned = t.model.replace(origin=origin)
    sources = [AdapterSource(tmp_path, base="a/b", revision=each) for each in (None, SHA, SHA[::-1])]
    assert [_is_same_base(each, pinned) for each in sources] == [True, True, False]


def test_a_student_that_draws_its_unused_rows_still_learns(teacher):
    prompts = jl.load_data([f"{n} is" for n in range(8)], talker().tokenizer, objective="distill")
    objective = Distill(teacher=talker().model)
    trainer = jl.Trainer(teacher, jl.init_adapter(teacher, LORA), jl.TrainConfig(devices=1), optimizer=optax.sgd(0.1))
    rollout = trainer.sample(next(trainer.updates(prompts)), generations=1, max_new_tokens=24)
    drawn = np.concatenate([each.tokens[:-1] for (each,) in rollout])
    assert drawn.max() >= VOCABULARY and trainer.step(trainer.pack(rollout), objective).stepped


def test_a_sweeps_trial_is_the_run_with_its_settings(teacher):
    config = jl.TrainConfig(steps=2, batch_size=4, devices=1, progress=False, row_length=64)
    options = {"objective": Distill(teacher=teacher, on_policy=0.5, max_new_tokens=6), "eval_data": data()}
    found = jl.sweep(
        talker().model, LORA, data(), config, trials=[{"learning_rate": x} for x in (0.02, 1e-6)], **options
    )
    run = train(teacher, steps=2, eval_data=data())
    assert found.best.eval_loss == pytest.approx(run.history[-1]["eval_loss"], rel=1e-3)


def test_what_cannot_be_distilled_is_refused_by_name(teacher, folder, tmp_path):
    t, swapped = talker(), shutil.copytree(folder, tmp_path / "swapped")
    words = json.loads((swapped / "tokenizer.json").read_text())
    words["model"]["vocab"] |= {"a": words["model"]["vocab"]["b"], "b": words["model"]["vocab"]["a"]}
    (swapped / "tokenizer.json").write_text(json.dumps(words))
    bare = write_model(tmp_path / "bare", vocab_size=VOCABULARY + 6)
    grown = jl.load_data(RECORDS, jl.load_tokenizer(t.folder, add_tokens=["<new>"]))
    prompts, texts = jl.load_data(["a"], t.tokenizer, objective="distill"), jl.load_data([{"text": "ab"}], t.tokenizer)
    for given, examples, message in [
        (swapped, data(), "swapped has other tokens than the student: 2 differ, such as 64, which is 'a' for the"),
        (teacher, grown, "wide has other tokens.*'<new>' for the student and missing"),
        (bare, data(), "bare has a vocabulary of 264 and the student one of 258"),
        (t.reward, data(), "teacher on the student's base cannot be used. This is a reward adapter"),
        (trained_adapter(teacher), data(), "made for another base model"),
        (None, data(), "needs a teacher"),
        (teacher, prompts, "read as prompts alone"),
        (teacher, texts, "needs prompts to answer"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            jl.evaluate(t.model, examples, objective=Distill(teacher=given, on_policy=0.5), devices=1)
    trainer = jl.Trainer(t.model, t.adapter, jl.TrainConfig(devices=1))
    for update in (trainer.pack([[jl.Trajectory([1, 2], [False, True])]]), next(trainer.updates(data()))):
        with pytest.raises(jl.InputError, match="swapped has other tokens"):
            trainer.step(update, Nearness(Teacher(swapped)))
    with pytest.raises(jl.InputError, match="train_step cannot place a teacher"):
        jl.init_state(t.model, t.adapter, objective=Distill(teacher=teacher))
    for name in ("on_policy", "beta"):
        with pytest.raises(jl.InputError, match=name):
            Distill(teacher=teacher, **{name: 1.5})
