"""Users' reward functions: files as modules, TRL's arguments, the event loop, and what a run checks first."""

import asyncio
import json
import sys
import textwrap

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.data.text.sides import Fields
from jaxlora.inference.answers import Answer
from jaxlora.inference.functions import running
from jaxlora.lora.chat_format import ChatFormat, with_format
from jaxlora.objectives import GRPO
from jaxlora.rl import advantages
from jaxlora.rl.calls import Answered
from jaxlora.rl.grpo import RolloutSource
from jaxlora.rl.rewards import Rewards, read_rewards
from tests.inference.talker import chat, talker
from tests.objectives import rollout_job as job
from tests.training import toy


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])


def rewards_of(given):
    return Rewards(read_rewards(None, given), None, None)


def score(given, texts=("a", "bcd")):
    answers = [Answer(text, "stop", [1]) for text in texts]
    return rewards_of(given).of([Answered(Fields("Say", {}, {}), answers)]).T.tolist()


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return folder


USES_HELPER = "from gauge import FACTOR\ndef paid(completions): return [FACTOR * len(x) for x in completions]"


def test_a_file_imports_its_own_neighbours_and_is_read_again_after_an_edit(tmp_path):
    one, two = (write(tmp_path / name, pay=USES_HELPER, gauge=f"FACTOR = {n}") for n, name in enumerate("ab", 1))
    assert score([f"{one}/pay.py:paid", f"{two}/pay.py:paid"]) == [[1, 3], [2, 6]]
    write(two, gauge="FACTOR = 5")
    assert score(f"{two}/pay.py:paid") == [[5, 15]]
    assert sorted(each.name for each in two.iterdir()) == ["gauge.py", "pay.py"]


def test_a_file_in_a_package_imports_relatively(tmp_path):
    write(tmp_path / "tariffs", __init__="", gauge="FACTOR = 3", pay=USES_HELPER.replace("gauge", ".gauge"))
    assert score(f"{tmp_path}/tariffs/pay.py:paid") == [[3, 9]]


@pytest.mark.parametrize("name", ["json", "numpy", "pay.v2", "my-pay"])
def test_a_file_of_any_name_is_run_once_and_hides_no_library(tmp_path, name):
    source = """
        import dataclasses
        seen = []
        @dataclasses.dataclass
        class Note:
            text: "str"
        def first(completions): return [seen.append(Note(x)) or 0 for x in completions]
        def second(completions): return [len(seen)] * len(completions)
    """
    write(tmp_path, **{name: source})
    assert score([f"{tmp_path}/{name}.py:first", f"{tmp_path}/{name}.py:second"]) == [[0, 0], [2, 2]]
    assert (sys.modules["json"], sys.modules["numpy"]) == (json, np)


def test_a_file_can_use_a_process_pool(tmp_path):
    source = """
        import multiprocessing
        def twice(text): return 2 * len(text)
        def pooled(completions):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(twice, completions)
    """
    assert score(f"{write(tmp_path, pooling=source)}/pooling.py:pooled") == [[2, 6]]


def test_async_rewards_share_one_loop_and_run_together():
    gate, met = asyncio.Semaphore(1), asyncio.Barrier(2)

    async def one(text):
        async with gate:
            await asyncio.sleep(0)
            return len(text)

    async def limited(completions):
        await asyncio.wait_for(met.wait(), 30)
        return await asyncio.gather(*map(one, completions))

    assert [score({"a": limited, "b": limited}) for _ in range(3)] == [[[1, 3], [1, 3]]] * 3


def test_a_reward_that_exits_is_a_failure_with_its_name(tmp_path):
    def leaves(completions):
        sys.exit(0)

    async def inner():
        sys.exit(0)

    async def leaves_later(completions):
        return await asyncio.gather(inner())

    for reward in (leaves, leaves_later, leaves_later):
        with pytest.raises(jl.InputError, match=f"'{reward.__name__}' raised SystemExit"):
            score(reward)
    with pytest.raises(jl.InputError, match=r"quits\.py raised SystemExit"):
        score(f"{write(tmp_path, quits='raise SystemExit(0)')}/quits.py:pay")


