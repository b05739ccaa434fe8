"""Token ids and pixels of records with images, against transformers' processors."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("peft")
pytest.importorskip("trl")

import transformers
import trl

import jaxlora as jl
from jaxlora.data import load_data, load_tokenizer
from jaxlora.data.images.picture import picture_of
from jaxlora.inference.tuned import as_trained
from jaxlora.lora.chat_format import write_format
from jaxlora.models.saving import save_merged
from tests.parity import vision

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SIZES = [(31, 17), (9, 40), (12, 12), (3, 2), (150, 1), (2, 97), (200, 133)]
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


TALK = [
    {"role": "system", "content": [text("Be brief.")]},
    {"role": "user", "content": [IMAGE, text("\nWhat is this, and "), IMAGE, text(" that?")]},
    {"role": "assistant", "content": [text("Noise.")]},
    {"role": "user", "content": [text("And now?"), IMAGE]},
    {"role": "assistant", "content": [text("More.")]},
]


def write_files(folder, family, template=None, **settings):
    own = vision.FAMILIES[family]
    vision._write_tokenizer(folder, own["markers"], vision._ROWS_AND_COLUMNS * (family in ("idefics3", "smolvlm")))
    (folder / "chat_template.jinja").write_text(template or vision._TEMPLATE.replace("IMAGE", own["image"]))
    (folder / "processor_config.json").write_text(json.dumps(own["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(own["images"] | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": family, "vision_config": {"patch_size": 2}}))
    return folder


def their_tiles(given, patch=2):
    """transformers' pixels as one array of height, width and colour for each tile."""
    pixels = given["pixel_values"].numpy()
    if "image_grid_thw" in given:
        grids = given["image_grid_thw"].numpy()
        for (_, rows, columns), flat in zip(grids, np.split(pixels, np.cumsum(grids.prod(1))[:-1]), strict=True):
            blocks = flat.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
            yield blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)
    elif "image_position_ids" in given:
        for places, flat in zip(given["image_position_ids"].numpy(), pixels, strict=True):
            columns, rows = places.max(0) + 1
            blocks = flat[: rows * columns].reshape(rows, columns, patch, patch, 3)
            yield blocks.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)
    else:
        yield from pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)


def check(tokenizer, processor, images, messages=TALK):
    """Gives the pictures, whose pixels must be the same to the last bit."""
    data = load_data([{"messages": messages, "images": images}], tokenizer, max_length=None)
    prompt = tokenizer.encode_prompt({"messages": messages[:-1], "images": images})
    placeholder = tokenizer.token_id(tokenizer.image_processor().token)
    for ids, talk in ((np.array(prompt), messages[:-1]), (data[0].tokens[-1], messages)):
        given = vision.inputs(processor, talk, images, prompt=talk is not messages)
        assert np.where(ids < 0, placeholder, ids).tolist() == given["input_ids"][0].tolist()
    assert [picture_of(each) for each in dict.fromkeys(ids.tolist()) if each < 0] == list(data.pictures)
    assert not data.origin.warnings() and not data[0].trained[-1][ids < 0].any()
    ours = [tile for picture in data.pictures for tile in picture.tiles()]
    for tile, theirs in zip(ours, their_tiles(given), strict=True):
        assert tile.dtype == np.float32
        np.testing.assert_array_equal(tile, theirs[: len(tile), : tile.shape[1]])
        assert max(np.subtract(theirs.shape, tile.shape)) < 2  # Only what no patch covers is left out.
    return data.pictures


