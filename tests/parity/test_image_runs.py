"""Runs on images: the tower's cache, resuming, objectives, placements and commands. The models need torch to write."""

import functools
import io
import json
import os

import numpy as np
import pytest

pytest.importorskip("peft")

import jaxlora as jl
from jaxlora.cli import main
from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError
from jaxlora.inference import feature_cache, images
from jaxlora.lora.adapter import add_head
from jaxlora.lora.chat_format import with_format
from jaxlora.rl.rewards import Answered, Rewards, read_rewards
from tests import tiny
from tests.parity import vision

PICTURES = [vision.picture(8, 8, seed) for seed in range(3)]
SFT = [{"image": PICTURES[n % 3], "question": f"{n}?", "answer": "ab"[n % 2]} for n in range(5)]
SFT.append({"question": "none?", "answer": "c"})
config = functools.partial(jl.TrainConfig, batch_size=3, learning_rate=1e-2, devices=1, row_length=128, progress=False)
# A step with few targets compiles sooner. Those with all of them are in test_images.py.
trained_adapter = functools.partial(tiny.trained_adapter, target_modules=["k_proj", "v_proj"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vision.write_checkpoint(folder := tmp_path_factory.mktemp("model"), "qwen3_vl")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jl.load_model(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return jl.load_tokenizer(folder)


@pytest.fixture(autouse=True)
def tiles_run(monkeypatch, tmp_path):
    """An empty cache, and a list that gains an entry whenever a tower runs ahead of the decoder."""
    monkeypatch.setattr(images, "feature_cache", lambda: feature_cache._in_folder(tmp_path / "features"))
    calls, start = [], images.ImageEncoder._of_tile
    monkeypatch.setattr(images.ImageEncoder, "_of_tile", lambda *args: calls.append(1) or start(*args))
    return calls


def assert_same(first, second, **tolerance):
    for name, tensor in first.tensors().items():
        np.testing.assert_allclose(second.tensors()[name], tensor, **{"rtol": 0} | tolerance, err_msg=name)


def test_the_tower_runs_once_for_each_image_and_a_run_resumes_exactly_without_its_cache(
    model, tokenizer, tiles_run, tmp_path
):
    data, adapter = jl.load_data(SFT, tokenizer), trained_adapter(model, lora_dropout=0.1)
    whole = jl.train(model, adapter, data, config(steps=6), eval_data=data, metrics=["exact_match"])
    assert len(tiles_run) == 3 and not whole.adapter.adapts_tower

    jl.train(model, adapter, data, config(steps=3, out=tmp_path / "run"))
    first, second, _ = (tmp_path / "features").iterdir()
    first.unlink()
    second.write_bytes(bytes(4) + second.read_bytes()[4:])
    assert_same(whole.adapter, jl.train(model, adapter, data, config(steps=6, out=tmp_path / "run")).adapter)
    assert len(tiles_run) == 5


def test_a_run_does_not_resume_with_another_tower(folder, model, tokenizer, tmp_path):
    data, adapter = jl.load_data(SFT, tokenizer), trained_adapter(model, lora_dropout=0.1)
    jl.train(model, adapter, data, config(steps=1, out=tmp_path / "run"))
    name = model.tower_sites[-1].name
    other = model.with_modules({name: {part: x * 2 for part, x in model.module(name).items()}})
    with pytest.raises(InputError, match="vision tower differs"):
        jl.train(other, adapter, data, config(steps=2, out=tmp_path / "run"))


def test_a_full_cache_gives_up_old_entries_and_keeps_those_in_use(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 3 * 44)
    keys, values = [str(n) * 32 for n in range(6)], np.arange(10, dtype=np.float32)
    earlier = feature_cache.FeatureCache(tmp_path)
    for age, key in enumerate(keys[:3]):
        earlier.put(key, values)
        os.utime(tmp_path / key, (age, age))
    (tmp_path / keys[1]).rename(tmp_path / f".{keys[1]}.0123abcd.partial")

    cache = feature_cache.FeatureCache(tmp_path)
    np.testing.assert_array_equal(cache.get(keys[0], values.dtype), values)
    for key in keys[3:]:
        cache.put(key, values)
    assert sorted(each.name for each in tmp_path.iterdir()) == [keys[0], keys[3], keys[4]]
    assert "is full" in caplog.text


@pytest.mark.parametrize("adapt_vision", [None, "all"])
def test_a_sharded_base_and_the_pure_step_give_the_same_update(folder, model, tokenizer, adapt_vision):
    data, options = jl.load_data(SFT, tokenizer), {"adapt_vision": adapt_vision} if adapt_vision else {}
    adapter, settings = trained_adapter(model, **options), {"steps": 1, "batch_size": 6, "epsilon": 1.0}
    alone = jl.train(model, adapter, data, config(**settings)).adapter
    sharded = jl.load_model(folder, shard=True, devices=2)
    assert_same(alone, jl.train(sharded, adapter, data, config(**settings, devices=2)).adapter, atol=1e-6)
    if adapt_vision:
        state = jl.init_state(model, adapter, config(**settings), data=data)
        batches = next(jl.batches(data, batch_size=6, layout=jl.Layout(max_shapes=1))).batches
        for batch in batches:
            state, _ = jl.train_step(model, state, batch, update=batch is batches[-1])
        assert_same(alone, state.adapter, atol=1e-6)


def test_both_sides_of_a_pair_and_all_answers_of_a_group_use_one_pass_of_the_tower(model, tokenizer, tiles_run):
    asked = [{"image": each, "prompt": [{"role": "user", "content": "?"}]} for each in PICTURES]
    pairs = jl.load_data([each | {"chosen": "a", "rejected": "b"} for each in asked], tokenizer)
    adapter = trained_adapter(model)
    run = jl.train(model, adapter, pairs, config(steps=3), objective="dpo")
    assert run.history[0]["loss"] == pytest.approx(np.log(2), abs=1e-5) and run.history[2]["loss"] < 0.6

    def reward(completions, images):
        assert all(each[0].image().size == (8, 8) for each in images)
        return [len(str(each).encode()) + n % 2 for n, each in enumerate(completions)]

    grpo = jl.objectives.GRPO(reward=reward, generations=2, max_new_tokens=4)
    run = jl.train(model, adapter, jl.load_data(asked, tokenizer, objective="grpo"), config(steps=2), objective=grpo)
    assert all(each["logprob_gap"] < 1e-4 and each["grad_norm"] > 0 for each in run.history)
    assert len(tiles_run) == 3


def test_a_classifier_learns_from_the_image_alone(model, tokenizer):
    records = [{"image": each, "label": label} for each, label in zip(PICTURES, "abc", strict=True)]
    data = jl.load_data(records, tokenizer, objective="classify")
    run = jl.train(model, trained_adapter(model), data, config(steps=30), objective="classify")
    found = jl.score(model, tokenizer, [{"image": each} for each in PICTURES[::-1]], adapter=run.adapter)
    assert [each.label for each in found] == ["c", "b", "a"]


def test_each_prompt_has_its_own_adapter_on_the_tower_as_when_merged(model, tokenizer):
    adapter, prompt = trained_adapter(model, adapt_vision="all"), {"image": PICTURES[0], "question": "?"}
    answer = functools.partial(jl.generate, max_new_tokens=6, stop_tokens=[], details=True)
    found = answer(model, tokenizer, [prompt] * 2, adapter=[None, adapter])
    expected = [answer(each, tokenizer, prompt) for each in (model, jl.merge(model, adapter))]
    assert found == expected and found[0] != found[1]


def test_the_plan_counts_the_tower_and_a_text_model_is_refused(folder, model, tokenizer):
    text, pictured = jl.load_data(SFT[-1:], tokenizer), jl.load_data(SFT, tokenizer)
    without, with_images = (jl.plan(folder, data, config(), quantize="nf4") for data in (text, pictured))
    tower = 4 * model.tower_only().parameter_count()
    assert with_images.fits and with_images.weight_bytes - without.weight_bytes == tower
    with pytest.raises(InputError, match="cannot read images"):
        jl.evaluate(tiny.tiny_model(vocab_size=320), pictured)


def test_the_commands_show_images(folder, model, tokenizer, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, "--model", str(folder), "--max-new-tokens", "6"])
        assert ended.value.code == 0
        return capsys.readouterr()

    PICTURES[0].save(path := tmp_path / "a b.png")
    seen, blind = (
        jl.generate(model, tokenizer, {"question": "?", "images": own}, max_new_tokens=6) for own in ([path], [])
    )
    assert (
        json.loads(run("generate", "--prompt", "?", "--image", str(path), "--json").out)["completion"] == seen != blind
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image missing.png\n/image '{path}'\n?\n/clear\n?\n"))
    printed = run("chat")
    assert printed.out == "".join(jl.display.printable(each) + "\n" for each in (seen, blind))
    assert "missing.png" in printed.err


def test_rewards_see_the_images_in_best_of_n_and_in_a_run(folder, model, tokenizer):
    def reward(completions, images):
        return [len(each or ()) for each in images]

    shown = [{"role": "user", "content": [{"type": "image", "image": PICTURES[0]}, {"type": "text", "text": "?"}]}]
    for prompts, counts in (([shown, "?"], [1, 0]), ([{"images": PICTURES[:2], "question": "?"}], [2])):
        found = jl.best_of_n(model, tokenizer, prompts, reward=reward, n=2, max_new_tokens=6)
        assert [each.score for each in found] == counts

    # DoRA needs the tower's own weights, which the model does not hold yet.
    judge = add_head(model, trained_adapter(model, target_modules=["q_proj"], adapt_vision="projector", use_dora=True))
    judge = with_format(judge, jl.load_data(SFT, tokenizer).format_to_save())
    asked = {"prompt": [{"role": "user", "content": "?"}], "images": PICTURES[:1]}
    coarse = jl.load_tokenizer(folder, max_image_tokens=1)  # The policy's, which the reward must not take.
    rewards = Rewards(read_rewards(model, judge), model, coarse, in_a_run=True)
    found = rewards.of([Answered(Fields("?", asked, {}), [jl.Answer("a", "stop", [])])])
    expected = jl.score(model, tokenizer, [asked | {"completion": "a"}], adapter=judge)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)
