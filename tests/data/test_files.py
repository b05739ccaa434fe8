import csv
import gzip
import io
import json
import random

import pytest

from jaxlora.data import load_data, load_inputs
from jaxlora.data.events import Log
from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.data.read import json_files, text_files
from jaxlora.data.read.text_files import TextFile
from jaxlora.errors import InputError
from tests.data.toy import chat, read, shown, toy_tokenizer, turns, warnings

ROWS = [("Café, or “tea”?", "007"), ('Say "no"; twice\nplease', "NA"), ("Price", "1.50"), ("Tab\there", " null")]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]
EXPECTED = [chat(*row) for row in ROWS]


def table(rows, delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


LAYOUTS = {
    "a.jsonl": lines(RECORDS),
    "blank.jsonl": "\n" + lines(RECORDS).replace("}\n", "}\n \n").rstrip(),
    "lines.json": lines(RECORDS),
    "a.json": json.dumps(RECORDS, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({key: dict(enumerate(each[key] for each in RECORDS)) for key in RECORDS[0]}),
    "lists.json": json.dumps({key: [each[key] for each in RECORDS] for key in RECORDS[0]}, indent=1),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": ["question", "answer"], "index": [0, 1, 2, 3], "data": ROWS}),
    "no-suffix": lines(RECORDS),
    "a.csv": table(ROWS),
    "A.TSV": table(ROWS, "\t"),
    "sheet.txt": table(ROWS, "\t"),
    "semicolons.csv": "sep=;\n" + table(ROWS, ";"),
    "title.csv": "Text\nExported on Monday, by hand\n,\n" + table(ROWS, header=(" Question", "ANSWER ")) + ",\n\n",
    "extra.csv": table(
        [(n, a, "x", q, "") for n, (q, a) in enumerate(ROWS)], header=("", "answer", "note", "question", "")
    ),
    "pasted.csv": f"```csv\n{table(ROWS)}```\n",
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_files_as_saved_give_the_clean_examples(tmp_path, name):
    for saving, encode in SAVINGS.items():
        assert read(write(tmp_path, name + ".gz" * (saving == "gzip"), encode(LAYOUTS[name]))) == EXPECTED, saving


def test_random_text_survives_every_format(tmp_path):
    rng = random.Random(0)
    alphabet = [*"ab01 ,;|\t\n\"'\\{}[]é😀\u2028\x85\x0c", '""', "NA"]
    for _ in range(25):
        rows = [tuple("".join(rng.choices(alphabet, k=rng.randrange(8))) + "x" for _ in "qa") for _ in range(4)]
        records = [{"question": question, "answer": answer} for question, answer in rows]
        contents = {"a.csv": table(rows, rng.choice(",;")), "a.jsonl": lines(records), "a.json": json.dumps(records)}
        for name, content in contents.items():
            assert read(write(tmp_path, name, content)) == [chat(*row) for row in rows], content


def test_damaged_files_give_examples_or_an_input_error(tmp_path):
    rng = random.Random(0)
    for name, text in [*LAYOUTS.items()] * 15:
        content = bytearray(rng.choice([*SAVINGS.values()])(text))
        start = rng.randrange(len(content))
        content[start : start + rng.choice([1, 3, 999])] = rng.choice([b"", b'"', b"\n", b"[", rng.randbytes(1)])
        path = write(tmp_path, name, bytes(content))
        try:
            assert read(path)
        except InputError as error:
            assert str(path) in str(error)


def test_json_numbers_keep_their_spelling(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"question": "Q", "answer": 1.50}\n{"question": 7, "answer": 1e3}\n')
    assert read(path) == [chat("Q", "1.50"), chat("7", "1e3")]


def test_a_large_array_on_one_line_gives_its_records(tmp_path):
    records = [{"input_ids": [n, n + 1], "note": "é" * (n % 50) * 20, "flag": True} for n in range(1500)]
    path = write(tmp_path, "a.json", json.dumps(records, ensure_ascii=False))
    assert load_data(path, None, cache=False).fingerprint == load_data(records, None).fingerprint


def test_hand_typed_tables(tmp_path):
    assert read(write(tmp_path, "a.csv", 'question, answer\nQ, A\nR, "B, C"\n')) == [chat("Q", "A"), chat("R", "B, C")]
    assert read(write(tmp_path, "a.csv", "question,answer\nQ,A\nR,B,\n")) == [chat("Q", "A"), chat("R", "B")]
    unquoted = write(tmp_path, "a.tsv", 'question\tanswer\nQ\t"Hi\nR\t5 feet 2"\n')
    assert read(unquoted) == [chat("Q", '"Hi'), chat("R", '5 feet 2"')]
    assert read(write(tmp_path, "b.csv", "In;Out\nQ;A\n"), columns={"question": "in", "answer": "out"}) == [
        chat("Q", "A")
    ]


def test_plain_text_is_a_record_a_line(tmp_path):
    path = write(tmp_path, "a.txt", "one, two\r\n\r\n007\n")
    assert read(path) == ["<s>«one, two</s>»", "<s>«007</s>»"]
    assert shown(load_inputs(path, toy_tokenizer())) == ["<s>one, two</s>", "<s>007</s>"]


def test_line_aligned_files(tmp_path):
    source, target = write(tmp_path, "x.src", "Q\n\nR\n"), write(tmp_path, "x.tgt", "A\n\nB\n\n")
    for given in (source, target, [source, target], tmp_path / "x", tmp_path):
        assert read(given) == [chat("Q", "A"), chat("R", "B")]
    target.write_text("A\nB\n")
    with pytest.raises(InputError, match="must line up"):
        read(source)
    target.unlink()
    with pytest.raises(InputError, match=r"x\.tgt is missing"):
        read(source)


def test_several_files_a_pattern_or_a_folder(tmp_path):
    paths = [write(tmp_path, "train-1.csv", table(ROWS[:2])), write(tmp_path, "train-2.jsonl", lines(RECORDS[2:]))]
    for name in ("README.txt", ".hidden.json", "notes.pdf"):
        write(tmp_path, name, "not data")
    assert read(tmp_path) == read([str(path) for path in paths]) == EXPECTED
    write(tmp_path, "test.jsonl", lines(RECORDS))
    assert read(tmp_path / "train*") == EXPECTED
    with pytest.raises(InputError, match=r"test\.jsonl looks held out"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"Did you mean 'train-1\.csv'"):
        read(tmp_path / "trian-1.csv")


def test_columnar_sources_match_a_list(tmp_path):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "xy"]
    chats = [{"messages": turns("Q", "A")}, *({"messages": [*turns("Q"), call]} for call in calls)]
    alpaca = [{"instruction": "Q", "input": "I", "output": 1}, {"instruction": "Q", "input": None, "output": 2}]
    for records in (RECORDS, chats, alpaca):
        pandas.DataFrame(records).assign(image=b"\xff").to_parquet(tmp_path / "a.parquet")
        sources = [tmp_path / "a.parquet", pandas.DataFrame(records), pyarrow.Table.from_pylist(records), iter(records)]
        assert [read(source) for source in sources] == [read(records)] * 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', "line 3: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}\n', "line 2: .*'text' is given twice"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "x": ' + "[" * 70 + "]" * 70 + "}", "line 2: .*nested"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000, "line 2: .*nested"),
        ("a.json", '[{"text": "a"},\n {"txt": "b"}]', "line 2, record 2: .*Did you mean 'text'"),
        ("a.jsonl", '```json\n{"text": "a"}\n', "line 1: .*code fence"),
        ("a.jsonl", '{"text": "a"}\n// later\n', "line 2: .*a comment"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", }\n', "line 2: .*a comma with nothing after it"),
        ("a.csv", 'question,answer\n"two\nlines",A\nQ,\n', "line 4: .*'answer' is empty"),
        ("a.csv", "question,answer\nQ,A\nQ,1,000\n", "line 3: .*3 cells for 2 columns"),
        ("a.csv", "question,answer,note\nQ,A,\nOne, two,A,\n", "line 3: .*4 cells for 3 columns"),
    ],
    ids=range(11),
)
def test_a_bad_record_is_placed_and_can_be_skipped(tmp_path, name, content, message):
    path = write(tmp_path, name, content)
    with pytest.raises(InputError, match=f"{name}, {message}"):
        read(path)
    data = load_data(path, toy_tokenizer(), skip_bad=True)
    assert (len(data), data.counts["bad_records"]) == (1, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no records"),
        ("a.csv", "question,answer\n", "holds no records"),
        ("a.csv", "Q,A\nR,B\n", "no known shape"),
        ("a.csv", 'question,answer\nQ,"A\nR,B\n', "line 2: .*not closed"),
        ("a.csv", "question,answer,Answer\nQ,A,B\n", "Two columns"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "ends before"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2, record 2: A comma is missing"),
        ("a.json", '[{"text": "a"},\n{"text": "b", "text": "c"}]', "line 2, record 2: .*given twice"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "line 2: .*not valid JSON"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: .*mixes"),
        ("a.txt", "привет".encode("cp1251"), "name its encoding"),
        ("a.txt", "café au lait\n".encode("cp1252") + "thé\n".encode(), "line 2: .*mixes"),
        ("a.txt", "thé\n".encode() * 50_000 + b"caf\xe9 noir\n", "line 50001: .*mixes"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0", "not a text file"),
        ("a.jsonl.gz", gzip.compress(lines(RECORDS).encode())[:-9], "damaged gzip"),
        ("a.parquet", b"PAR1", "Parquet|pyarrow"),
        ("a.yaml", "text: a", "format .* is not clear"),
    ],
    ids=range(17),
)
def test_unreadable_files_are_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, name, content), skip_bad=True)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(
    "start",
    [
        "plain words\n" * 30_000,
        "a" * 65_531 + "\n",
        '<meta charset="windows-1252">\n',
        "# coding: utf-8\n",
        "BMW,ID3\n",
    ],
    ids=["late", "at the edge of a block", "html", "python", "like a magic number"],
)
def test_the_encoding_is_that_of_the_bytes_wherever_they_are(tmp_path, encoding, start, caplog):
    path = write(tmp_path, "a.txt", (start + "Café – €5\n").encode(encoding))  # noqa: RUF001
    assert "".join(TextFile(path, None, log := Log()).lines()) == start + "Café – €5\n"  # noqa: RUF001
    assert ["Windows-1252" in note for note in log.notes] == [True] * (encoding == "cp1252")


def test_a_last_byte_alone_can_show_the_encoding(tmp_path):
    assert read(write(tmp_path, "a.txt", "one\nCafé".encode("cp1252")))[1] == "<s>«Café</s>»"


def test_terminal_escapes_are_text(tmp_path):
    assert read(write(tmp_path, "a.txt", "\x1b[1mé\x1b[0m\n")) == ["<s>«\x1b[1mé\x1b[0m</s>»"]


def test_one_record_is_not_taken_for_a_table(tmp_path):
    question, answer = turns("Q", "A")
    for record in ({"prompt": question, "completion": answer}, {"prompt": [question], "completion": [answer]}):
        assert read(write(tmp_path, "a.json", json.dumps(record))) == [chat("Q", "A")]


@pytest.mark.parametrize(
    ("content", "texts", "warning"),
    [
        ("Text, question, and all that.\nSo, it, goes\n", ["Text, question, and all that.", "So, it, goes"], "as text"),
        ("text\tlanguage\nHello\ten\n", ["Hello"], "as the header"),
        ("Frage\tAntwort\nWer\tIch\n", ["Frage\tAntwort", "Wer\tIch"], "as text"),
        ("One, two.\nAnswer\n\tIndented\n", ["One, two.", "Answer", "\tIndented"], None),
    ],
)
def test_a_txt_file_that_could_be_either_says_how_it_was_read(tmp_path, caplog, content, texts, warning):
    path = write(tmp_path, "a.txt", content)
    assert read(path) == [f"<s>«{text}</s>»" for text in texts]
    assert [warning in each and "text_as" in each for each in warnings(caplog)] == [True] * bool(warning)
    assert len(read(path, text_as="lines")) == content.count("\n") and not warnings(caplog)


def test_how_a_file_was_read_is_said_even_if_reading_it_fails(tmp_path, caplog):
    with pytest.raises(InputError, match="line 2"):
        read(write(tmp_path, "a.txt", "Input, output\nThese are the two ends of a pipe.\n"))
    assert "line 1 is read as the header of a table" in warnings(caplog)[0]


def test_a_table_can_be_asked_for(tmp_path):
    assert read(write(tmp_path, "a.txt", "question, answer, Is it so?\nQ, A, yes\n"), text_as="table") == [
        chat("Q", "A")
    ]


def test_a_margin_may_have_a_decimal_comma(tmp_path):
    def margins(delimiter, *cells):
        content = table(
            [("Q", "1,5", "B", cell) for cell in cells], delimiter, ("prompt", "chosen", "rejected", "margin")
        )
        data = load_data(write(tmp_path, "a.csv", content), toy_tokenizer())
        assert shown(data)[0] == "<s>Q«1,5</s>»"
        return [float(each.margins[0]) for each in data]

    assert margins(";", "1,5", "-0,25", "1,125", "2.5") == [1.5, -0.25, 1.125, 2.5]
    assert margins(",", "1,5", "0,125") == [1.5, 0.125]
    with pytest.raises(InputError, match=r"line 2: .*'margin'.*'1,125'"):
        margins("\t", "1,125")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{"text": "HUGE"}\n{"text": "a"}\n{"text": "c"}'),
        ("a.json", '[{"text": "a"}, {"text": "HUGE\\"}]", "x": [{}]}, {"text": "c"}]'),
        ("a.csv", 'text,id\na,1\n"two\nHUGE\nlines",2\nc,3\n'),
        ("a.tsv", "text\tid\na\t1\nHUGE\t2\nc\t3\n"),
        ("a.txt", "a\nHUGE\nc\n"),
    ],
    ids=range(5),
)
def test_a_record_over_the_size_limit_can_be_skipped(tmp_path, monkeypatch, name, form):
    for module in (json_files, text_files):
        monkeypatch.setattr(module, "RECORD_CHARACTERS", 100_000)
    path = write(tmp_path, name, form.replace("HUGE", "x" * 700_000))
    with pytest.raises(InputError, match=r"line \d.*limit"):
        read(path)
    data = load_data(path, toy_tokenizer(), skip_bad=True)
    assert (shown(data), data.counts["bad_records"]) == (["<s>«a</s>»", "<s>«c</s>»"], 1)


