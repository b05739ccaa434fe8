"""Records with images: the ways to give them, what is refused, and what tells two images apart."""

import base64
import gc
import hashlib
import io
import json
import os
import struct

import numpy as np
import pytest
from PIL import Image

from jaxlora.data import cache, inspect_data, load_data, load_inputs, load_tokenizer, mix_data
from jaxlora.data.images import decoding, originals, picture
from jaxlora.errors import InputError
from tests.data.toy import CHATML, shown, toy_tokenizer, turns, warnings, write_tokenizer

PAD, START, END = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
WRITTEN = START + PAD + END
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    f"{{{{ '{WRITTEN}' if p.type == 'image' else p.text }}}}{{% endfor %}}{{% endif %}}"
)
TEMPLATE = CHATML.replace("{{ m.content }}", PARTS)
PAIR = {"question": "What?", "answer": "Noise."}
IMAGE = {"type": "image"}


def write_model(folder, template=TEMPLATE, **settings):
    """A token covers 4 x 4 pixels."""
    write_tokenizer(folder, template, ("<|im_start|>", "<|im_end|>", PAD, START, END))
    (folder / "config.json").write_text('{"model_type": "qwen3_vl"}')
    settings = {"patch_size": 2, "min_pixels": 16, "max_pixels": 1600} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_model(tmp_path_factory.mktemp("model")))


def noise(seed=0, size=(8, 4)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def texts(data):
    return [text.replace(START + PAD * 2 + END, "@") for text in shown(data, data.tokenizer)]


def exchange(question, answer="Noise."):
    return f"<s><|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|>\n»"


def asking(*content):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "Noise."}]}


def test_every_way_to_give_an_image_is_the_same_example(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "é a.png").write_bytes(content := encoded(noise()))
    bare = base64.b64encode(content).decode()
    url = f"data:image/png;base64,{bare}"
    with Image.open(path) as opened:
        sources = [path, str(path), " e\u0301 a.png ", path.as_uri(), content, url, bare, noise(), opened]
        sources += [{"bytes": content, "path": None}, {"bytes": None, "path": path.name}, json.dumps([path.name])]
        records = [PAIR | {"image": each} for each in sources] + [PAIR | {"Images": [path]}]
        records += [PAIR | {"question": f"{tag}What?", "image_path": path} for tag in ("<image>", PAD, WRITTEN)]
        records += [asking(part, "What?") | {"images": [path]} for part in (IMAGE, IMAGE | {"index": 0, "text": None})]
        parts = [IMAGE | {"image": path}, IMAGE | {"url": url}, {"type": "image_url", "image_url": {"url": url}}]
        records += [asking(part, "What?") for part in parts]
        records += [{"messages": [turns("What?")[0] | {"images": [bare]}, turns("", "Noise.")[1]]}]
        data = load_data(records, tokenizer)
        assert opened.tile  # Its pixels were not loaded, and so they are not held.
    assert texts(data) == [exchange("@What?")] * len(records) and not data.origin.warnings()
    assert len(data.pictures) == 2  # The file's bytes, and the pixels in memory.
    assert all(each.image().tobytes() == noise().tobytes() for each in data.pictures)


def test_images_take_their_places_in_order_beside_text_alone(tokenizer):
    images = [noise(n) for n in range(3)]
    talk = {"messages": turns("<image> or <image>?", "An <image> tag.", "And <image>", "No."), "images": images}
    data = load_data([talk, PAIR, PAIR | {"images": []}], tokenizer, labels="all")
    ids, trained = data[0].tokens[0], data[0].trained[0]
    assert [picture.picture_of(each).image().tobytes() for each in ids[ids < 0][::2]] == [x.tobytes() for x in images]
    of_images = (ids < 0) | np.isin(ids, [tokenizer.token_id(START), tokenizer.token_id(END)])
    assert (trained[1:] == ~of_images[1:]).all() and "An <image> tag." in tokenizer.decode(ids)
    assert data[1].tokens[0].tolist() == data[2].tokens[0].tolist() and data[1].tokens[0].min() >= 0


def test_text_alone_is_read_as_by_a_model_without_images(tokenizer, tmp_path, caplog):
    (write_model(tmp_path) / "config.json").write_text('{"model_type": "qwen3"}')
    records = [PAIR, PAIR | {"question": "What is an <image> tag?"}]
    assert load_data(records, tokenizer).fingerprint == load_data(records, load_tokenizer(tmp_path)).fingerprint
    (warning,) = warnings(caplog)
    assert "index 1" in warning and "--column image=NAME" in warning


