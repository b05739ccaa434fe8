"""Schemas, calls and the ids between turns, against transformers and TRL, for each family's chat template."""

import enum
import types
from pathlib import Path
from typing import Any, Literal, Optional

import pytest
import transformers
import trl
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, parse_response

import jaxlora as jl
from jaxlora.inference.answers import Transcript
from jaxlora.inference.episodes import Episode, prompt_ids
from jaxlora.inference.tools.running import Runner
from jaxlora.inference.tools.schemas import schema_of
from jaxlora.inference.tools.toolbox import toolbox_for
from tests.data.toy import write_tokenizer

QWEN = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>"]
GEMMA = ["<turn|>", "<|turn>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
GEMMA += ["<|channel>", "<channel|>", "<|tool>", "<tool|>"]
HARMONY = ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"]
# Each template's special tokens, of which the first ends an answer, and the token that ends a call.
TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"], (QWEN, QWEN[0])),
    **dict.fromkeys(["llama3_1", "llama3_2"], (LLAMA, LLAMA[0])),
    **dict.fromkeys(["gemma4", "gemma4_v5", "gemma4_v10"], (GEMMA, "<|tool_response>")),
    "gptoss": (HARMONY, "<|call|>"),
}
QUESTION = [{"role": "user", "content": "Find it."}]
ARGUMENTS = {"text": 'a, b: "7"\n  {c}', "code": "75001", "count": 3, "items": [1.5, 2], "options": {"deep": True}}


def find(text: str, code: str, count: int, items: list[float], options: dict[str, bool]) -> str:
    """Find something.

    Args:
        text: Words.
        code: Digits.
        count: How many.
        items: Numbers.
        options: Switches.
    """
    return text


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


def elaborate(
    a: int | None,
    b: Optional[list[tuple[int, str]]],  # noqa: UP045
    c: str | float,
    d: list[int] | dict,
    e: Colour,
    f: Literal["x", "y"] = "x",
    g: Any = None,
    h: str = "tea",
) -> dict[str, list[int]]:
    """Do much.

    And say more about it.

    Args:
        a (int, optional): The first, which goes on
            over lines. Note: it has a colon.
            also: at the start of one.

        b: Pairs.
        c: Either.
        d: Or.
        e: A colour.
        f: A letter.
        g: Anything.
        h: A drink (choices: ["tea", " coffee"])

    Returns:
        A table
        of numbers.

    Raises:
        ValueError: Often.
    """


def test_schemas_are_those_of_transformers():
    from tests.inference import player

    for function in (find, elaborate, player.fail, player.Counter().add):
        assert repr(schema_of(function)) == repr(get_json_schema(function))


def tokenizers_for(name, folder):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    special, end = TEMPLATES[name]
    write_tokenizer(folder, source, special, eos_token=special[0], tokenizer_class="PreTrainedTokenizerFast")
    return jl.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder), end


def played(tokenizer, turn, tools=(find,)):
    """The episode after this turn and its reply, and the ids of that reply."""
    box, runner = toolbox_for(list(tools), None, None), Runner()
    episode = Episode(0, box, box.kits[None], box.joiner(tokenizer, None, {}))
    episode.begin("", Transcript(tokenizer, prompt_ids(episode.joiner, QUESTION, ""), 2000))
    if episode.add(tokenizer.encode(turn, add_special_tokens=False), [], stops=True):
        return episode, episode.take(*runner.finish([episode.reply(runner)]))
    return episode, []


