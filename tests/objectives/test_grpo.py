"""GRPO through the loop: learning, resuming, devices, the work that it skips, and rewards that fail."""

import json
import math
import re
import signal

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference import decoding
from jaxlora.inference.sampling import pick_and_score, sampling
from jaxlora.objectives import GRPO
from jaxlora.rl import advantages
from tests.compiles import counting_compiles
from tests.inference.talker import chat, talker
from tests.objectives import rollout_job as job
from tests.objectives.rollout_job import PROMPTS, SEVERAL, low_tokens
from tests.training import toy
from tests.training.test_processes import run_job


def train(*arguments, **options):
    return job.train(talker().model, talker().tokenizer, *arguments, **options)


def outcome(run):
    return toy.bits(run.adapter), [
        {name: x for name, x in each.items() if "second" not in name and "sync" not in name} for each in run.history
    ]


def test_the_reward_rises_on_new_prompts_and_nothing_compiles_after_the_first_step():
    held_out = jl.load_data([f"new {n}" for n in range(6)], talker().tokenizer, objective="grpo")
    counts, lora = [], jl.LoraConfig(r=4, target_modules=["v_proj", "lm_head"])
    with counting_compiles() as compiled:
        run = train(
            lora=lora, steps=30, eval_data=held_out, eval_every=1, callbacks=[lambda _: counts.append(len(compiled))]
        )
    assert run.history[0]["eval_reward"] < 0.65 and run.history[-1]["eval_reward"] > 0.85
    assert run.history[-1]["eval_loss"] == -run.history[-1]["eval_reward"]
    assert counts[-1] == counts[0]


@pytest.mark.parametrize("stop", [1, 2, 5])
def test_a_run_resumes_to_the_same_bits_even_between_updates_on_one_batch(tmp_path, stop):
    unbroken = train(grpo=SEVERAL, steps=8)
    train(grpo=SEVERAL, steps=8, out=tmp_path, callbacks=toy.stop_at(stop))
    resumed = train(grpo=SEVERAL, steps=8, out=tmp_path)
    assert outcome(resumed) == outcome(unbroken) and list(resumed.samples) == list(unbroken.samples)
    assert [each["step"] for each in jl.load_run(tmp_path).samples] == [1, 3, 5, 7]
    assert toy.column(resumed, "examples") == [3, 3, 3, 3, 1, 1, 3, 3] and resumed.history[5]["epoch"] == 1


@pytest.mark.optimised
def test_reproducible_holds_across_devices_and_processes_and_a_kill(tmp_path):
    expected = train(grpo=SEVERAL, reproducible=True)
    assert outcome(train(grpo=SEVERAL, reproducible=True, devices=2)) == outcome(expected)
    (tmp_path / "base").symlink_to(talker().folder)
    statuses, outputs = run_job("die", tmp_path, module=job.__name__)
    assert statuses[0] != 0 and statuses[1] == -signal.SIGKILL, outputs
    assert toy.bits(train(grpo=SEVERAL, reproducible=True, out=tmp_path / "out").adapter) == toy.bits(expected.adapter)


def test_every_device_samples_and_a_sharded_base_gives_the_same_run(monkeypatch):
    expected, used, original = train(steps=2), set(), decoding.read_prompts

    def noted(*arguments):
        found = original(*arguments)
        used.update(found[0].devices())
        return found

    monkeypatch.setattr(decoding, "read_prompts", noted)
    runs = [train(steps=2, devices=2)]
    assert len(used) == 2
    sharded = jl.load_model(talker().folder, shard=True, devices=2)
    for run in [*runs, job.train(sharded, talker().tokenizer, steps=2, devices=None)]:
        assert toy.column(run, "reward") == toy.column(expected, "reward")
        np.testing.assert_allclose(toy.column(run, "grad_norm"), toy.column(expected, "grad_norm"), rtol=1e-3)