@pytest.mark.parametrize("value", [noise(), "scans/a.PNG", [{"bytes": b"1"}]])
def test_images_under_another_name_are_reported(tokenizer, value):
    (warning,) = load_data([PAIR | {"page": value, "id": "7"}], tokenizer).origin.warnings()
    assert "--column image=page" in warning


def test_every_kind_of_data_takes_images(tokenizer):
    image = {"image": noise()}
    pair = {"question": "What?", "chosen": "Noise.", "rejected": "Cat."} | image
    whole = {side: turns("<image>What?", pair[side]) for side in ("chosen", "rejected")} | image
    both = [exchange("@What?"), exchange("@What?", "Cat.")]
    for objective in ("dpo", "reward", "kto"):
        assert texts(load_data([pair, whole], tokenizer, objective=objective)) == both * 2
    classes = load_data([image | {"label": "a"}, image | {"text": "b", "label": "b"}], tokenizer, objective="classify")
    assert texts(classes) == ["<s>@", "<s>@b"]
    assert texts(load_inputs([image, image | {"text": "a <image>"}], tokenizer)) == ["<s>@</s>", "<s>a @</s>"]
    plain = [image | {"prompt": "It is <image>:", "completion": "x"}, image | {"text": "x"}]
    assert texts(load_data(plain, tokenizer)) == ["<s>It is @:«x</s>»", "<s>@«x</s>»"]

    prompts = load_data([PAIR | image], tokenizer, objective="grpo")
    assert prompts[0].tokens[0].tolist() == tokenizer.encode_prompt({"question": "What?"} | image)
    fields = prompts.fields(0)
    assert fields.others == {"answer": "Noise.", "images": list(prompts.pictures)}
    assert (
        fields.prompt == "What?"
        and texts(load_data([fields.context | {"completion": "Noise."}], tokenizer)) == both[:1]
    )


@pytest.mark.parametrize("template", [CHATML, TEMPLATE.replace("m.content is string", "false")], ids=["text", "parts"])
def test_templates_that_take_only_text_or_only_parts(tmp_path, template):
    data = load_data([PAIR | {"image": noise()}, PAIR], load_tokenizer(write_model(tmp_path, template)))
    assert texts(data) == [exchange("@What?"), exchange("What?")]


def test_tables_and_a_folder_in_the_hubs_layout(tokenizer, tmp_path):
    pandas = pytest.importorskip("pandas")
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(content := encoded(noise()))
    (tmp_path / "a.csv").write_text("question;answer;Photo\nWhat?;Noise.;pictures\\a.png\nWhat?;Noise.;\n")
    rows = [PAIR | {"images": [{"bytes": content, "path": "a.png"}]}, PAIR | {"images": []}]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    write_lines(tmp_path / "pictures" / "metadata.jsonl", [PAIR | {"file_name": "a.png"}, PAIR])
    expected = load_data(rows, tokenizer).fingerprint
    assert load_data(tmp_path / "a.csv", tokenizer, columns={"image": "photo"}).fingerprint == expected
    for source in (tmp_path / "a.parquet", tmp_path / "pictures", pandas.DataFrame(rows)):
        data = load_data(source, tokenizer)
        assert data.fingerprint == expected and not data.origin.warnings()


def test_the_images_of_datasets_are_read_as_they_are_stored(tokenizer):
    datasets = pytest.importorskip("datasets")
    image = {"bytes": encoded(noise(), "JPEG"), "path": None}
    expected = load_data([PAIR | {"image": image}], tokenizer).fingerprint
    for name, value, feature in (("image", image, datasets.Image()), ("images", [image], [datasets.Image()])):
        features = datasets.Features(dict.fromkeys(PAIR, datasets.Value("string")) | {name: feature})
        source = datasets.Dataset.from_list([PAIR | {name: value}], features)
        assert load_data(source, tokenizer).fingerprint == expected
        assert "JpegImageFile" in repr(source[0])
        assert texts(load_data(source.to_iterable_dataset(), tokenizer)) == [exchange("@What?")]


