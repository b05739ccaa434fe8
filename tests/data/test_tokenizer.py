import json

import pytest

from jaxlora.data import load_data, load_tokenizer
from jaxlora.errors import InputError
from tests.data.toy import shown, toy_tokenizer, turns, write_tokenizer


def test_a_prompt_has_exactly_one_bos():
    tokenizer = toy_tokenizer()
    prompts = ["Hi", "<s>Hi", turns("Hi")]
    texts = [tokenizer.decode(tokenizer.encode_prompt(each), skip_special_tokens=False) for each in prompts]
    assert texts == ["<s>Hi", "<s>Hi", "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"]
    assert tokenizer.decode(tokenizer.encode("Hé</s>")) == "Hé"


def test_stop_ids_include_the_generation_config(tmp_path):
    write_tokenizer(tmp_path, eos_token={"content": "</s>"})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [260, 258]}))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.eos_id, tokenizer.stop_ids, tokenizer.vocab_size) == (258, (258, 260), 261)


def test_which_template_is_used(tmp_path):
    def prompt(tools=None, **options):
        tokenizer = load_tokenizer(tmp_path, **options)
        return tokenizer.decode(tokenizer.encode_prompt(turns("Hi"), tools=tools))

    write_tokenizer(tmp_path, [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}])
    assert (prompt(), prompt([{"name": "f"}])) == ("usual", "tools")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert prompt() == prompt(chat_template=tmp_path / "chat_template.jinja") == "file"
    assert prompt(chat_template="{{ strftime_now('%d %b %Y') }}") == "26 Jul 2024"
    with pytest.raises(InputError, match="chat_template is 'plian'"):
        prompt(chat_template="plian")


def test_a_model_with_no_template_has_a_way_forward(tmp_path):
    records = [{"messages": turns("1", "2", "3", "4")}]
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, None))
    assert not tokenizer.has_chat_template
    with pytest.raises(InputError, match="chat_template='plain'"):
        load_data(records, tokenizer, skip_bad=True)
    data = load_data(records, load_tokenizer(tmp_path, chat_template="plain"))
    assert shown(data) == ["<s>User:\n1\n\nAssistant:\n«2</s>»User:\n3\n\nAssistant:\n«4</s>»"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # An answer is rewritten once a later question exists.
        (
            "{% for m in messages %}{{ m.role[0] }}:{{ '(hm)' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "u:1</s>a:«2</s>»u:3</s>a:«(hm)4</s>»",
        ),
        # Something moves to the last question, and no special token ends a turn.
        (
            "{% for m in messages %}{% if m.role == 'user' %}[{{ 'S ' if loop.revindex < 3 }}{{ m.content }}]"
            "{% else %} {{ m.content }}.{% endif %}{% endfor %}",
            "[S 1]« 2.»|[1] 2.[S 3]« 4.»",
        ),
        # The author says what to train.
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}={{ m.content }}{% endgeneration %};{% endif %}{% endfor %}",
            "1«=2»;3«=4»;",
        ),
    ],
)
def test_answers_are_found_in_awkward_templates(template, expected):
    assert shown(load_data([{"messages": turns("1", "2", "3", "4")}], toy_tokenizer(template))) == expected.split(
        "|", "|[" in expected
    )


def test_a_tool_result_inside_the_calling_turn_is_never_a_label():
    tokenizer = toy_tokenizer(
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}"
        "{% if m.tool_calls %}add={{ messages[2].content if messages[2] }}{% endif %}</s>{% endfor %}"
    )
    messages = [*turns("Q"), {"role": "assistant", "tool_calls": [{"name": "add"}]}, {"role": "tool", "content": "R"}]
    assert shown(load_data([{"messages": messages}], tokenizer)) == ["Q</s>«add=</s>»"]
    with pytest.raises(InputError, match="cannot be told"):
        load_data([{"prompt": messages[:1], "chosen": messages[1:], "rejected": "No."}], tokenizer)


def test_a_template_that_drops_the_text_is_refused():
    tokenizer = toy_tokenizer("{% for m in messages %}{{ m.text }}.{% endfor %}")
    with pytest.raises(InputError, match="does not write an answer"):
        load_data([{"messages": turns("Q", "A")}], tokenizer)


def test_answers_that_cannot_be_found_are_an_error():
    tokenizer = toy_tokenizer("{% for m in messages | reverse %}{{ m.content | upper }}{% endfor %}")
    with pytest.raises(InputError, match="cannot be told"):
        load_data([{"messages": turns("1", "2")}], tokenizer)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set ns = namespace(s='ab') %}{% for a in range(60) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10000000000) }}",
        "{{ messages.__class__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ messages.append(1) }}",
    ],
)
def test_a_runaway_or_prying_template_is_stopped(template):
    with pytest.raises(InputError, match="was stopped"):
        load_data([{"messages": turns("Q", "A")}], toy_tokenizer(template), skip_bad=True)


def test_template_errors_name_the_cause():
    with pytest.raises(InputError, match="line 2, is not valid Jinja"):
        toy_tokenizer("a\n{% if %}").encode_prompt(turns("Q"))
    with pytest.raises(InputError, match=r"index 0: .*roles must alternate"):
        load_data([{"messages": turns("Q", "A")}], toy_tokenizer("{{ raise_exception('roles must alternate') }}"))


def test_missing_or_broken_files(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="not a usable tokenizer"):
        load_tokenizer(tmp_path)
