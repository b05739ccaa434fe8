import json

import pytest

from jaxlora.data import inspect_data, load_data
from jaxlora.errors import InputError
from tests.data.toy import chat, toy_tokenizer


def test_the_figures():
    pairs = [("aaaa", "x"), ("aaaa", "x"), ("aaaa", "yyyyyyyy"), ("c" * 20, "x")]
    records = [{"prompt": prompt, "completion": answer, "id": 1} for prompt, answer in pairs]
    held_out = [records[0], {"prompt": "aaaa", "completion": "z"}, {"prompt": "new", "completion": "x"}]
    facts = json.loads(json.dumps(inspect_data(records, toy_tokenizer(), validation=held_out, max_length=10).to_dict()))
    assert (facts["shapes"], facts["unused_fields"]) == ({"prompt + completion": 4}, ["id"])
    assert [facts[name] for name in ("examples", "tokens", "labels")] == [3, 24, 9]
    assert [facts[name] for name in ("truncated", "dropped", "duplicates")] == [1, 1, 1]
    assert facts["lengths"] == {"min": 7, "median": 7, "p95": 10, "max": 10}
    assert facts["validation"] == {"examples": 3, "in_training": 1, "prompt_in_training": 2}
    # The rows hold <s>aaaa, x and yyyy: 10 slots where separate examples take 6 + 6 + 9.
    assert (facts["packing"]["tokens_saved"], facts["packing"]["padding"]) == (11, 54 / 64)


def test_trained_tokens_are_highlighted_and_text_stays_text():
    report = inspect_data([{"question": "<b>\x1b[2J", "answer": "<i>", "<u>": 1}], toy_tokenizer())
    assert chat("<b>\\x1b[2J", "<i>") in report.text() == repr(report)
    assert "\x1b[4;32m<i><|im_end|>\n\x1b[0m" in report.text(color=True)
    page = report._repr_html_()
    assert "<mark>&lt;i&gt;" in page
    assert "<i>" not in page and "<u>" not in page and "\x1b" not in page


def test_loaded_preferences_with_a_split():
    data = load_data([{"prompt_ids": [1, n], "chosen_ids": [3], "rejected_ids": [4, 5]} for n in (2, 2, 2, 2)])
    text = inspect_data(data, validation=0.25, show=1).text()
    assert "3, with 3 pairs" in text
    assert text.endswith("chosen, 3 tokens\n1 2« 3»\n\n--- Example 0, rejected, 4 tokens\n1 2« 4 5»")
    with pytest.raises(InputError, match="already loaded"):
        inspect_data(data, max_length=3)
