"""No text is lost in silence, with any chat template that the installed trl package carries.

The oracle knows nothing of how jaxlora checks. Every word of a conversation here is a number that occurs once, so
a word is trained exactly when it is among the decoded labels.
"""

import dataclasses
import functools
import importlib.util
import itertools
import json
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from jaxlora.data import load_data, load_tokenizer
from jaxlora.errors import InputError
from tests.data.toy import shown, write_tokenizer

if not (trl := importlib.util.find_spec("trl")):
    pytest.skip("trl is not installed", allow_module_level=True)
FOLDER = Path(trl.origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
WORD = re.compile(r"7\d{5}")
BETWEEN = [" ", " ", "\n", "\n\n", ', "', "' ", " é ", " \\ ", " <b> ", "\t"]
REASONINGS = ["inline", "reasoning_content", "reasoning", "thinking", "part"]


@functools.lru_cache(1)
def stock(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    special = sorted(set(re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|<\w+_of_turn>", template)))
    with tempfile.TemporaryDirectory() as folder:
        return load_tokenizer(write_tokenizer(folder, template, special))


@dataclasses.dataclass
class Talk:
    """Builds a conversation, and sorts its words by what should become of them."""

    rng: random.Random
    messages: list = dataclasses.field(default_factory=list)
    thoughts: list = dataclasses.field(default_factory=list)
    answers: list = dataclasses.field(default_factory=list)
    untrained: list = dataclasses.field(default_factory=list)

    def text(self, group):
        start = 700000 + len(self.thoughts) + len(self.answers) + len(self.untrained)
        words = [str(start + index) for index in range(self.rng.randint(1, 3))]
        group += words
        return "".join(self.rng.choice(BETWEEN) * (index > 0) + word for index, word in enumerate(words))

    def ask(self):
        self.messages.append({"role": "user", "content": self.text(self.untrained)})
        return self

    def answer(self, reasoning=None, *, call=False, words=True, masked=False):
        thoughts, answers = (self.untrained,) * 2 if masked else (self.thoughts, self.answers)
        message = {"role": "assistant", "content": self.text(answers) if words else ""}
        if reasoning == "inline":
            message["content"] = f"<think>\n{self.text(thoughts)}\n</think>\n\n{message['content']}"
        elif reasoning == "part":
            message["content"] = [{"type": "thinking", "thinking": self.text(thoughts)}, message["content"]]
        elif reasoning:
            message[reasoning] = self.text(thoughts)
        if call:
            arguments = {"glaze": self.text(answers), "steps": [{"note": self.text(answers)}], "hot": True, "cone": 6.5}
            function = {"name": "fire", "arguments": self.rng.choice([arguments, json.dumps(arguments)])}
            message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": function}]
        self.messages.append(message | ({"train": False} if masked else {}))
        return self

    def result(self):
        content = self.text(self.untrained)
        self.messages.append({"role": "tool", "name": "fire", "tool_call_id": "abcdefghi", "content": content})
        return self


def generated(rng):
    talk = Talk(rng)
    for later in reversed(range(rng.randint(1, 3))):
        talk.ask()
        reasoning = functools.partial(rng.choice, [None, None, *REASONINGS])
        if rng.random() < 0.3:
            talk.answer(reasoning(), call=True, words=rng.random() < 0.5).result()
        talk.answer(reasoning(), masked=later > 0 and rng.random() < 0.3)
    return talk.ask() if rng.random() < 0.1 else talk


def outcome(talk, tokenizer, variables=None, **options):
    """What the user is told, after checking that it is the truth: "" if every word is trained."""
    try:
        record = {"messages": talk.messages, "chat_template_kwargs": variables}
        data = load_data([record], tokenizer, max_length=None, **options)
    except InputError as error:
        assert "index 0" in str(error)
        return str(error)
    labels = Counter(WORD.findall(" ".join(re.findall("«(.*?)»", "".join(shown(data, tokenizer)), re.DOTALL))))
    assert not labels.keys() & set(talk.untrained), talk.messages
    assert set(labels.values()) <= {1}, talk.messages
    for event, words in (("lost_reasoning", talk.thoughts), ("lost_text", talk.answers)):
        assert data.counts[event] == (not labels.keys() >= set(words)), (event, talk.messages)
    told = " ".join(line for line in data.origin.warnings() if "not all trained" in line)
    assert not told or all(part in told for part in ("index 0", "tokenizer_config.json", "To train on it"))
    return told


def remedy(message):
    """The options that `message` first advises."""
    advice = re.split("(?i)pass ", message, maxsplit=1)[-1].split(" or ")[0]
    switch = re.search("--chat-template-kwargs '(.*?)'", advice)
    return {"variables": switch and json.loads(switch[1]), "keep_reasoning": "keep_reasoning" in advice}


@pytest.mark.parametrize("name", NAMES)
def test_text_is_trained_or_reported(name):
    tokenizer, rng = stock(name), random.Random(name)
    assert not outcome(Talk(rng).ask().answer().ask().answer(), tokenizer)

    for reasoning in ("inline", rng.choice(REASONINGS[1:])):
        talk = Talk(rng).ask().answer(reasoning).ask().answer(reasoning)
        assert outcome(talk, tokenizer) == ""
        if told := outcome(talk, tokenizer, keep_reasoning=False):
            assert outcome(talk, tokenizer, **remedy(told)) == "", told
    for keep in (False, True):
        outcome(
            Talk(rng).ask().answer("reasoning", call=True).result().answer("inline"), tokenizer, keep_reasoning=keep
        )
    for keep in itertools.islice(itertools.cycle((False, True)), 6):
        outcome(generated(rng), tokenizer, keep_reasoning=keep)


def labelled(records, name, **options):
    return shown(load_data(records, stock(name), max_length=None, **options), stock(name))


def test_kept_reasoning_follows_the_header_that_generation_starts_from():
    question = {"role": "user", "content": "Q"}
    answer = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nA"}
    tokenizer = stock("deepseek_r1_distill")
    prompt = tokenizer.encode_prompt([question])
    (example,) = load_data([[question, answer]], tokenizer)
    assert example.tokens[0].tolist()[: len(prompt)] == prompt
    assert tokenizer.decode(example.tokens[0][len(prompt) :]) == "Hm.\n</think>\n\nA"


@pytest.mark.parametrize(("name", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_the_names_of_reasoning_are_one_field(name, field):
    def record(key):
        return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", key: "Hm."}]

    texts = labelled([record(key) for key in ("thinking", "reasoning", "reasoning_content")], name)
    assert texts == labelled([record(field)], name) * 3
    assert re.search("«.*Hm.*A.*»", texts[0], re.DOTALL)


def test_thinking_is_switched_off_by_a_record():
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    on, off = labelled([messages, {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}], "qwen3")
    assert on.endswith("assistant\n«<think>\n\n</think>\n\nA<|im_end|>\n»")
    assert off.endswith("assistant\n<think>\n\n</think>\n\n«A<|im_end|>\n»")


def test_words_beside_a_call_are_kept_by_following_the_advice():
    talk = Talk(random.Random(0)).ask().answer(call=True)
    assert "message of its own before the tool call" in outcome(talk, stock("llama3_1"))
    call = talk.messages.pop()
    talk.messages += [{"role": "assistant", "content": call["content"]}, call | {"content": ""}]
    assert outcome(talk, stock("llama3_1")) == ""