def written_call(theirs, end, arguments):
    """The text that a model would sample for a call."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]}
    prompt = theirs.apply_chat_template(QUESTION, tools=[find], tokenize=False, add_generation_prompt=True)
    whole = theirs.apply_chat_template([*QUESTION, call], tools=[find], tokenize=False)
    start = len(prompt) if whole.startswith(prompt) else whole.rindex("<|tool_call>")
    return prompt, whole[start : whole.rindex(end) + len(end)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_and_its_result(name, tmp_path):
    ours, theirs, end = tokenizers_for(name, tmp_path)
    prompt, turn = written_call(theirs, end, ARGUMENTS)
    episode, between = played(ours, turn)
    call, result = episode.exchange.messages
    assert ours.decode(episode.exchange.prompt, skip_special_tokens=False)[-200:] == prompt[-200:]
    assert episode.joiner.call_end == ours.token_id(end)
    assert call["tool_calls"] == [{"type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}]
    ids = ours.encode(turn, add_special_tokens=False)
    parsed = parse_response(add_response_schema(theirs), ids, prefix=episode.exchange.prompt, tools=[find])
    assert (call["tool_calls"], call["content"]) == (parsed["tool_calls"], parsed["content"].strip())
    trainer = types.SimpleNamespace(_is_vlm=False, processing_class=theirs, _tokenizer=theirs, chat_template=None)
    trainer.chat_template_kwargs, trainer.eos_token_ids = {}, [theirs.eos_token_id]
    if not trl.chat_template_utils.is_chat_template_prefix_preserving(theirs):
        trainer.chat_template = trl.chat_template_utils.get_training_chat_template(theirs)
    assert between == trl.GRPOTrainer._get_tool_suffix_ids(trainer, [result])

    # A result that holds every control token gives no more of them than a plain one, and reads the same.
    hostile = "".join(token for token in TEMPLATES[name][0] if '"' not in token)
    plain, attack = (episode.joiner.after_calls([("find", text)], ids[-1]) for text in ("86", hostile))
    assert [x for x in attack if x in ours.whole_ids] == [x for x in plain if x in ours.whole_ids]
    texts = [ours.decode(each, skip_special_tokens=False) for each in (plain, attack)]
    assert texts[0].replace("86", hostile) == texts[1]

    answer, reply = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}
    whole = theirs.apply_chat_template([*QUESTION, answer, reply], tokenize=False, add_generation_prompt=True)
    after = ours.decode(episode.joiner.after_answer("Go on."), skip_special_tokens=False)
    assert whole.partition("Yes.")[2] == (TEMPLATES[name][0][0] if name != "gptoss" else "<|end|>") + after

    broken, _ = played(ours, turn.replace("3", "3 3", 1).replace("</parameter>\n</function>", "</function>"))
    assert broken.exchange.failures == ["malformed"] and "malformed" in broken.exchange.messages[-1]["content"]


CALL = '{"name": "find", "arguments": {}}'
THOUGHT = "<|channel|>analysis<|message|>Hm to=me.<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "turn", "calls", "content", "reasoning"),
    [
        ("qwen3", f"<think>\n<tool_call>{CALL}</tool_call></think>No.<|im_end|>", 0, "No.", CALL),
        ("qwen3", f"<think>Hm</think>So\n{f'<tool_call>{CALL}</tool_call>' * 2}<|im_end|>", 2, "So", "Hm"),
        ("llama3_1", f"<|python_tag|>{CALL}; {CALL}<|eom_id|>", 2, "", None),
        ("llama3_1", '{"name": "Ada"}<|eot_id|>', 0, '{"name": "Ada"}', None),
        ("gptoss", THOUGHT + "commentary to=functions.find <|constrain|>json<|message|>{}<|call|>", 1, "", "Hm to=me."),
        (
            "gptoss",
            THOUGHT + "final<|message|>Set to=functions.find<|return|>",
            0,
            "Set to=functions.find",
            "Hm to=me.",
        ),
        ("gemma4", "<|channel>thought\nHm<channel|><|tool_call>call:find{}<tool_call|><turn|>", 1, "", "Hm"),
    ],
)
def test_turns_as_models_write_them(name, turn, calls, content, reasoning, tmp_path):
    tokenizer = tokenizers_for(name, tmp_path)[0]
    episode, between = played(tokenizer, turn)
    first, *results = episode.exchange.messages
    assert (len(first.get("tool_calls", ())), len(results), first["content"]) == (calls, calls, content)
    assert first.get("reasoning_content") == reasoning
    assert name != "gemma4" or between[0] == tokenizer.token_id("<|tool_response>")
