import itertools
import operator
import threading

import jax
import numpy as np
import pytest

from jaxlora.batch import Layout
from jaxlora.data import Loader, batches, load_data, load_inputs, prefetch
from jaxlora.errors import InputError


def random_data(rng, kind, count):
    """Examples with shared stems, copies, and sequences that are prefixes of others."""

    def ids(most, least=1):
        return rng.integers(0, 3, rng.integers(least, most + 1)).tolist()

    stems = [ids(most) for most in (1, 20, 90)]
    prompts = [stems[rng.integers(3)] + ids(rng.choice([1, 10, 200], p=[0.3, 0.65, 0.05])) for _ in range(count)]
    if kind == "inputs":
        return load_inputs([{"input_ids": prompt} for prompt in prompts])
    if kind == "sft":
        share = rng.choice([0.3, 1])
        masks = [[*(rng.random(len(prompt) - 1) < share), 1, rng.integers(2)] for prompt in prompts]
        return load_data([{"input_ids": [*p, 1], "completion_mask": m} for p, m in zip(prompts, masks, strict=True)])
    records = []
    for prompt in prompts:
        answers = [[3, *ids(30)], *(ids(30) for _ in range(rng.integers(1, 6)))]
        if rng.integers(2):
            records.append({"prompt_ids": prompt, "ranked": answers})
        else:
            records.append({"prompt_ids": prompt, "chosen": answers[0], "rejected": answers[1], "margin": rng.random()})
    return load_data(records)


def rows_of(update):
    for batch in update.batches:
        for index in range(len(batch.row)):
            yield jax.tree.map(operator.itemgetter(index), batch)


def seen_by(row, slot):
    """The tokens that a slot attends to, going by the mask alone."""
    (visible,) = np.nonzero(row.end[: slot + 1] > slot)
    assert row.positions[visible].tolist() == list(range(len(visible)))
    return row.tokens[visible].tobytes()


@pytest.mark.parametrize("seed", range(36))
def test_an_epoch_holds_every_label_and_pair_once_with_its_own_context(seed):
    rng = np.random.default_rng(seed)
    data = random_data(rng, ["sft", "preference", "inputs"][seed % 3], rng.choice([1, 5, 40, 150]))
    layout = Layout(
        row_length=int(rng.choice([16, 64, 128, 512])),
        rows_per_device=int(rng.choice([1, 1, 2])),
        devices=int(rng.choice([1, 1, 3])),
        fixed_rows=rng.random() < 0.3,
        share_prefixes=rng.random() < 0.8,
    )
    reference = rng.normal(size=data.n_sequences).astype(np.float32)
    loader = Loader(data, batch_size=int(rng.choice([3, 16, 200])), layout=layout, seed=seed, reference=reference)
    updates = [loader.update(loader.steps_per_epoch + step) for step in range(loader.steps_per_epoch)]

    labels, pairs, ends = [], [], []
    for update in updates:
        assert [row.row for row in rows_of(update) if row.row >= 0] == list(
            range(max(b.row.max() for b in update.batches) + 1)
        )
        for batch in update.batches:
            blank = loader.empty_batch(batch.tokens.shape[1])
            assert batch.tokens.shape[1] in loader.row_lengths
            assert jax.tree.map(np.shape, vars(batch)) == jax.tree.map(np.shape, vars(blank))
        for row in rows_of(update):
            number = row.sequence_id
            for at in np.flatnonzero(row.label_weight):
                labels.append((number[row.label_sequence[at]], seen_by(row, row.label_slot[at]), row.label_token[at]))
            pairs += [
                (number[row.chosen[at]], number[row.rejected[at]], row.margin[at])
                for at in np.flatnonzero(row.pair_weight)
            ]
            ends += [
                (number[at], seen_by(row, row.last_slot[at]), row.reference[at]) for at in np.flatnonzero(number >= 0)
            ]

    sequences = [pair for each in data for pair in zip(each.tokens, each.trained, strict=True)]
    assert sorted(labels) == sorted(
        (n, ids[:at].tobytes(), ids[at]) for n, (ids, trained) in enumerate(sequences) for at in np.flatnonzero(trained)
    )
    assert sorted(pairs) == sorted(
        (*(pair + each.first_sequence), margin)
        for each in data
        for pair, margin in zip(each.pairs, each.margins, strict=True)
    )
    held = [ids[: np.flatnonzero(trained)[-1]] if data.kind == "sft" else ids for ids, trained in sequences]
    assert sorted(ends) == [(n, ids.tobytes(), reference[n]) for n, ids in enumerate(held)]
    totals = [sum(getattr(update, name) for update in updates) for name in ("examples", "tokens", "labels")]
    assert totals == [len(data), data.n_tokens, data.n_labels]


