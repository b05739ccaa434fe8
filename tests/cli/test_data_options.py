import json

from tests.data.toy import CHATML, turns, write_tokenizer


def test_warnings_reach_standard_error_and_the_flags_mend_them(cli, tmp_path):
    model = write_tokenizer(tmp_path / "model", "{{ 'terse:' if terse }}" + CHATML)
    question, answer = turns("Q", "A")
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [question, answer | {"thinking": "Hm."}], "\x1b weight": 2})
    )
    printed = cli("inspect", "--no-keep-reasoning", model=model, data=tmp_path / "a.jsonl")
    assert printed.err.count("Warning: ") == 2 and "--keep-reasoning" in printed.err
    assert "\x1b" not in printed.err + printed.out
    options = {"model": model, "data": tmp_path / "a.jsonl", "chat_template_kwargs": '{"terse": true}'}
    printed = cli("inspect", **options)
    assert "terse:" in printed.out and "«<think>\nHm.\n</think>\n\nA" in printed.out
    assert "must be an object" in cli("inspect", expect=2, **options | {"chat_template_kwargs": "7"}).err


def test_a_run_records_how_its_data_was_read(cli, at, tmp_path):
    (tmp_path / "book.md").write_text("# One\n\nA few words.\n\nAnd a few more.\n")
    options = {"text_as": "documents", "overlong": "split", "max_length": 16, "chat_template_kwargs": '{"a": 1}'}
    common = {"model": at.model, "data": tmp_path / "book.md", "steps": 1, "devices": 1}
    cli("train", "--keep-reasoning", out=tmp_path / "a", **common, **options)
    cli("train", config=tmp_path / "a", out=tmp_path / "b")
    first, second = (json.loads((tmp_path / name / "settings.json").read_text()) for name in "ab")
    assert second["notes"].items() >= (options | {"keep_reasoning": True}).items()
    assert second["fingerprints"]["training_data"] == first["fingerprints"]["training_data"]
