"""The token cache stays within its limit."""

import json
import os

import pytest

from jaxlora.data import cache, load, load_data


def test_the_entries_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)

    def read(number):
        if not (path := tmp_path / f"{number}.jsonl").exists():
            path.write_text((json.dumps({"input_ids": [number] * 1000}) + "\n") * 20)
        for entry in tmp_path.glob("cache/data/*"):  # A minute passes, since a file system's clock is coarse.
            os.utime(entry, (entry.stat().st_mtime - 60,) * 2)
        return load_data(path)

    def size():
        return sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())

    read(1)
    monkeypatch.setattr(cache, "MOST_BYTES", int(2.5 * size()))
    (mine := tmp_path / "cache" / "data" / "notes").mkdir()
    in_use = read(2)
    read(1), read(3)
    assert size() <= cache.MOST_BYTES and mine.exists() and in_use[19].tokens[0].tolist() == [2] * 1000
    monkeypatch.setattr(load, "build", lambda *_, **__: 1 / 0)
    read(1), read(3)
    with pytest.raises(ZeroDivisionError):
        read(2)