def test_a_pair_holds_its_prompt_once():
    data = load_data([{"prompt_ids": [7, 8], "chosen_ids": [3], "rejected_ids": [4, 5]}])
    (row,) = rows_of(Loader(data, batch_size=1, layout=Layout(row_length=8)).update(0))
    assert row.tokens.tolist() == [7, 8, 3, 4, 5, 0, 0, 0]
    assert row.positions.tolist() == [0, 1, 2, 2, 3, 0, 0, 0]
    assert row.end.tolist() == [5, 5, 3, 5, 5, 6, 7, 8]


def worked_problems(count, stems=((1,) * 25,)):
    rng = np.random.default_rng(0)
    bodies = [rng.integers(2, 999, int(rng.lognormal(5.15, 0.35))).tolist() for _ in range(count)]
    prompts = [stems[index % len(stems)] for index in range(count)]
    pairs = zip(prompts, bodies, strict=True)
    return load_data([{"input_ids": [*stem, *body], "labels": [-100] * len(stem) + body} for stem, body in pairs])


@pytest.mark.parametrize("batch_size", [8, 16, 320])
def test_little_is_wasted_with_few_shapes(batch_size):
    updates = list(batches(worked_problems(320), batch_size=batch_size))
    lengths = {batch.tokens.shape[1] for update in updates for batch in update.batches}
    assert sum(update.padding for update in updates) < 0.05 * sum(update.slots for update in updates)
    assert len(lengths) <= 5
    assert all(length % 64 == 0 for length in lengths)


@pytest.mark.parametrize(("stems", "most"), [([(1,) * 300], 0.55), ([(1,) * 300, (2,) * 300], 0.6)])
def test_rows_grow_to_share_a_long_prompt(stems, most):
    updates = list(batches(worked_problems(96, stems), batch_size=16))
    assert sum(update.slots for update in updates) < most * sum(update.tokens for update in updates)


def test_devices_get_equal_shares():
    updates = list(batches(worked_problems(128), batch_size=32, layout=Layout(devices=4)))
    assert sum(update.padding for update in updates) < 0.1 * sum(update.slots for update in updates)


def contents(update):
    return [[values.tolist() for values in jax.tree.leaves(row)] for row in rows_of(update) if row.row >= 0]


def test_fixed_rows_do_not_depend_on_the_devices():
    data = random_data(np.random.default_rng(1), "preference", 30)
    layouts = [Layout(row_length=128, devices=devices, fixed_rows=True) for devices in (1, 2, 8)]
    first, *others = (contents(Loader(data, batch_size=20, layout=layout).update(2)) for layout in layouts)
    assert len(first) > 4
    assert others == [first, first]


def test_order_depends_on_the_seed_and_the_epoch_only():
    data = worked_problems(20)
    loader = Loader(data, batch_size=8, seed=3)
    assert [len(loader.indices(step)) for step in range(4)] == [8, 8, 4, 8]
    assert loader.indices(0) != loader.indices(3)
    assert loader.indices(0) != Loader(data, batch_size=8, seed=4).indices(0)
    assert loader.indices(10**12) == Loader(data, batch_size=8, seed=3, layout=Layout(64, devices=2)).indices(10**12)
    assert Loader(data, batch_size=8, shuffle=False).indices(5) == [16, 17, 18, 19]


def test_workers_and_seeking_give_the_same_updates():
    data = worked_problems(20)
    expected = [contents(update) for update in batches(data, batch_size=3, epochs=2, workers=0)]
    assert len(expected) == 14
    for workers, depth, start in [(1, 1, 0), (4, 3, 0), (2, 2, 9)]:
        updates = batches(data, batch_size=3, epochs=2, start=start, workers=workers, depth=depth)
        assert [contents(update) for update in updates] == expected[start:]


def test_prefetch_places_on_workers_reports_errors_and_ends_its_threads():
    loader, before = Loader(worked_problems(4), batch_size=2), set(threading.enumerate())
    updates = prefetch(loader, itertools.count(), workers=2, place=lambda batch: threading.current_thread())
    assert next(updates).batches[0] not in before
    updates.close()
    with pytest.raises(ZeroDivisionError):
        next(prefetch(loader, range(9), place=lambda batch: 1 / 0))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"seed": -1}, {"workers": -1}, {"reference": np.zeros(3)}])
def test_bad_settings(options):
    with pytest.raises(InputError, match=next(iter(options))):
        batches(worked_problems(2), **options)
