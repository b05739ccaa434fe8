import random

import pytest
import tokenizers

from jaxlora.data import Tokenizer, load_data, load_inputs, load_tokenizer
from jaxlora.data.text import encode
from jaxlora.errors import InputError
from tests.data.toy import read, shown, toy_tokenizer, turns, warnings, write_tokenizer


def labels(data):
    return [token for each in data for token in each.tokens[0][each.trained[0]].tolist()]


def test_each_file_can_be_one_document(tmp_path, caplog):
    texts = {"a.md": "# Title\n\nOne.\n", "b.txt": "question,answer\n\nQ,A", "c.txt": '{"text": "T"}\n'}
    for name, text in (texts | {"empty.md": "\n"}).items():
        (tmp_path / name).write_text(text, newline="\r\n")
    assert read(tmp_path, text_as="documents") == [f"<s>«{text}</s>»" for text in texts.values()]
    assert "empty.md is empty" in warnings(caplog)[0]
    assert len(load_inputs(tmp_path / "a.md", toy_tokenizer(), text_as="documents")) == 1
    with pytest.raises(InputError, match="text_as='documents'"):
        read(tmp_path / "a.md")
    with pytest.raises(InputError, match="text_as is 'document'"):
        read(tmp_path, text_as="document")


def test_pieces_repeat_the_bos_and_one_token_of_context(caplog):
    data = load_data([{"text": "acdefgh"}, {"text": "xy"}], toy_tokenizer(), max_length=5, overlong="split")
    assert shown(data) == ["<s>«acde»", "<s>e«fgh»", "<s>h«</s>»", "<s>«xy</s>»"]
    assert (data.counts["split"], data.n_truncated, data.n_dropped, warnings(caplog)) == (1, 0, 0, [])


@pytest.mark.parametrize("limit", [2, 3, 4, 7, 20, 21, 64])
def test_splitting_trains_on_every_token_exactly_once(limit):
    rng = random.Random(limit)
    records = [{"text": "".join(rng.choices("ab é\n", k=size)) + "."} for size in range(45)]
    records += [turns("Q" * 50, "A" * 30, "R" * 40, "B"), {"input_ids": list(range(41))}]
    data = load_data(records, toy_tokenizer(), max_length=limit, overlong="split")
    assert labels(data) == labels(load_data(records, toy_tokenizer(), max_length=None))
    assert data.longest == limit and data.each("labels").min() > 0
    assert data.counts["split_answers"] == 1


def test_a_pair_is_not_split():
    with pytest.raises(InputError, match=r"index 0: .*cannot be split"):
        read([{"prompt": "Q", "chosen": "long answer", "rejected": "B"}], max_length=5, overlong="split")


@pytest.mark.parametrize("splitter", ["bytes", "none"])
def test_windows_give_the_ids_of_the_whole_text(splitter, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "WINDOW", 512)
    monkeypatch.setattr(encode, "_OVERLAP", 128)
    rng = random.Random(0)
    words = ["the", " kiln", " ", "\n\n", "é😀", "123", "a" * 999, " " * 700, "</s>", "ab"]
    texts = ["".join(rng.choices(words, [300] * 6 + [1, 1, 30, 300], k=4000)) for _ in range(6)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    kinds = tokenizers.pre_tokenizers
    backend.pre_tokenizer = kinds.ByteLevel() if splitter == "bytes" else kinds.Metaspace(split=False)
    backend.train_from_iterator(texts[:1], tokenizers.trainers.BpeTrainer(vocab_size=90, show_progress=False))
    backend.save(str(write_tokenizer(tmp_path) / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    for text in texts:
        runs, (whole,) = list(encode.encode_windows(tokenizer, text)), tokenizer.encode_many([text])
        assert len(runs) > 2
        assert [token for ids, _ in runs for token in ids] == whole.ids
        assert [place for _, offsets in runs for place in offsets] == whole.offsets


def test_a_huge_record_is_tokenised_only_as_far_as_it_is_kept(monkeypatch):
    sizes, encode_many = [], Tokenizer.encode_many
    monkeypatch.setattr(
        Tokenizer, "encode_many", lambda self, texts: sizes.extend(map(len, texts)) or encode_many(self, texts)
    )
    huge = "a big pot. " * 1_300_000
    records = [[{"text": text}, turns("Q", text)] for text in (huge, huge[:9000])]
    assert len({load_data(each, toy_tokenizer()).fingerprint for each in records}) == 1
    assert sum(sizes) < 5 * encode.WINDOW


def test_a_long_answer_is_split_with_its_labels_in_place():
    answer = "a big pot. " * 15_000
    data = load_data([turns("Q" * 70_000, answer)], toy_tokenizer(), overlong="split")
    assert toy_tokenizer().decode(labels(data)) == answer + "\n"
