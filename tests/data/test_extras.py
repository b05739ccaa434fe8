"""A record's numbers on their way to `batch.extras`."""

import json

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.data import cache
from tests.inference.talker import talker
from tests.objectives.packed import pairs


def carried(data, name, **options):
    """(token, value) for each label, or (sequence, value) for each sequence, after checking that padding is 0."""
    found = []
    for batch in (batch for update in jl.batches(data, batch_size=4, **options) for batch in update.batches):
        by_label = data.extras[name] == "label"
        real, keys = (
            (batch.label_weight > 0, batch.label_token) if by_label else (batch.sequence_id >= 0, batch.sequence_id)
        )
        assert not batch.extras[name][~real].any()
        found += zip(keys[real].tolist(), batch.extras[name][real].tolist(), strict=True)
    return sorted(found)


@pytest.mark.parametrize("reading", [{}, {"max_length": 6}, {"max_length": 6, "overlong": "split"}])
@pytest.mark.parametrize("for_each_token", [False, True])
def test_each_label_keeps_its_number_through_cuts_splits_mixtures_and_shared_prefixes(reading, for_each_token):
    random, records = np.random.default_rng(0), []
    for _ in range(12):
        ids = [1, 2, 3, *random.integers(4, 90, random.integers(2, 14)).tolist()]
        numbers = [token / 2 for token in ids[0 if for_each_token else 2 :]]
        records.append({"input_ids": ids, "labels": [-100, -100, *ids[2:]], "half": numbers})
    parts = jl.load_data(records, extras=["half"], **reading).split(0.5)
    found = carried(jl.mix_data(parts, [1, 2]), "half")
    assert len(found) > 20 and all(value == token / 2 for token, value in found)


def test_a_number_goes_to_each_sequence_of_its_record():
    data = jl.load_data([each | {"meta": {"Trust": n}} for n, each in enumerate(pairs())], extras=["meta.trust"])
    assert carried(data, "meta.trust") == [(n, n // 2) for n in range(12)]


def test_verdicts_and_classes_come_the_same_way():
    records = [{"prompt": "a", "completion": "b", "label": n % 2, "weight": n} for n in range(3)]
    data = jl.load_data(records, talker().tokenizer, objective="kto", extras=["weight"])
    assert carried(data, "desirable") == [(0, 0), (1, 1), (2, 0)] and carried(data, "weight") == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]
    data = jl.load_data([{"text": "a", "label": name} for name in "zxy"], talker().tokenizer, objective="classify")
    assert carried(data, "label") == [(0, 2), (1, 0), (2, 1)]


def test_tables_the_cache_and_the_fingerprint_keep_them(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "cache"))
    (table := tmp_path / "a.csv").write_text("prompt;completion;Score\na;b;0,5\nc;d;-2\n", "utf-8-sig")
    first, again = (jl.load_data(table, talker().tokenizer, extras=["score"]) for _ in range(2))
    assert isinstance(again.store.columns["extra-0"].base, np.memmap) and "core" not in caplog.text
    assert carried(again, "score") == [(0, 0.5), (1, -2)] and first.fingerprint == again.fingerprint
    table.write_text("prompt;completion;Score\na;b;0,6\nc;d;-2\n")
    assert jl.load_data(table, talker().tokenizer, extras=["score"]).fingerprint != first.fingerprint
    table.write_text("prompt;completion;Score\na;b;TRUE\nc;d;1.200\n")
    with pytest.raises(jl.InputError, match=r"line 3: .* thousands or decimals"):
        jl.load_data(table, talker().tokenizer, extras=["score"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"wieght": 1}, "line 2: The field 'weight', which extras names, is missing.*'wieght'"),
        ({"weight": "heavy"}, "line 2: .*finite number"),
        ({"weight": [1, 2]}, "line 2: .*a number in some records and a list in others"),
    ],
)
def test_a_value_that_cannot_be_carried_is_refused_by_line(tmp_path, second, message):
    records = [{"input_ids": [1, 2, 3], "weight": 1}, {"input_ids": [1, 2, 3], **second}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(jl.InputError, match=message):
        jl.load_data(path, extras=["weight"])


def test_other_mistakes_are_refused():
    with pytest.raises(jl.InputError, match="has 5 numbers, and the record has 2 labels among 3 tokens"):
        jl.load_data([{"input_ids": [1, 2, 3], "w": [1] * 5}], extras=["w"])
    with pytest.raises(jl.InputError, match="give a list"):
        jl.load_data([{"input_ids": [1, 2, 3], "w": 1}], extras="w")
    plain, weighted = (jl.load_data([{"input_ids": [1, 2], "w": 1}], extras=each) for each in ([], ["w"]))
    with pytest.raises(jl.InputError, match="different extras"):
        jl.mix_data([plain, weighted], [1, 1])