def test_paths_in_a_folder_of_splits_start_at_that_folder(tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list([PAIR | {"image": "a.png"}]).save_to_disk(tmp_path)
    noise().save(tmp_path / "a.png")
    assert texts(load_data(tmp_path, tokenizer)) == [exchange("@What?")]


def _turned(kind, orientation):
    """The picture as a camera stores it, which the tag tells a viewer to turn back."""
    pixels = np.asarray(UPRIGHT)
    stored = {2: pixels[:, ::-1], 3: pixels[::-1, ::-1], 4: pixels[::-1], 6: np.rot90(pixels), 8: np.rot90(pixels, -1)}
    stored |= {5: pixels.swapaxes(0, 1), 7: pixels[::-1, ::-1].swapaxes(0, 1)}
    (tags := Image.Exif())[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    return encoded(Image.fromarray(stored[orientation]), kind, exif=tags, **options)


GREYS = np.kron([[0, 51, 102], [153, 204, 255]], np.ones((8, 8))).astype(np.uint8)
UPRIGHT = Image.fromarray(GREYS).convert("RGB")
HIDDEN = Image.fromarray(np.where(GREYS == 255, 7, GREYS).astype(np.uint8))  # 7 is transparent.
INK = Image.fromarray(np.stack([0 * GREYS] * 3 + [255 - GREYS], -1))  # Black, with the greys as its alpha.
SAVED = {
    **{f"JPEG {n}": _turned("JPEG", n) for n in range(2, 9)},
    **{f"{kind} 6": _turned(kind, 6) for kind in ("PNG", "WEBP", "TIFF")},
    "grey": encoded(Image.fromarray(GREYS), "JPEG", quality=100, progressive=True),
    "alpha": encoded(INK),
    "grey with alpha": encoded(INK.convert("LA")),
    "palette": encoded(UPRIGHT.convert("P", palette=Image.Palette.ADAPTIVE), "BMP"),
    "transparent index": encoded(HIDDEN.convert("P"), "GIF", transparency=7),
    "transparent colour": encoded(HIDDEN.convert("RGB"), transparency=(7, 7, 7)),
    "CMYK": encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=100),
    "16 bits": encoded(Image.fromarray(GREYS.astype(np.uint16) * 257)),
    "16 bits, high byte first": encoded(Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2")), "TIFF"),
    "16-bit PGM": b"P5 24 16 65535\n" + (GREYS.astype(np.uint16) * 257).astype(">u2").tobytes(),
    "floats": encoded(Image.fromarray(GREYS / np.float32(255)), "TIFF"),
    "animated": encoded(UPRIGHT, "GIF", save_all=True, append_images=[noise(size=(24, 16))]),
}


@pytest.mark.parametrize("name", SAVED)
def test_pictures_as_people_save_them_give_what_a_viewer_shows(tokenizer, name):
    for source in (SAVED[name], Image.open(io.BytesIO(SAVED[name]))):
        (found,) = tokenizer.encode_prompt({"image": source}).pictures
        assert found.grids == ((4, 6),) and found.image().mode == "RGB"
        np.testing.assert_allclose(np.asarray(found.image(), float), np.asarray(UPRIGHT), atol=1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PAIR | {"image": "b.png"}, "b.png does not exist. A relative path starts at the data file's folder"),
        (PAIR | {"image": "."}, "is not a file"),
        (PAIR | {"image": "cut.png"}, "cut.png is broken"),
        (PAIR | {"image": "cut.jpg"}, "cut.jpg is broken"),
        (PAIR | {"image": "empty.png"}, "empty.png is empty"),
        (PAIR | {"image": "a.eps"}, "not in a known format"),
        (PAIR | {"image": "pages.tif"}, "several pages"),
        (PAIR | {"image": "large.png"}, "more than 80,000,000 pixels"),
        (PAIR | {"image": "thin.png"}, "thin.png is over 200 times as long"),
        (PAIR | {"image": "https://example.invalid/a.png"}, "is a URL, and jaxlora fetches none"),
        (asking({"type": "image_url", "image_url": {"url": "http://example.invalid/a"}}), "fetches none"),
        (PAIR | {"image": "data:image/png;base64,A"}, "not valid base64"),
        (PAIR | {"image": 5}, "must hold a path"),
        (PAIR | {"question": "<image><image>", "image": "a.png"}, "2 places for an image, and the field 'image' has 1"),
        (PAIR | {"question": "<image>", "images": ["a.png"] * 2}, "1 place for an image, and the field 'images' has 2"),
        (PAIR | {"question": "<image>"}, "1 place for an image, and the record has none"),
        (asking(IMAGE), "1 place for an image, and the record has none"),
        (asking(IMAGE | {"index": 1}) | {"image": "a.png"}, "2 places"),
        (PAIR | {"answer": PAD, "image": "a.png"}, "out of place"),
        ({"messages": [*turns("Draw."), {"role": "assistant", "content": [IMAGE]}], "image": "a.png"}, "user's images"),
        ({"input_ids": [1, 2], "image": "a.png"}, "token ids cannot say"),
        (PAIR | {"question": "x" * 30 + "<image>", "image": "a.png"}, "max_length of 40 it would lose"),
    ],
)
def test_a_bad_record_is_refused_by_its_line_or_skipped(tokenizer, tmp_path, monkeypatch, record, message):
    monkeypatch.setattr(decoding, "IMAGE_PIXELS", 5000)
    photo = noise(size=(64, 64))
    contents = {"a.png": encoded(noise()), "cut.png": encoded(photo)[:-99], "cut.jpg": encoded(photo, "JPEG")[:-99]}
    contents |= {"empty.png": b"", "a.eps": encoded(photo, "EPS"), "large.png": encoded(noise(size=(80, 80)))}
    contents |= {"pages.tif": encoded(photo, "TIFF", save_all=True, append_images=[photo])}
    for name, content in (contents | {"thin.png": encoded(noise(size=(300, 1)))}).items():
        (tmp_path / name).write_bytes(content)
    path = write_lines(tmp_path / "a.jsonl", [good := PAIR | {"image": "a.png"}, record, good])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        load_data(path, tokenizer, max_length=40)
    data = load_data(path, tokenizer, max_length=40, skip_bad=True)
    assert (len(data), data.counts["bad_records"], len(data.pictures)) == (2, 1, 1)


