"""GRPO, generation and the commands with tools and environments, on a tiny model."""

import asyncio
import io
import itertools
import json
import random
import signal
import threading
import time

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference import decode_loop
from jaxlora.inference.episodes import Episode
from jaxlora.inference.turns import TurnDecoder
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.objectives import GRPO
from tests.cli.conftest import cli  # noqa: F401
from tests.inference import player as p
from tests.training.toy import bits

SIZES = {"generations": 4, "max_new_tokens": 64}
HYBRID = {"model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
HYBRID |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


def config(**changes):
    return jl.TrainConfig(**{"steps": 2, "batch_size": 2, "devices": 1, "progress": False, "row_length": 320} | changes)


def sample(t, **options):
    trainer = jl.Trainer(t.model, t.adapter, config())
    rollout = trainer.sample(next(trainer.updates(t.data)), **SIZES | options)
    return trainer, rollout, [each for group in rollout for each in group]


def drawn(trajectories):
    return [(each.tokens.tobytes(), each.logprobs.tobytes()) for each in trajectories]


def slow_add(seed, words=lambda n: 1):
    delays = random.Random(seed)

    async def add(n: int) -> str:
        await asyncio.sleep(delays.choice([0, 0.01, 0.05]))
        return " ".join(p.add((n + place) % 3) for place in range(words(n)))

    add.__doc__ = p.add.__doc__
    return add


@pytest.mark.parametrize("family", [{}, HYBRID], ids=["attention", "recurrent with experts"])
def test_a_row_keeps_its_cache_and_its_bits_however_long_tools_take(family):
    t = p.player(json.dumps(family)) if family else p.player()
    trainer, rollout, found = sample(t, tools=[p.add, p.fail])
    assert max(len(each.answer.messages) for each in found) > 4
    trained = trainer.logprobs(trainer.pack(rollout))
    for number, each in enumerate(found):
        np.testing.assert_allclose(trained[number], each.logprobs, atol=2e-5)
        # Runs of sampled tokens are the turns, and each but the last ends in the stop token.
        pairs = zip(each.tokens.tolist(), each.sampled, strict=True)
        turns = [[token for token, _ in run] for drew, run in itertools.groupby(pairs, lambda x: x[1]) if drew]
        assert len(turns) == sum(message["role"] == "assistant" for message in each.answer.messages)
        assert all(turn.count(p.END) == 1 and turn[-1] == p.END for turn in turns[:-1])
    for seed in range(2):
        assert drawn(sample(t, tools=[slow_add(seed), p.fail])[2]) == drawn(found)


@pytest.fixture
def chunks(monkeypatch):
    """How many tokens a row has read in each chunk."""
    sizes, original = set(), decode_loop.give_rows
    monkeypatch.setattr(
        decode_loop, "give_rows", lambda *args: sizes.update((args[-1] >= 0).sum(-1).tolist()) or original(*args)
    )
    return sizes


def long_add(seed):
    """With the template's five tokens, a result fills most of a chunk, or one and a little more."""
    return slow_add(seed, lambda n: {1: 23, 2: 30}[n])


@pytest.mark.parametrize("window", [None, 50], ids=["full", "a window that fills"])
def test_long_results_are_read_in_chunks_with_the_same_bits_however_long_tools_take(window, chunks):
    t = p.player(json.dumps({"model_type": "mistral", "sliding_window": window})) if window else p.player()
    trainer, rollout, found = sample(t, tools=[long_add(0), p.fail], max_new_tokens=160)
    assert {0, 28, 32} <= chunks and max(len(each.tokens) for each in found) > 100
    trained = trainer.logprobs(trainer.pack(rollout))
    for number, each in enumerate(found):
        np.testing.assert_allclose(trained[number], each.logprobs, atol=2e-5)
    for seed in (1, 2):
        assert drawn(sample(t, tools=[long_add(seed), p.fail], max_new_tokens=160)[2]) == drawn(found)


@pytest.mark.parametrize("kernels", [None, GpuKernels()], ids=["cpu", "gpu"])
def test_generation_draws_the_same_tokens_after_chunks_as_after_single_steps(kernels, chunks, monkeypatch):
    t, options = p.player(), {"temperature": 1, "repetition_penalty": 1.5, "max_new_tokens": 160, "details": True}
    given = t.model.replace(kernels=kernels or t.model.kernels), t.tokenizer, [x["prompt"] for x in p.RECORDS] * 2
    found = jl.generate(*given, tools=[long_add(0), p.fail], **options)
    assert 32 in chunks
    monkeypatch.setattr(TurnDecoder, "_chunk_pays", lambda *_: False)
    assert jl.generate(*given, tools=[long_add(0), p.fail], **options) == found


def test_other_rows_go_on_while_a_tool_runs(monkeypatch):
    calls, later, overtaken, own_add = itertools.count(), threading.Event(), [], Episode.add

    def noting(self, *args, **options):
        if self.exchange.messages:  # It has read a result, and is sampling again.
            later.set()
        return own_add(self, *args, **options)

    async def add(n: int) -> str:
        if not next(calls):
            overtaken.append(await asyncio.to_thread(later.wait, 20))
        return p.add(n)

    add.__doc__ = p.add.__doc__
    monkeypatch.setattr(Episode, "add", noting)
    sample(p.player(), tools=[add, p.fail])
    assert overtaken == [True]


def test_observations_may_differ_within_a_group_and_an_environment_may_reply():
    lengths = itertools.cycle([0, 3, 40])

    class Uneven(p.Game):
        def reset(self, seed, **record):
            super().reset(**record)
            self.seed, self.words = seed, next(lengths)
            return " two" * self.words

    t = p.player()
    trainer, rollout, found = sample(t, environment=Uneven, max_turns=3)
    trained = trainer.logprobs(trainer.pack(rollout))
    for number, each in enumerate(found):
        np.testing.assert_allclose(trained[number], each.logprobs, atol=2e-5)
        prompt = t.data.fields(rollout.indices[number // 4]).prompt[0]["content"] + " two" * each.environment.words
        text = f"? <|im_start|> ? {prompt} <|im_end|> <|im_start|> assistant"
        assert t.tokenizer.decode(each.tokens[: each.sampled.argmax()], skip_special_tokens=False) == text
    assert [len({each.environment.seed for each in part}) for part in (*rollout, found)] == [1, 1, 2]
    assert {"role": "user", "content": "one two"} in [x for each in found for x in each.answer.messages]
    assert max(sum(x["role"] == "assistant" for x in each.answer.messages) for each in found) == 3
    assert {"stop", "tool_calls"} <= {each.answer.finish_reason for each in found}


def test_reset_gets_a_text_prompt_as_messages_in_training_and_in_generation():
    t, seen = p.player(), []

    class Noting(p.Counter):
        def reset(self, prompt, **record):
            seen.append(prompt)
            return super().reset(**record)

    data = jl.load_data([{"prompt": "one", "answer": 0}] * 2, t.tokenizer, objective="grpo", chat=True)
    trainer = jl.Trainer(t.model, t.adapter, config())
    trainer.sample(next(trainer.updates(data)), **SIZES, environment=Noting)
    jl.generate(t.model, t.tokenizer, data, environment=Noting, max_new_tokens=64)
    assert seen == [[{"role": "user", "content": "one"}]] * (2 * 4 + 2)


def test_an_observation_may_take_answers_past_the_length_at_which_rope_changes():
    class Wordy(p.Counter):
        def reset(self, **record):
            super().reset(**record)
            return " two" * 50

    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    family = {"head_dim": 8, "rope_scaling": rope, "original_max_position_embeddings": 80}
    trainer, rollout, found = sample(p.player(json.dumps(family)), environment=Wordy)
    assert min(lengths := [len(each.tokens) for each in found]) < 80 < max(lengths)
    together = trainer.logprobs(trainer.pack(rollout))
    alone = trainer.logprobs(trainer.pack([[each] for each in found]))
    for number in range(len(found)):
        np.testing.assert_allclose(together[number], alone[number], atol=2e-5)


def turns_taken(completions, **_):
    return [len(each) / 10 for each in completions]


def sees_total(environments, prompts, answer):
    assert [x[-1]["content"].endswith(" two" * n) for x, n in zip(prompts, answer, strict=True)] == [True] * len(answer)
    return [each.total for each in environments]


def train(out=None, *, callbacks=(), branch_from=None, settings={}, **changes):  # noqa: B006
    t, given = p.player(), {"reward": [turns_taken, (sees_total, 0)], "tools": [p.fail], "environment": p.Game}
    objective = GRPO(**given | SIZES | {"iterations": 2} | changes)
    options = {"objective": objective, "callbacks": callbacks, "branch_from": branch_from}
    return jl.train(t.model, t.adapter, t.data, config(**{"steps": 4, "out": out, "keep": 9} | settings), **options)


def test_a_run_reports_resumes_and_branches(tmp_path):
    whole = train()
    assert max(each["logprob_gap"] for each in whole.history) < 1e-5 and whole.history[0]["grad_norm"] > 0
    first = whole.history[0]
    failed = first["tools/errors"] + first["tools/overlong"]
    assert failed == pytest.approx(first["tools/failure_frequency"] * first["tools/call_frequency"] * 8)
    assert first["tools/errors"] > 0 and first["turns"] > 1
    shown = whole.samples[0]
    assert shown["reference"] in (0, 1, 2)
    for each in shown["answers"]:
        assert each["rewards"]["turns_taken"] == pytest.approx(len(each["messages"]) / 10)
        assert each["reward"] == pytest.approx(each["rewards"]["turns_taken"] + each["rewards"]["Game"])
    assert "assistant: " in repr(whole.samples) and "tool: " in repr(whole.samples) and "Game " in repr(whole.samples)

    out = tmp_path / "run"
    assert train(out, callbacks=[lambda run: run.step == 3 and run.stop()], settings={"save_every": 1}).step == 3
    with pytest.raises(jl.InputError, match="the list of tools differs"):
        train(out, tools=[])
    with pytest.raises(jl.InputError, match="sampled with other settings"):
        train(tmp_path / "branch", branch_from=out, temperature=0.5)
    assert bits(train(out).adapter) == bits(whole.adapter)
    branch = train(tmp_path / "branch", branch_from=out / "checkpoints" / "step-00000002", max_turns=1, top_k=9)
    assert [each["turns"] for each in branch.history] == [first["turns"]] * 2 + [1, 1]

    figure = pytest.importorskip("matplotlib.figure").Figure
    assert list(whole.plot(ax=figure().subplots()).lines[0].get_ydata()) == [each["reward"] for each in whole.history]
    names = ["turns", "entropy"]
    assert [ax.get_ylabel() for ax in whole.plot(names, ax=figure().subplots(2))] == names


def test_two_devices_and_a_sharded_base_play_the_same_episodes():
    t, objective = p.player(), GRPO(tools=[p.fail], environment=p.Game, **SIZES)
    alone = jl.evaluate(t.model, t.data, adapter=t.adapter, objective=objective, devices=1)
    for model in (t.model, jl.load_model(t.folder, shard=True, devices=2)):
        assert jl.evaluate(model, t.data, adapter=t.adapter, objective=objective, devices=2) == pytest.approx(alone)


def test_a_fault_in_an_environment_ends_the_run_with_a_checkpoint(tmp_path):
    resets = itertools.count()

    class Game(p.Game):
        def reset(self, **record):
            return super().reset(**record) if next(resets) < 8 else 1 / 0

    with pytest.raises(jl.TrainingError, match=r"Game.reset raised ZeroDivisionError.*after step 2"):
        train(tmp_path, environment=Game)
    assert jl.load_run(tmp_path).checkpoints == [2]


def test_generate_and_the_commands(cli, tmp_path, monkeypatch):  # noqa: F811
    t, threads = p.player(), set()

    def add(n: int) -> str:
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # As tools with a timeout of their own do.
        threads.add(threading.current_thread())
        time.sleep(0.01)
        return p.add(n)

    add.__doc__ = p.add.__doc__
    for seed in range(50):
        options = {"tools": [add, p.fail], "temperature": 1, "max_new_tokens": 64, "seed": seed}
        answers = jl.generate(t.model, t.tokenizer, [each["prompt"] for each in p.RECORDS], details=True, **options)
        if len(answers[0].messages) > 2 and answers[0].finish_reason == "stop":
            break
    assert threads == {threading.main_thread()}
    stream = jl.stream(t.model, t.tokenizer, p.RECORDS[0]["prompt"], **options)
    assert "".join(stream) == answers[0].text and stream.messages == answers[0].messages

    flags = {"model": t.folder, "tool": [f"{p.__file__}:add", f"{p.__file__}:fail"], "max_new_tokens": 64}
    line = cli("generate", "--json", prompt="one", temperature=1, seed=seed, **flags).out
    assert json.loads(line)["messages"] == answers[0].messages
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    chatted = cli("chat", temperature=1, seed=seed, **flags)
    assert chatted.out.startswith(answers[0].text + "\n") and "tool: " in chatted.err

    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, p.RECORDS)))
    flags |= {"tool": flags["tool"][1], "environment": f"{p.__file__}:Game", "data": data, "devices": 1}
    flags |= {"objective": "grpo", "generations": 4, "max_turns": 2}
    cli("train", out=tmp_path / "a", steps=1, batch_size=2, row_length=320, rank=4, targets="up_proj", **flags)
    assert "player.py" not in "".join(x.read_text() for x in (tmp_path / "a" / "adapter").glob("*.json"))
    cli("train", config=tmp_path / "a", out=tmp_path / "b")
    assert jl.load_run(tmp_path / "b").history[0]["reward"] == jl.load_run(tmp_path / "a").history[0]["reward"]
    measured = json.loads(cli("eval", "--json", adapter=tmp_path / "a" / "adapter", **flags).out)
    assert 1 < measured["turns"] <= 2 and measured["rewards/Game"] == measured["reward"]
