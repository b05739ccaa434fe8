import pytest

from jaxlora.data import load_data, load_inputs
from jaxlora.errors import InputError
from tests.data.toy import chat, read, shown, toy_tokenizer, turns

Q, A = turns("Q", "A")
B = A | {"content": "B"}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q], "chosen": "A", "rejected": "B"},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": [Q, A], "rejected": [Q, B], "source": "forum"},
        {"conversations": [Q], "chosen": "A", "rejected": "B", "source": "forum"},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"prompt": "Q", "chosen": [A], "rejected": [B]},
        {"question": "Q", "chosen": "A", "rejected": "B", "system": ""},
        {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
        {"prompt": [Q], "ranked": ["A", "B"]},
        {"prompt": [Q], "responses": ["A", "B"], "ranks": [1, 2]},
        {"prompt": [Q], "completions": [{"text": "A", "score": 0.5}, {"text": "B", "score": -1}]},
    ],
)
def test_each_shape_gives_the_same_pair(record):
    data = load_data([record], toy_tokenizer())
    assert (data.kind, len(data), data.n_sequences, data.n_pairs) == ("preference", 1, 2, 1)
    assert shown(data) == [chat("Q", "A"), chat("Q", "B")]
    assert data[0].pairs.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "record",
    [{"prompt": "It is", "chosen": " so", "rejected": " not"}, {"chosen": "It is so", "rejected": "It is not"}],
)
def test_strings_with_an_explicit_or_implicit_prompt(record):
    data = load_data([record | {"margin": "0.5"}], toy_tokenizer())
    assert shown(data) == ["<s>It is« so</s>»", "<s>It is« not</s>»"]
    assert data[0].margins.tolist() == [0.5]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "It is ", "chosen": "big", "rejected": "small"},
        {"prompt": "It is ", "ranked": ["big", "small"]},
    ],
)
def test_answers_are_scored_from_the_tokens_that_they_share(record):
    # The prompt's last space is one token with the "b" of one answer, and a token of its own before the other.
    assert read([record]) == ["<s>It is« big</s>»", "<s>It is« small</s>»"]
    assert read([{"prompt": "It is ", "chosen": "so", "rejected": "sad"}]) == [
        "<s>It is «so</s>»",
        "<s>It is «sad</s>»",
    ]


def test_answers_with_no_prompt_at_all_are_reported(caplog):
    assert read([{"promt": "Q", "chosen": "x", "rejected": "y"}]) == ["<s>«x</s>»", "<s>«y</s>»"]
    assert "no prompt field" in caplog.text


def test_answers_that_repeat_the_question_keep_the_rest_of_the_prompt():
    record = {"prompt": [{"role": "system", "content": "S"}, Q], "chosen": [Q, A], "rejected": [Q, B]}
    assert read([record]) == [chat("Q", "A", system="S"), chat("Q", "B", system="S")]


def test_only_the_turn_that_differs_is_trained():
    chosen, _ = read([{"chosen": turns("1", "2", "3", "4"), "rejected": turns("1", "2", "3", "5")}])
    assert chosen.count("«") == 1
    assert chosen.endswith("«4<|im_end|>\n»")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]},
        {"prompt": [1, 2], "chosen": [3], "rejected": [4, 5]},
        {"chosen_ids": [1, 2, 3], "rejected_ids": [1, 2, 4, 5]},
    ],
)
def test_token_ids(record):
    (example,) = load_data([record], None)
    assert [ids.tolist() for ids in example.tokens] == [[1, 2, 3], [1, 2, 4, 5]]
    assert [trained.tolist() for trained in example.trained] == [[0, 0, 1], [0, 0, 1, 1]]


def test_rated_answers_become_pairs_without_ties_or_copies():
    data = load_data([{"prompt": "Q", "answers": ["w", "x", "y", "w"], "scores": [1, 3, 3, 2]}], toy_tokenizer())
    assert sorted(data[0].pairs.tolist()) == [[1, 0], [1, 3], [2, 0], [2, 3]]
    assert (data.counts["ties"], data.counts["identical_pairs"]) == (1, 1)


def test_identical_pairs_are_dropped_and_counted():
    sides = [("x", "y"), ("same", "same"), ("xxxxxy", "xxxxxz"), ("xxxxxx", "y")]
    data = load_data([{"prompt": "Q", "chosen": a, "rejected": b} for a, b in sides], toy_tokenizer(), max_length=6)
    assert (len(data), data.n_dropped, data.n_truncated) == (2, 2, 1)
    assert (data.counts["identical_pairs"], data.counts["cut_pairs"]) == (1, 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, "'rejected' is missing"),
        ({"prompt": "Q", "chosen": None, "rejected": "B"}, "'chosen' is missing"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "'rejected' is empty"),
        ({"chosen": turns("Q", "A"), "rejected": turns("R", "B")}, "different prompts"),
        ({"prompt": "R", "chosen": [Q, A], "rejected": [Q, B]}, "prompt differs"),
        ({"chosen": [A], "rejected": [B]}, "no prompt"),
        ({"prompt": [Q], "chosen": [A], "rejected": []}, "'rejected' has no message"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "margin": "1,5"}, "'margin' must be a finite number"),
        ({"prompt": "Q", "answers": ["A", "B"]}, "which answers are better"),
        ({"prompt": "Q", "answers": ["A", "B"], "scores": [1]}, "1 entries for 2"),
    ],
)
def test_bad_preferences(record, message):
    with pytest.raises(InputError, match=message):
        read([record])


@pytest.mark.parametrize(("prompt", "answer", "whole"), [([Q], [A], [Q, A]), ("a ", "b", "a b")])
def test_scoring_sees_the_tokens_that_training_saw(prompt, answer, whole):
    record = {"prompt": prompt, "chosen": answer, "rejected": "other"}
    trained = load_data([record], toy_tokenizer())[0].tokens[0].tolist()
    scored = load_inputs([whole, {"prompt": prompt, "completion": answer}], toy_tokenizer())
    assert [each.tokens[0].tolist() for each in scored] == [trained, trained]
    with pytest.raises(InputError, match="several answers"):
        load_inputs([record], toy_tokenizer())