def test_max_length_never_cuts_an_image_or_its_markers(tokenizer):
    record = {"text": "abc<image>def", "image": noise()}  # A BOS, 3 letters, and then the image's 4 tokens.
    for limit in (5, 6, 7):
        with pytest.raises(InputError, match="lower max_image_tokens"):
            load_data([record], tokenizer, max_length=limit)
    assert texts(load_data([record], tokenizer, max_length=8)) == ["<s>«abc»@"]
    assert load_data([record], tokenizer, max_length=4).pictures == ()
    assert load_data([record, {"text": "a"}], tokenizer, max_length=6, overlong="drop").counts["too_long"] == 1
    with pytest.raises(InputError, match="cannot be split"):
        load_data([record], tokenizer, max_length=9, overlong="split")
    with pytest.raises(InputError, match="would lose some or all"):
        load_inputs([record], tokenizer, max_length=4)


def test_what_the_model_cannot_do_is_said_at_the_first_image(tmp_path):
    with pytest.raises(InputError, match="only text can be trained on this model"):
        toy_tokenizer().encode_prompt(asking(IMAGE | {"image": noise()})["messages"])
    tokenizer = load_tokenizer(write_model(tmp_path, patch_size="two"))
    assert len(load_data([PAIR], tokenizer)) == 1
    with pytest.raises(InputError, match=r"preprocessor_config\.json: patch_size"):
        load_data([PAIR, PAIR | {"image": noise()}], tokenizer, skip_bad=True)
    with pytest.raises(InputError, match="max_image_tokens is given"):
        load_tokenizer(write_tokenizer(tmp_path / "text"), max_image_tokens=64)


