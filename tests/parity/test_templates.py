"""Stock chat templates, read from the installed trl package, against transformers."""

import importlib.util
import re
from pathlib import Path

import pytest

from jaxlora.data import load_data, load_tokenizer
from tests.data.toy import marked, shown, turns, write_tokenizer

transformers = pytest.importorskip("transformers")
if not (trl := importlib.util.find_spec("trl")):
    pytest.skip("trl is not installed", allow_module_level=True)
FOLDER = Path(trl.origin).parent / "chat_templates"

# For each template: what it writes before an answer's text, and what ends the turn.
STOCK = {
    "llama3": ("", "<|eot_id|>"),
    "llama3_1": ("", "<|eot_id|>"),
    "llama3_2": ("", "<|eot_id|>"),
    "mistral": (" ", "</s>"),
    "mistral_v2": (" ", "</s>"),
    "mistral_v3": ("", "</s>"),
    "qwen2_5": ("", "<|im_end|>\n"),
    "qwen3": ("", "<|im_end|>\n"),
    "qwen3_instruct_2507": ("", "<|im_end|>\n"),
    "gemma3": ("", "<end_of_turn>\n"),
    "smollm2": ("", "<|im_end|>\n"),
}
SYSTEM = {"role": "system", "content": "Stay calm."}
# Answers that repeat the question, and each other, defeat a search for their text.
TALK = turns("yes", "yes", "Sûr? 😀", "assistant\n\nyes", "And?", "yes")
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <é>", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1.5, "a": "é"}}}
WITH_TOOLS = [
    *turns("Sum?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT"},
    {"role": "assistant", "content": "Two."},
    *turns("Sure?", "Yes."),
]


def both(name, folder):
    template = (FOLDER / f"{name}.jinja").read_text()
    write_tokenizer(folder, template, sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template))))
    return load_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def their_ids(theirs, messages, **options):
    return theirs.apply_chat_template(messages, date_string="26 Jul 2024", **options)["input_ids"]


@pytest.mark.parametrize("name", STOCK)
def test_ids_equal_those_of_transformers_and_labels_are_the_answers(name, tmp_path):
    ours, theirs = both(name, tmp_path)
    lead, end = STOCK[name]
    for start in [[]] if name == "mistral_v3" else [[], [SYSTEM]]:
        for count in (2, 5, 6):
            messages = start + TALK[:count]
            data = load_data([{"messages": messages}], ours)
            assert data[0].tokens[0].tolist() == their_ids(theirs, messages)
            expected = [lead + message["content"] + end for message in TALK[1:count:2]]
            if name == "qwen3" and count != 5:
                expected[-1] = "<think>\n\n</think>\n\n" + expected[-1]
            assert re.findall("«(.*?)»", shown(data, ours)[0], re.DOTALL) == expected
        assert ours.encode_prompt(start + TALK[:3]) == their_ids(theirs, start + TALK[:3], add_generation_prompt=True)


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "llama3_2", "mistral", "qwen2_5", "gemma3", "smollm2"])
def test_labels_equal_the_mask_of_trls_marked_template(name, tmp_path):
    ours, theirs = both(name, tmp_path)
    with_marks = (FOLDER / f"{name}_training.jinja").read_text()
    cases = [([SYSTEM, *TALK], None)] + [(WITH_TOOLS, TOOLS)] * (name in ("llama3_1", "llama3_2", "qwen2_5"))
    for messages, tools in cases:
        expected = theirs.apply_chat_template(
            messages,
            tools=tools,
            chat_template=with_marks,
            return_assistant_tokens_mask=True,
            date_string="26 Jul 2024",
        )
        for tokenizer in (ours, load_tokenizer(tmp_path, chat_template=with_marks)):
            data = load_data([{"messages": messages, "tools": tools}], tokenizer, max_length=None)
            assert shown(data, ours) == [marked(ours, expected["input_ids"], expected["assistant_masks"])]


def test_qwen3_reasoning_and_tools(tmp_path):
    ours, theirs = both("qwen3", tmp_path)
    messages = [*turns("Hi", "<think>\ndropped\n</think>\n\nHello."), *WITH_TOOLS[:4]]
    messages[3] = messages[3] | {"reasoning_content": "kept"}
    data = load_data([{"messages": messages, "tools": TOOLS}], ours, max_length=None, keep_reasoning=False)
    assert data[0].tokens[0].tolist() == their_ids(theirs, messages, tools=TOOLS)
    assert re.findall("«(.*?)»", shown(data, ours)[0], re.DOTALL) == [
        "Hello.<|im_end|>\n",
        "<think>\nkept\n</think>\n\n"
        '<tool_call>\n{"name": "add", "arguments": {"x": 1.5, "a": "é"}}\n</tool_call><|im_end|>\n',
        "<think>\n\n</think>\n\nTwo.<|im_end|>\n",
    ]