def test_a_prompt_is_read_once_and_held_once_and_a_flat_group_is_in_no_row(monkeypatch):
    train(steps=1)
    reads, rows, read_prompts, step = [], [], decoding.read_prompts, jl.Trainer.step
    monkeypatch.setattr(
        decoding, "read_prompts", lambda *args: reads.append(args[2].lengths.tolist()) or read_prompts(*args)
    )
    monkeypatch.setattr(jl.Trainer, "step", lambda self, update: rows.append(update.batches) or step(self, update))

    def reward(completion_ids, parity, trainer_state):
        return [0.1 if odd or trainer_state.global_step else float(n) for n, odd in enumerate(parity)]

    run = train(reward, steps=2, shuffle=False)
    assert reads[-6:] == [[4], [6], [8]] * 2
    assert sum(int((batch.positions == 3).sum()) for batch in rows[0]) == 2  # The first and the third prompt.
    assert sum(int((batch.sequence_id >= 0).sum()) for batch in rows[0]) == 8
    assert rows[1] == [] and toy.column(run, "flat_groups") == [1 / 3, 1]
    assert (run.history[1]["grad_norm"], run.history[1]["skipped"]) == (0, 0)


def test_a_group_that_outgrows_the_row_gives_the_same_update():
    whole, cut = (train(grpo={"max_new_tokens": 30}, steps=1, row_length=length) for length in (192, 64))
    assert whole.history[0]["grad_norm"] == pytest.approx(cut.history[0]["grad_norm"], rel=1e-4)


def test_draws_do_not_depend_on_the_batch():
    def first_answers(batch_size):
        seen = []
        train(
            lambda completions: seen.append(completions) or [0.0] * len(completions),
            steps=1,
            shuffle=False,
            batch_size=batch_size,
        )
        return seen[0]

    one, three = first_answers(1), first_answers(3)
    assert one == three[:4] and len(set(three)) == 12


def test_rollouts_draw_from_the_right_distribution():
    logits = np.random.default_rng(0).normal(0, 1, 700).astype(np.float32)
    logits[[3, 300, 699]] = 5, 6, 4.5
    odds = np.exp(logits.astype(np.float64) / 0.8)
    shares, keys = odds / odds.sum(), jax.random.split(jax.random.key(0), 4000)
    tokens, logprobs, entropies = pick_and_score(np.tile(logits, (4000, 1)), keys, sampling(0.8, None, None))
    np.testing.assert_allclose(np.bincount(tokens, minlength=700) / 4000, shares, atol=0.025)
    np.testing.assert_allclose(logprobs, np.log(shares[np.asarray(tokens)]), atol=1e-5)
    np.testing.assert_allclose(entropies, -(shares * np.log(shares)).sum(), rtol=1e-5)
    assert set(pick_and_score(np.tile(logits, (4000, 1)), keys, sampling(0.8, 2, None))[0].tolist()) == {3, 300}


def test_leave_one_out_compares_with_the_mean_of_the_other_scored_answers():
    rewards = np.array([[1, 2, 6, np.nan], [0.1, 0.1, 0.1, 0.1], [np.nan, np.nan, 3, np.nan]], np.float32)
    found = advantages(rewards, "none", leave_one_out=True)
    np.testing.assert_allclose(found[0], [1 - 4, 2 - 3.5, 6 - 1.5, 0])
    assert not found[1:].any()


def raises(prompts):
    return [1 / (text != "ababab5") for text in prompts]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (raises, "'raises' raised ZeroDivisionError .* on the prompt 'ababab5'"),
        (
            lambda prompts: [math.nan if text == "ababab5" else 0 for text in prompts],
            "'lambda' returned nan .* 'ababab5'",
        ),
        (lambda prompts: [0] * (len(prompts) - ("ababab5" in prompts)), "returned 11 values for 12 answers.* 'ab3'"),
    ],
)
def test_a_reward_that_fails_is_named_after_a_checkpoint_from_which_a_branch_goes_on(tmp_path, reward, message):
    with pytest.raises(jl.TrainingError, match=message) as caught:
        train(reward, out=tmp_path / "a", shuffle=False)
    assert caught.value.run.checkpoints == [1]
    with pytest.raises(jl.InputError, match="the list of rewards differs"):
        train(out=tmp_path / "a", shuffle=False)
    assert train(out=tmp_path / "b", shuffle=False, branch_from=tmp_path / "a").step == 5