def test_the_running_reward_is_known_by_name():
    seen = []

    def plain(completions):
        return (seen.append(running()) or 0 for _ in completions[:1])

    async def waiting(completions):
        while running() != "the reward 'waiting'":
            await asyncio.sleep(0)
        return [1]

    assert score([plain, waiting], ["a"]) == [[0], [1]]
    assert seen == ["the reward 'plain'"] and running() is None


def test_totals_that_differ_only_by_rounding_are_a_flat_group():
    rewards, rng = rewards_of([(len_of, weight) for weight in (1, 0.3, 7)]), np.random.default_rng(0)
    first, second = rng.uniform(-50, 50, (2, 200, 8))
    each = np.stack([first, second, (2.9 - first - 0.3 * second) / 7], -1).astype(np.float32)
    assert np.ptp(rewards.total(each), axis=1).all()
    each[0, 3, 0] += 0.01
    each[1, 2] = np.nan
    totals = rewards.group_totals(each)
    found = advantages(totals, "group", leave_one_out=False)
    assert found[0].argmax() == 3 and not found[1:].any() and np.isnan(totals[1, 2])


def len_of(completions):
    return list(map(len, completions))


def test_a_run_gives_trls_arguments_and_keeps_what_is_logged(tmp_path):
    t, states = talker(), []

    def noting(completion_ids, trainer_state, log_metric, log_extra, **kwargs):
        states.append((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        for value in (1, 2 + 2 * trainer_state.global_step):
            log_metric("size", value)
        log_metric("loss", 99)
        log_extra("first", np.array([ids[0] for ids in completion_ids]))
        return [float(ids[0]) for ids in completion_ids]

    held_out = jl.load_data(["z"], t.tokenizer, objective="grpo")
    run = job.train(t.model, t.tokenizer, noting, steps=2, out=tmp_path, eval_data=held_out)
    assert states[:2] == [(0, 2, 0), (1, 2, 1 / 3)] and states[2][:2] == (2, 2)
    assert toy.column(run, "size") == [1.5, 2.5] and run.history[1]["eval_size"] == 3.5
    assert run.history[0]["loss_metric"] == 99 != run.history[0]["loss"]
    answers = [answer for sample in jl.load_run(tmp_path).samples for answer in sample["answers"]]
    assert len(answers) == 8 and all(answer["extra"] == {"first": answer["reward"]} for answer in answers)


def source_for(path, reward, **options):
    t = talker()
    return RolloutSource(
        GRPO(reward=reward), t.model, t.adapter, jl.load_data(path, t.tokenizer, objective="grpo", **options)
    )


@pytest.mark.parametrize("reward", ["last_number", jl.rl.last_number, "exact_match", "math"])
def test_a_late_bad_reference_is_refused_with_its_line_before_anything_is_written(tmp_path, reward):
    rows = [f"Add {n} and 2,{n + 2}" for n in range(40)]
    (path := tmp_path / "a.csv").write_text("\n".join(["question,answer", *rows, "Halve,#NUM!", "Twice,#REF!"]))
    t, out = talker(), tmp_path / "out"
    with pytest.raises(jl.InputError, match=r"a.csv, line 42: .*'#NUM!'.* 1 more \(.*line 43"):
        job.train(t.model, t.tokenizer, reward, path, out=out, shuffle=False, steps=1)
    assert not out.exists()


def test_best_of_n_checks_its_references_first():
    with pytest.raises(jl.InputError, match="Prompt 2: The right answer is 'few'"):
        jl.best_of_n(talker().model, None, ["a", "b"], reward="last_number", fields={"answer": [1, "few"]})


def test_records_without_a_reference_are_counted(caplog):
    source_for([{"question": "a", "answer": 1}, {"question": "b", "answer": ""}], "last_number")
    assert "no right answer, which get no last_number: 1 (first: The record at index 1)" in caplog.text
    with pytest.raises(jl.InputError, match="empty, as in every record"):
        source_for([{"question": "b", "answer": ""}], "last_number")


def test_a_part_of_the_question_that_nothing_reads_is_reported(caplog):
    record = {"question": "Red or blue?", "choices": ["Red", "blue"], "answer": "blue"}
    source_for([record], "exact_match")
    source_for([record | {"question": "Which?"}], len_of)
    assert "not read" not in caplog.text
    source_for([record | {"question": "Which?"}], "exact_match")
    assert "index 0: The field 'choices' is not read" in caplog.text


def test_rewards_get_the_answer_apart_from_its_reasoning_and_tags_as_trl_leaves_them():
    t, seen = talker(), {}

    def noting(completions, final_answers, reasonings):
        seen.update(completions=completions, final_answers=final_answers, reasonings=reasonings)
        return [0, 0]

    data = jl.load_data([{"prompt": chat("?"), "answer": 3}], t.tokenizer, objective="grpo")
    source, texts = (
        RolloutSource(GRPO(reward=["last_number", noting]), t.model, t.adapter, data),
        ["<think>9</think>3", "<think>3"],
    )
    tokens = [[t.tokenizer.encode_prompt(text)[1:] for text in texts]]
    found = source.score_again({"indices": [0], "tokens": tokens, "step": 0, "max_steps": 1, "batch_size": 1})
    assert found["last_number"] == [1, 0] and (seen["final_answers"], seen["reasonings"]) == (["3", ""], ["9", "3"])
    assert seen["completions"][0] == [{"role": "assistant", "content": texts[0], "reasoning_content": "9"}]


def test_a_value_function_must_say_its_pooling_before_anything_is_sampled():
    value = jl.OnlineValueFunction(32)
    value.train_on_many(np.random.default_rng(0).normal(size=(12, 32)), range(12))
    with pytest.raises(jl.InputError, match="does not say which pooling"):
        source_for(["a"], value)


def test_a_reward_adapter_reads_an_answer_as_it_was_trained_to():
    t = talker()
    judge = with_format(t.reward, ChatFormat(chat=True, system="Be fair."))
    group = Answered(Fields("Hi", {"prompt": "Hi"}, {}), [Answer("Yo", "stop", [1])])
    found = Rewards(read_rewards(t.model, judge), t.model, t.tokenizer).of([group])
    whole = [{"role": "system", "content": "Be fair."}, *chat("Hi", "Yo")]
    np.testing.assert_allclose(found[0], jl.score(t.model, t.tokenizer, [whole], adapter=t.reward), atol=1e-5)


def paid(source, text):
    ids = talker().tokenizer.encode_prompt(text)[1:]
    indices = list(range(len(source)))
    saved = {"indices": indices, "tokens": [[ids]] * len(indices), "step": 0, "max_steps": 1, "batch_size": 1}
    return source.score_again(saved)["last_number"]


def test_nested_references_are_known_or_named_and_an_object_is_never_text():
    verl = [{"prompt": chat("?"), "reward_model": {"ground_truth": str(n), "style": "rule_v3"}} for n in (3, 8)]
    for columns in ({}, {"answer": "reward_model.ground_truth"}):
        assert paid(source_for(verl, "last_number", columns=columns), "8") == [0, 1]
    with pytest.raises(jl.InputError, match=r"index 0: .*is an object.*answer=FIELD\.ground_truth"):
        source_for(verl, "last_number", columns={"answer": "reward_model"})
    own = [{"question": "?", "Info": {"gold": [{"value": 8}]}}]
    assert paid(source_for(own, "last_number", columns={"answer": "info.gold.0.value"}), "8") == [1]


def test_numbers_between_semicolons_have_a_decimal_comma(tmp_path):
    (path := tmp_path / "a.csv").write_text("question;answer\na;1234,5\nb;1.234,5\nc;1 234,50\nd;1234.5\ne;5\n")
    assert paid(source_for(path, "last_number"), "1234.5") == [1, 1, 1, 1, 0]
    for unclear in ("3.125", "3,125"):
        path.write_text(f"question;answer\na;{unclear}\n")
        with pytest.raises(jl.InputError, match=r"line 2: .*could be a decimal"):
            source_for(path, "last_number")
