"""With every chat template that trl carries, an answer is trained after the prompt that is served.

The tokenizer here joins what real ones join at the start of an answer: newlines, and a newline to a tag before it.
"""

import functools
import itertools
import json
import re

import pytest
import tokenizers

from jaxlora.data import load_data, load_tokenizer
from jaxlora.errors import InputError
from jaxlora.inference.answers import Transcript
from jaxlora.lora.chat_format import write_format
from tests.parity.test_conservation import FOLDER, NAMES

transformers = pytest.importorskip("transformers")

FOR_IMAGES = re.compile(r"(idefics\d|llava_next|smolvlm)(_training)?")  # In transformers, they take no strings.
# One name for each template.
DISTINCT = sorted({(FOLDER / f"{x}.jinja").read_text(): x for x in NAMES if not FOR_IMAGES.fullmatch(x)}.values())
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weigh", "arguments": {"what": "salt"}}}


def base_tokenizer(name, folder):
    template = (FOLDER / f"{name}.jinja").read_text()
    merges = [("Ċ", "Ċ"), (">", "Ċ"), ("Ġ", "A"), (">", "A"), (">", "<")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(tags))])
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


def conversation(turns, *, thinks=False, system=False):
    messages = [{"role": "system", "content": "Be brief."}] * system
    for number in range(turns):
        thought = {"reasoning_content": f"Thought {number}."} if thinks else {}
        messages += [
            {"role": "user", "content": f"Q{number}"},
            {"role": "assistant", "content": f"A{number}"} | thought,
        ]
    return messages


def continuation(example, prompt):
    """The labels that follow `prompt` at once, in the one sequence that has some there."""
    found = [
        [token for token, _ in itertools.takewhile(lambda x: x[1], list(zip(ids, trained, strict=True))[len(prompt) :])]
        for ids, trained in zip(map(list, example.tokens), example.trained, strict=True)
        if ids[: len(prompt)] == prompt
    ]
    (labels,) = filter(None, found)
    return labels


def their_prompt(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return functools.partial(theirs.apply_chat_template, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("name", DISTINCT)
def test_each_answer_is_trained_after_the_prompt_that_the_saved_folder_gives(name, tmp_path):
    base, readers = base_tokenizer(name, tmp_path / "base"), {}
    for thinks, system in ((False, False), (True, False), (False, True)):
        messages = conversation(3 - system, thinks=thinks, system=system)
        try:
            data = load_data([{"messages": messages}], base, max_length=None)
        except InputError as error:
            assert system and "refuses" in str(error)
            continue
        assert len(data) == 1 and not data.counts["lost_reasoning"]
        saved = data.format_to_save()
        if (key := saved.preamble) not in readers:
            write_format(saved, folder := tmp_path / str(len(readers)))
            readers[key] = (
                load_tokenizer(folder) if saved.chat_template_kwargs or saved.system else base,
                their_prompt(folder),
            )
        ours, theirs = readers[key]
        for turn in range(1 + system, len(messages), 2):
            prompt = ours.encode_prompt(messages[:turn])
            assert theirs(ours.template().adapted(messages[:turn])) == prompt
            labels = continuation(data[0], prompt)
            answer = Transcript(ours, prompt, len(labels) + 1)
            answer.add(labels[: next((n for n, token in enumerate(labels) if token in saved.stop_token_ids), None)])
            found = answer.answer()
            assert found.text.strip().startswith(messages[turn]["content"]), (turn, found)
            assert found.reasoning == messages[turn].get("reasoning_content"), (turn, found)


@pytest.mark.parametrize("name", [x for x in DISTINCT if re.fullmatch(r"gemma4(_v\d+)?|qwen3_6|gptoss|glm5", x)])
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "Scales."}])
def test_a_call_its_result_and_an_answer_are_read(name, thought, tmp_path):
    tokenizer, result = base_tokenizer(name, tmp_path / "base"), "55 grains"
    messages = [
        {"role": "user", "content": "How much?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]} | thought,
        {"role": "tool", "name": "weigh", "tool_call_id": CALL["id"], "content": result},
        {"role": "assistant", "content": "A pinch."} | thought,
    ]
    data = load_data([{"messages": messages}], tokenizer, max_length=None)
    served = tokenizer.with_defaults(chat_template_kwargs=data.format_to_save().chat_template_kwargs)
    call, answer = (tokenizer.decode(continuation(data[0], served.encode_prompt(messages[:n]))) for n in (1, 3))
    assert "salt" in call and "A pinch." in answer and result not in call + answer
    assert all(("Scales." in text) == bool(thought) for text in (call, answer))


def test_both_sides_of_a_pair_follow_one_prompt_when_one_has_reasoning(tmp_path):
    tokenizer, (question, answer) = base_tokenizer("gemma4_v10", tmp_path / "base"), conversation(1, thinks=True)
    data = load_data([{"prompt": [question], "chosen": [answer], "rejected": "No."}], tokenizer)
    prompt = tokenizer.encode_prompt([question], chat_template_kwargs={"enable_thinking": True})
    assert [ids[: trained.argmax()].tolist() for ids, trained in zip(*data[0][:2], strict=True)] == [prompt, prompt]


def test_a_reward_models_pairs_stay_as_transformers_writes_them(tmp_path):
    tokenizer, messages = base_tokenizer("olmo3_think", tmp_path / "base"), conversation(1)
    data = load_data(
        [{"prompt": messages[:1], "chosen": messages[1:], "rejected": "No."}], tokenizer, objective="reward"
    )
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    assert data[0].tokens[0].tolist() == theirs.apply_chat_template(messages, return_dict=False)