def test_changed_pixels_are_never_served_stale(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    path = write_lines(tmp_path / "a.jsonl", [PAIR | {"image": "a.bmp"}, PAIR])
    assert len(load_data(path, tokenizer, skip_bad=True)) == 1
    noise(0).save(image := tmp_path / "a.bmp")
    before, stamp = load_data(path, tokenizer, skip_bad=True), image.stat().st_mtime_ns
    noise(1).save(image)
    os.utime(image, ns=(stamp, stamp))
    after = load_data(path, tokenizer, skip_bad=True)
    assert len(before) == 2 and before.fingerprint != after.fingerprint
    assert after.pictures[0].image().tobytes() == noise(1).tobytes()
    with pytest.raises(InputError, match=r"a\.bmp has changed"):
        before.pictures[0].tiles()


def test_pictures_whose_ids_collide_stay_apart_and_keep_their_fingerprint(tokenizer, monkeypatch):
    class Colliding:
        def sha256(self, content):
            self.digest = "0" * 8 + hashlib.sha256(content).hexdigest()[8:]
            return self

        def hexdigest(self):
            return self.digest

    monkeypatch.setattr(picture, "hashlib", Colliding())
    records = [PAIR | {"image": noise(n)} for n in (70, 71)]
    data = load_data(records, tokenizer)
    ids, fingerprint = [each.id for each in data.pictures], data.fingerprint
    assert ids[1] - ids[0] == 1 << 24
    del data
    gc.collect()
    with pytest.raises(InputError, match="no image that is loaded"):
        picture.picture_of(ids[0])
    swapped = load_data(records[::-1], tokenizer)
    data = load_data(records, tokenizer)
    assert [each.id for each in data.pictures] == ids[::-1] and data.fingerprint == fingerprint != swapped.fingerprint


def test_images_without_a_file_are_not_held_in_memory(tokenizer):
    tracemalloc = pytest.importorskip("tracemalloc")
    contents = (encoded(noise(n, (200, 200)), "BMP") for n in range(100, 300))
    tracemalloc.start()
    data = load_data((PAIR | {"image": each} for each in contents), tokenizer)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2e6 and peak < 12e6  # The images have 24 MB.
    assert data.pictures[7].image().tobytes() == noise(107, (200, 200)).tobytes()
    digest = data.pictures[0].original.digest
    del data
    gc.collect()
    assert digest not in originals._originals


def test_a_split_keeps_the_questions_about_an_image_together(tokenizer):
    data = load_data([PAIR | {"answer": n, "image": noise(n % 10)} for n in range(40)], tokenizer)
    training, held = data.split(0.2)
    assert (len(held), len(held.pictures), len(training.pictures)) == (8, 2, 8)
    assert set(mix_data([training, held], [1, 1]).pictures) == set(data.pictures)


def test_inspect_tells_images_apart_and_shows_them(tokenizer, tmp_path):
    noise().save(path := tmp_path / "<b>.png")
    records = [PAIR | {"image": each} for each in (path, path, noise(1, (16, 8)))] + [PAIR]
    report = inspect_data(records, tokenizer, show=1)
    facts = json.loads(json.dumps(report.to_dict()))
    assert facts["duplicates"] == 1
    assert facts["images"] == {"count": 2, "examples": 3, "tokens": {"min": 2, "median": 8, "p95": 8, "max": 8}}
    assert exchange("[<b>.png, 8x4, 2 tokens]What?") in report.text()
    html = report._repr_html_()
    assert html.count("<img") == 1 and "<figcaption>&lt;b&gt;.png, 8x4, 2 tokens" in html
    assert Image.open(io.BytesIO(base64.b64decode(html.split("base64,")[1].split('"')[0]))).size == (8, 4)


@pytest.mark.parametrize("size", [(480, 6), (80, 1)])
def test_a_thin_image_never_passes_max_image_tokens(tmp_path, size):
    records = [PAIR | {"image": noise(size=size)}]
    load_data(records, load_tokenizer(folder := write_model(tmp_path, min_pixels=64, max_pixels=192)))
    with pytest.raises(InputError, match=r"index 0.* so thin .* the most is 12\..* max_image_tokens to 80 or more"):
        load_data(records, load_tokenizer(folder, max_image_tokens=12))
    assert load_data(records, load_tokenizer(folder, max_image_tokens=80)).pictures[0].tokens <= 80


def test_one_large_row_group_is_never_in_memory_at_once(tmp_path, tokenizer, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [PAIR | {"image": {"bytes": encoded(noise(n, (256, 256)), "BMP")}} for n in range(200)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet", write_batch_size=4)
    held, before, spool = [], pyarrow.total_allocated_bytes(), originals._spooled
    monkeypatch.setattr(originals, "_spooled", lambda x: held.append(pyarrow.total_allocated_bytes()) or spool(x))
    load_data(path, tokenizer)
    assert parquet.read_metadata(path).num_row_groups == 1 and len(held) == 200
    assert max(held) - before < path.stat().st_size / 3


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_inks_get_their_colours_from_the_profile(kind):
    """In this profile paper is white, black is black, and cyan prints as a middle grey."""
    ramp, unit = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + unit + ramp * 4
    table += bytes([255, 128, 128, 0, 128, 128] * 4 + [128, 128, 128, 0, 128, 128] * 4) + ramp * 3
    header = struct.pack(
        ">I4xI12s12x4s28x3i", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp", 63190, 65536, 54061
    )
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    for given, expected in ((profile, [119] * 3), (b"damaged", [0, 255, 255])):
        found = decoding.decode(encoded(cyan, kind, icc_profile=given), "a")
        np.testing.assert_allclose(found.getpixel((4, 4)), expected, atol=3)
