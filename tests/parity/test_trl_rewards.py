"""TRL's own reward functions give here what they give when called directly."""

import pytest
from trl import rewards

import jaxlora as jl
from jaxlora.rl.grpo import RolloutSource
from tests.inference.talker import chat, talker

TEXTS = [r"<think>No no no</think>\boxed{0.5}", r"\boxed{\frac{1}{2}}", r"<think>\boxed{0.5}", r"\boxed{2}"]


def test_trls_rewards_run_unchanged():
    t, solution = talker(), r"$\frac{1}{2}$"
    functions = {
        "format": rewards.think_format_reward,
        "accuracy": rewards.accuracy_reward,
        "reasoning": rewards.reasoning_accuracy_reward,
        "length": rewards.get_soft_overlong_punishment(40, 30),
    }
    data = jl.load_data([{"prompt": chat("Half?"), "solution": solution}], t.tokenizer, objective="grpo")
    source = RolloutSource(jl.objectives.GRPO(reward=functions | {"math": "math"}), t.model, t.adapter, data)
    ids = [t.tokenizer.encode_prompt(text)[1:] for text in TEXTS]
    found = source.score_again({"indices": [0], "tokens": [ids], "step": 0, "max_steps": 1, "batch_size": 1})
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    for name, function in functions.items():
        expected = function(completions=completions, completion_ids=ids, solution=[solution] * 4)
        assert found[name] == pytest.approx(expected) and len(set(expected)) > 1
    assert found["math"] == [1, 1, 0, 0]
