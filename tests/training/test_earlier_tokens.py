"""The runs in tests/stored/conversations-v2, which the second release stopped after one of their three steps.

`python tests/training/test_earlier_tokens.py FOLDER` makes them, and their losses, with the jaxlora that is imported.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from tests.inference.talker import TEMPLATE, chat, talker

STORED = Path(__file__).parents[1] / "stored" / "conversations-v2"
# It opens the reasoning in its prompt, and removes it from every turn.
THINKING = TEMPLATE.replace("'a:' if", "'a:<think>\n' if").replace("m['content']", "m.content.split('</think>')[-1]")
RUNS = {"default": {}, "keep-reasoning": {"keep_reasoning": True}}


def train(name, out, steps):
    t = talker()
    records = [chat(f"{n}?", f"<think>\nHm.\n</think>{n}.", "So?", "Yes.") for n in range(5)]
    data = jl.load_data(records, jl.load_tokenizer(t.folder, chat_template=THINKING), **RUNS[name])
    training, held_out = data.split(0.4)
    adapter = jl.init_adapter(t.model, jl.LoraConfig(r=1, target_modules=["v_proj"]))
    config = jl.TrainConfig(steps=steps, batch_size=2, learning_rate=0.01, devices=1, out=out, progress=False)
    return jl.train(t.model, adapter, training, config, eval_data=held_out)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_with_the_tokens_that_it_began_with(name, tmp_path):
    out = shutil.copytree(STORED / name, tmp_path / name)
    train(name, out, 2)
    losses = [each["loss"] for each in train(name, out, 3).history]
    np.testing.assert_allclose(losses, json.loads((STORED / "losses.json").read_text())[name], rtol=1e-4)
    assert jl.load_tokenizer(out / "adapter").format.reading["keep_reasoning"] == bool(RUNS[name])


def test_a_sweep_on_data_that_was_split_twice_goes_on_with_the_tokens_that_it_began_with(tmp_path):
    t, records = talker(), [chat(f"{n}?", f"<think>\nHm.\n</think>{n}.") for n in range(8)]
    data = jl.load_data(records, jl.load_tokenizer(t.folder, chat_template=THINKING))

    def sweep(whole):
        training, held_out = whole.split(0.25)[0].split(0.3, seed=1)
        config = jl.TrainConfig(steps=1, batch_size=2, devices=1, out=tmp_path, progress=False)
        lora = jl.LoraConfig(r=1, target_modules=["v_proj"])
        return jl.sweep(t.model, lora, training, config, trials=[{"seed": 0}, {"seed": 1}], eval_data=held_out)

    earlier = data.read_again(False)
    assert earlier.fingerprint != data.fingerprint
    assert sweep(earlier).best.eval_loss == sweep(data).best.eval_loss


if __name__ == "__main__":
    for each in RUNS:
        train(each, Path(sys.argv[1]) / each, 1)
    found = {name: [each["loss"] for each in train(name, None, 3).history] for name in RUNS}
    (Path(sys.argv[1]) / "losses.json").write_text(json.dumps(found) + "\n")