def test_json_that_is_not_in_lines_is_refused_at_its_limit_and_not_read_further(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "JSON_SIZE", 100_000)
    records = [{"text": "a" * 1000}] * 400
    text = (json.dumps(records) + "\0").encode()
    for name, content in {"a.json": text, "a.json.gz": gzip.compress(text)}.items():
        with pytest.raises(InputError, match=f"{name} is larger than 100,000 bytes.*each line"):
            read(write(tmp_path, name, content), skip_bad=True)
    assert len(read(write(tmp_path, "b.json", lines(records)))) == 400


def test_another_encoding_can_be_named(tmp_path):
    assert read(write(tmp_path, "a.txt", "привет".encode("cp1251")), encoding="cp1251") == ["<s>«привет</s>»"]


def test_records_past_the_limits_are_refused(tmp_path):
    huge, loop = "a" * (RECORD_CHARACTERS + 200_000), []
    loop.append(loop)
    for name, text in {"a.jsonl": '{"text": "HUGE', "a.json": '[{"text": "HUGE"}]', "a.txt": "HUGE"}.items():
        with pytest.raises(InputError, match=r"line 1\b.*limit"):
            read(write(tmp_path, name, text.replace("HUGE", huge)), cache=False)
    for record in ({"text": huge}, {"messages": loop}):
        with pytest.raises(InputError, match="limit"):
            read([record])
