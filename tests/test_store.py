import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxlora.errors import InputError, StorageError
from jaxlora.storage import store

FORMAT = {"kind": "test thing", "version": 2}
ARRAYS = {
    "a/b.c": np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32).T,
    "empty": np.zeros((0, 3), ml_dtypes.bfloat16),
    "scalar": np.array(2**40),
    "half": np.arange(4).astype(ml_dtypes.bfloat16),
    "flags": np.array([True, False]),
    "double": np.array([0.1, np.nan]),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(folder, arrays, metadata):
    def exact(named):
        return [(name, array.shape, array.dtype, array.tobytes()) for name, array in named.items()]

    loaded, loaded_metadata = store.load(folder, **FORMAT)
    assert (exact(loaded), loaded_metadata) == (exact(arrays), metadata)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store") / "saved"
    store.save(folder, ARRAYS, {"step": 1}, **FORMAT)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def test_round_trip(saved):
    assert_holds(saved, ARRAYS, {"step": 1})


def test_relative_path_and_no_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.save("new/folder", {}, {"text": "é"}, **FORMAT)
    assert_holds("new/folder", {}, {"text": "é"})


def test_async_save_copies_its_input_and_replaces_the_earlier_save(saved):
    array = np.ones(3)
    pending = store.save_async(saved, {"x": array}, {}, **FORMAT)
    array[:] = 0
    pending.result()
    assert_holds(saved, {"x": np.ones(3)}, {})
    assert sum(entry.is_dir() for entry in saved.iterdir()) == 1


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
@pytest.mark.parametrize("victim", ["manifest", "arrays"])
def test_damage_is_an_error(saved, victim, damage):
    files = [path for path in contents(saved) if path.parent.name == "d"]
    path = saved / store.MANIFEST if victim == "manifest" else max(files, key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    if damage != "remove":
        path.write_bytes(data if damage == "flip" else data[:100])
    with pytest.raises(StorageError, match="damaged"):
        store.load(saved, **FORMAT)


def test_edited_metadata_is_damage_and_can_be_saved_over(saved):
    manifest = saved / store.MANIFEST
    manifest.write_text(manifest.read_text().replace('"step": 1', '"step": 3'))
    with pytest.raises(StorageError, match="checksum"):
        store.load(saved, **FORMAT)
    store.save(saved, {}, {"step": 4}, **FORMAT)
    assert_holds(saved, {}, {"step": 4})


@pytest.mark.parametrize("other", [{"kind": "other"}, {"version": 1}])
def test_another_kind_or_a_newer_version_is_neither_read_nor_replaced(saved, other):
    before = contents(saved)
    with pytest.raises(InputError, match=r"test thing|newer"):
        store.load(saved, **FORMAT | other)
    with pytest.raises(InputError):
        store.save(saved, {}, {}, **FORMAT | other)
    assert contents(saved) == before


@pytest.mark.parametrize("name", ["notes.txt", store.MANIFEST])
def test_a_folder_of_other_things_is_untouched(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        store.save(tmp_path, ARRAYS, {}, **FORMAT)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_failed_save_keeps_the_earlier_one_and_leaves_nothing(saved, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(store, "write_json", full)
    for folder in (saved, saved.with_name("new")):
        with pytest.raises(StorageError, match="No space"):
            store.save_async(folder, {"x": np.ones(3)}, {}, **FORMAT).result()
    assert_holds(saved, ARRAYS, {"step": 1})
    assert list(saved.parent.iterdir()) == [saved]


def test_restore_checks_names_shapes_and_dtypes():
    tree = {"layers": [np.ones((2, 3), np.float32), np.arange(2)], "step": 3}
    arrays = store.flatten(tree)
    assert list(arrays) == ["layers/0", "layers/1", "step"]
    jax.tree.map(np.testing.assert_array_equal, store.restore(tree, arrays), tree)
    wrong = {"layers": [jax.ShapeDtypeStruct((3, 2), np.float32), np.ones(2)], "count": 0}
    with pytest.raises(InputError, match=r"step is not expected; count is missing; layers/0 is .*; layers/1 is"):
        store.restore(wrong, arrays)