def pictures(first=0):
    return [vision.picture(*SIZES[(first + n) % len(SIZES)], seed=n) for n in range(3)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in vision.FAMILIES),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 45}, "max_image_size": {"longest_edge": 13}}),
        ("idefics3", {"size": {"longest_edge": 12}, "image_mean": [0.1, 0.2, 0.3]}),
        ("qwen2_5_vl", {"min_pixels": 300, "max_pixels": 900, "image_std": [0.2, 0.3, 0.4], "resample": 2}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_ids_and_pixels_are_those_of_transformers(tmp_path, family, settings):
    folder = write_files(tmp_path, family, **settings)
    for first in (0, 3, 6):
        check(load_tokenizer(folder), vision.load_processor(folder), pictures(first))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("idefics3", "idefics3"),
        ("smolvlm", "smolvlm"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_nothink"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
    ],
)
def test_the_families_own_templates(tmp_path, family, name):
    folder = write_files(tmp_path, family, (TEMPLATES / f"{name}.jinja").read_text())
    # Text alone goes to a template as a string if it takes one. Gemma 4's puts a space after a system prompt's parts.
    talk = [TALK[0] | {"content": "Be brief."}, *TALK[1:]] if family == "gemma4" else TALK
    check(load_tokenizer(folder), vision.load_processor(folder), pictures(), talk)


@pytest.mark.parametrize(
    ("family", "limit", "most"),
    [("smolvlm", 9, 9), ("smolvlm", 44, 9), ("smolvlm", 95, 90), ("qwen3_vl", 12, 12), ("gemma4", 200, 130)],
)
def test_the_saved_files_give_transformers_the_same_limit(tmp_path, family, limit, most):
    tokenizer = load_tokenizer(write_files(tmp_path, family), max_image_tokens=limit)
    images = [vision.picture(*size) for size in ((40, 39), (80, 60), (5, 4))]
    data = load_data([{"messages": TALK, "images": images}], tokenizer)
    write_format(data.format_to_save(), saved := tmp_path / "adapter")
    found = check(load_tokenizer(saved), vision.load_processor(saved), images)
    assert found == data.pictures and most <= max(each.tokens for each in found) <= limit


def test_an_adapter_and_its_merge_prepare_images_as_training_did(tmp_path, caplog):
    vision.write_checkpoint(base := tmp_path / "base", "idefics3")
    model, record = jl.load_model(base), {"image": vision.picture(30, 30)}
    data = load_data([record | {"question": "?", "answer": "!"}], load_tokenizer(base, max_image_tokens=9))
    jl.save_adapter(jl.init_adapter(model), saved := tmp_path / "adapter", data=data)

    def tokens(tokenizer):
        return tokenizer.encode_prompt(record).pictures[0].tokens

    _, tokenizer, adapter = jl.load_tuned(saved, model=model)
    save_merged(model, adapter, tmp_path / "merged")
    assert tokens(tokenizer) == tokens(load_tokenizer(tmp_path / "merged")) == 9
    assert tokens(as_trained(load_tokenizer(base), adapter)) == 9 and tokens(load_tokenizer(base)) == 45
    assert "max_image_tokens" not in caplog.text
    assert tokens(jl.load_tuned(saved, model=model, max_image_tokens=45).tokenizer) == 45
    assert "max_image_tokens is not the one" in caplog.text

    # An adapter without the processor's files takes its base's.
    recorded = json.loads((saved / "chat_format.json").read_text())
    for name in ("preprocessor_config.json", "processor_config.json"):
        del recorded["sha256"][name]
        (saved / name).unlink()
    (saved / "chat_format.json").write_text(json.dumps(recorded))
    assert tokens(jl.load_tuned(saved, model=model).tokenizer) == 45


@pytest.mark.hub
@pytest.mark.parametrize("limit", [None, 64])
def test_smolvlm_as_published_and_as_saved(tmp_path, limit):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tokenizer, images = load_tokenizer(name, max_image_tokens=limit), [vision.picture(320, 240)]
    talk = [{"role": "user", "content": [IMAGE, text("Total  12?")]}, TALK[2]]
    settings = {"do_image_splitting": False} if limit else {}
    (picture,) = check(tokenizer, transformers.AutoProcessor.from_pretrained(name, **settings), images, talk)
    assert picture.tokens == (limit or 13 * 64)
    if limit:
        write_format(load_data([{"messages": talk, "images": images}], tokenizer).format_to_save(), tmp_path)
        assert check(load_tokenizer(tmp_path), transformers.AutoProcessor.from_pretrained(tmp_path), images, talk)