def test_a_changed_reward_function_or_field_is_noticed(tmp_path):
    def scaled(factor):
        pattern = re.compile("[a-z]" * factor)

        def reward(completions):
            return [len(pattern.findall(text)) for text in completions]

        return reward

    train(scaled(1), steps=1, out=tmp_path)
    with pytest.raises(jl.InputError, match="the reward reward differs"):
        train(scaled(2), out=tmp_path)
    with pytest.raises(jl.InputError, match="the training data differs"):
        train(scaled(1), [each | {"parity": 0} for each in PROMPTS], out=tmp_path)
    assert train(scaled(1), steps=2, out=tmp_path).step == 2


def test_adapters_value_functions_and_functions_add_up_with_their_weights():
    t, seen = talker(), {}
    value = jl.OnlineValueFunction(32, embed_pooling="mean")
    value.train_on_many(np.random.default_rng(0).normal(size=(12, 32)), range(12))

    async def noted(prompts, completions, topic):
        seen.update(prompts=prompts, completions=completions, topic=topic)
        return [1.0] * len(prompts)

    records = [{"prompt": chat("hi"), "topic": "a"}, {"messages": chat("yo", "unused")}]
    (line,) = train(
        {"judge": (t.reward, 2), "taste": value, "one": (noted, 0)}, records, steps=1, shuffle=False
    ).history
    assert seen["topic"] == ["a"] * 4 + [None] * 4 and seen["prompts"][4] == chat("yo")
    answered = [{"prompt": a, "completion": b} for a, b in zip(seen["prompts"], seen["completions"], strict=True)]
    judge, taste = (
        jl.score(t.model, t.tokenizer, answered, adapter=t.reward),
        value.score_many(jl.embed(t.model, t.tokenizer, answered)),
    )
    assert line["rewards/judge"] == pytest.approx(judge.mean(), abs=1e-5)
    assert line["reward"] == pytest.approx(np.mean(2 * judge + taste), abs=1e-4)


def test_a_prompt_may_be_given_as_prompt_ids():
    assert jl.load_data([{"prompt_ids": [4, 5], "answer": 1}], objective="grpo")[0].tokens[0].tolist() == [4, 5]


def test_samples_stay_text(tmp_path):
    run = train(records=["<script>\x1b[2J"], steps=1, out=tmp_path)
    assert "<script>" not in run.samples._repr_html_() and "\x1b" not in repr(run.samples)
    assert json.loads((tmp_path / "samples.jsonl").read_text())["prompt"] == "<script>\x1b[2J"


@pytest.mark.parametrize(
    ("reward", "settings", "message"),
    [
        ((), {}, "There is no reward"),
        ("last_numbr", {}, "Did you mean 'last_number'"),
        ("last_number", {}, "a field named answer"),
        (lambda solution: [], {}, "must be among prompts, completions.* parity"),
        (low_tokens, {"generations": 1}, "generations"),
        (low_tokens, {"temperature": 0}, "all answers to a prompt are the same"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, reward, settings, message):
    with pytest.raises(jl.InputError, match=message):
        train(reward, grpo=settings, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_only_the_loop_takes_grpo():
    t = talker()
    with pytest.raises(jl.InputError, match="Use train"):
        jl.init_state(t.model, t.adapter, objective=GRPO(reward=low_tokens))
    with pytest.raises(jl.InputError, match="pass objective='grpo' to load_data"):
        jl.train(t.model, t.adapter, jl.load_data([{"text": "a"}], t.tokenizer), objective=GRPO(reward=low_tokens))


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        (lambda prompts: [1] * len(prompts), {}, "had the same reward"),
        (lambda prompts: [None] * len(prompts), {}, "returned None"),
        (low_tokens, {"mask_truncated": True, "top_k": 3}, "were cut off"),
    ],
)
def test_a_run_that_learns_nothing_says_why(reward, settings, cause, caplog):
    train(reward, grpo=settings)
    assert cause in caplog.text


def test_rows_that_take_turns_draw_what_a_whole_batch_does():
    together, in_turns = (train(steps=2, grpo={"sampled_at_once": rows}) for rows in (None, 5))
    assert list(together.samples) == list(in_turns.samples) and in_turns.history[1]["logprob_gap"] < 1e-5
