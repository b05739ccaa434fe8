"""Each file in docs/examples makes a step, with a tiny model and a mock of its data set."""

from pathlib import Path

import pytest
import yaml

import jaxlora as jl
from tests import mock_hub

EXAMPLES = sorted((Path(__file__).parents[2] / "docs" / "examples").glob("*.yaml"))
ASKED, SAID = [{"role": "user", "content": "2 + 2?"}], [{"role": "assistant", "content": "4"}]
RECORDS = {
    "HuggingFaceH4/no_robots": {"prompt": "2 + 2?", "prompt_id": "a", "messages": ASKED + SAID, "category": "Chat"},
    "trl-lib/ultrafeedback_binarized": {"chosen": ASKED + SAID, "rejected": [*ASKED, SAID[0] | {"content": "5"}]},
    "openai/gsm8k": {"question": "2 + 2?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"},
    "trl-lib/llava-instruct-mix": {"prompt": ASKED, "completion": SAID},
    "trl-lib/Capybara": {"source": "web", "messages": ASKED + SAID, "num_turns": 2},
}
CARD = "---\nconfigs:\n- config_name: main\n  data_dir: data\n---\n"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_it_trains_and_evaluates(cli, at, tmp_path, monkeypatch, path):
    datasets, settings = pytest.importorskip("datasets"), yaml.safe_load(path.read_text())
    record, small = RECORDS[settings["data"]], {"model": at.model, "steps": 1, "batch_size": 2, "targets": "v_proj"}
    small |= {} if "devices" in settings else {"devices": 1}
    small |= {"generations": 2, "max_new_tokens": 2} if "generations" in settings else {}
    if "max_image_tokens" in settings:
        pytest.importorskip("transformers")
        from tests.parity import vision

        vision.write_checkpoint(tmp_path / "base", "idefics3")
        record = record | {"images": [vision.picture(30, 30)]}
        small |= {"model": tmp_path / "base", "split": "train[:2]", "eval_split": "train[-2:]"}
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        folder = hub.root / "datasets" / settings["data"]
        for split in ("train", "test"):
            datasets.Dataset.from_list([record] * 4).to_parquet(folder / f"data/{split}-00000-of-00001.parquet")
        if "subset" in settings:
            (folder / "README.md").write_text(CARD)
        cli("train", config=path, out=tmp_path / "run", **small)
    run, recorded = jl.load_run(tmp_path / "run"), yaml.safe_load((tmp_path / "run/run.yaml").read_text())
    assert run.status == "finished" and "eval_loss" in run.history[0] and recorded["lr"] == float(settings["lr"])
    assert recorded.keys() >= settings.keys() - {"out"}
