"""How each family turns an image into tiles and tokens, by the settings in its processor's files."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxlora.errors import InputError, check_number

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # Height and width, in pixels or in tokens.
_OWN, _WHOLE = "preprocessor_config.json", "processor_config.json"
_HALVES = (0.5, 0.5, 0.5)


class _Values:
    """An image processor's settings over its defaults. Errors name the key."""

    def __init__(self, own: dict[str, Any], whole: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        self.own, self.whole = own, whole
        self._all = {**defaults, **{key: each for key, each in (own | whole).items() if each is not None}}

    def get(self, key: str) -> Any:
        value: Any = self._all
        for step in key.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return value

    def count(self, *keys: str) -> int:
        """The first of `keys` that is there."""
        key = next((key for key in keys if self.get(key) is not None), keys[-1])
        check_number(key, self.get(key), whole=True, least=1, below=2**40)
        return int(self.get(key))

    def grid(self, key: str) -> int:
        """The side of a square number of tokens."""
        if (side := math.isqrt(self.count(key))) ** 2 != self.count(key):
            raise InputError(f"{key} is {self.count(key)}; it must be a square number.")
        return side

    def channels(self, key: str) -> tuple[float, ...]:
        values = self.get(key) if isinstance(self.get(key), list | tuple) else [self.get(key)] * 3
        if len(values) != 3 or not all(isinstance(each, int | float) for each in values):
            raise InputError(f"{key} is {self.get(key)!r}; it must be three numbers.")
        return tuple(map(float, values))

    def expect(self, key: str, wanted: bool) -> None:
        if bool(self._all.get(key, wanted)) != wanted:
            raise InputError(f"{key} is {json.dumps(not wanted)}, which jaxlora does not implement. Remove it.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processor:
    """Its fields are all that the pixels and the tokens of an image depend on."""

    side: int  # Pixels along one token.
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    token: str  # What each of an image's tokens is, between `opening` and `closing`.
    opening: str
    closing: str

    DEFAULTS: ClassVar[dict[str, Any]]
    TOKENS: ClassVar[dict[str, str]]  # Those three, by their names in tokenizer_config.json.

    @classmethod
    def read(cls, values: _Values, patch: int | None) -> dict[str, Any]:
        """The family's own fields. `patch` is the tower's patch size, if it is known."""
        raise NotImplementedError

    def within(self, tokens: int) -> dict[str, Any]:
        """The settings under which transformers gives an image at most this many `tokens`."""
        raise NotImplementedError

    def grids(self, size: Size) -> tuple[Size, ...]:
        raise NotImplementedError

    def cut(self, image: "Image") -> list["Image"]:
        ((rows, columns),) = self.grids(image.size[::-1])
        return [self.resized(image, (rows * self.side, columns * self.side))]

    @property
    def placeholder(self) -> str:
        """What the processor replaces with an image."""
        return self.token

    @property
    def written(self) -> str:
        """What a chat template writes for an image, which holds the `placeholder`."""
        return self.placeholder

    def text(self, size: Size) -> str:
        """What replaces the `placeholder`, with one `token` for each whole tile."""
        return self.opening + self.token + self.closing

    def resized(self, image: "Image", size: Size) -> "Image":
        return image.resize(size[::-1], self.resample)

    def tiles(self, image: "Image") -> list[np.ndarray]:
        levels = (np.arange(256) * self.scale).astype(np.float32)[:, None]
        table = (levels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return [
            table[np.asarray(tile)[: rows * self.side, : columns * self.side], np.arange(3)]
            for tile, (rows, columns) in zip(self.cut(image), self.grids(image.size[::-1]), strict=True)
        ]


def _at_least(tokens: int, fewest: int) -> None:
    if tokens < fewest:
        raise InputError(f"max_image_tokens is {tokens}, and this model gives an image at least {fewest}. Raise it.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Idefics(Processor):
    """Square tiles that cover the image, and then the whole image as one more."""

    longest: int | None
    tile: int
    across: int  # Tokens along a tile.
    splits: bool

    DEFAULTS: ClassVar = {
        **{"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}},
        **{"image_seq_len": 169, "do_image_splitting": True},
    }
    TOKENS: ClassVar = {"image_token": "<image>", "opening": "<fake_token_around_image>"}

    @classmethod
    def read(cls, values: _Values, patch: int | None) -> dict[str, Any]:
        tile, across = values.count("max_image_size.longest_edge"), values.grid("image_seq_len")
        if patch and (tile - tile % patch) // across != tile // across:  # An adapter's folder has no config.json.
            values.own["patch_size"] = patch
        side = (tile - tile % values.own.get("patch_size", 1)) // across
        longest = values.count("size.longest_edge") if values.get("do_resize") else None
        splits = bool(values.get("do_image_splitting"))
        return {"side": side, "longest": longest, "tile": tile, "across": across, "splits": splits}

    def within(self, tokens: int) -> dict[str, Any]:
        _at_least(tokens, self.across**2)
        if (along := math.isqrt(tokens // self.across**2 - 1)) < 2:
            return {"do_image_splitting": False}
        longest = min(along * self.tile, max(self.longest or 0, 4 * self.tile))  # It also enlarges every image to this.
        return {"do_image_splitting": True, "do_resize": True, "size": {"longest_edge": longest}}

    def _steps(self, size: Size) -> list[Size]:
        """The sizes that an image is brought to, one after another."""
        steps = [size]

        def add(long: int, short: int) -> None:
            steps.append((max(short, 1), long) if steps[-1][1] >= steps[-1][0] else (long, max(short, 1)))

        def short_for(long: int) -> int:
            height, width = steps[-1]
            return int(long / (width / height) if width >= height else long * (width / height))

        if self.longest:
            add(self.longest, short_for(self.longest) + short_for(self.longest) % 2)
            if max(steps[-1]) > 4096:
                add(4096, short_for(4096))
                del steps[-2]
        if not self.splits:
            return [*steps[1:], (self.tile, self.tile)]
        long = math.ceil(max(steps[-1]) / self.tile) * self.tile
        add(long, math.ceil(max(short_for(long), 1) / self.tile) * self.tile)
        return steps[1:]

    def _places(self, size: Size) -> list[list[Size]]:
        rows, columns = (each // self.tile for each in self._steps(size)[-1])
        return [[(row, column) for column in range(columns)] for row in range(rows)] if rows * columns > 1 else []

    def grids(self, size: Size) -> tuple[Size, ...]:
        return ((self.across, self.across),) * (sum(map(len, self._places(size))) + 1)

    def cut(self, image: "Image") -> list["Image"]:
        size, tile = image.size[::-1], self.tile
        for step in self._steps(size):
            image = self.resized(image, step)
        boxes = [(x * tile, y * tile, (x + 1) * tile, (y + 1) * tile) for row in self._places(size) for y, x in row]
        return [*map(image.crop, boxes), self.resized(image, (tile, tile))]

    def text(self, size: Size) -> str:
        rows = [
            "".join(f"{self.opening}<row_{y + 1}_col_{x + 1}>{self.token}" for y, x in row) + "\n"
            for row in self._places(size)
        ]
        return "".join(rows) + "\n" * bool(rows) + f"{self.opening}<global-img>{self.token}{self.closing}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen(Processor):
    """The image near its own size, in whole tokens."""

    fewest: int  # Pixels.
    most: int
    is_strict: bool = dataclasses.field(repr=False, compare=False)  # Whether `most` is from max_image_tokens.

    DEFAULTS: ClassVar = {
        **{"resample": 3, "patch_size": 14, "merge_size": 2, "size": {"shortest_edge": 3136, "longest_edge": 1003520}},
        **{"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)},
    }
    TOKENS: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }

    @classmethod
    def read(cls, values: _Values, patch: int | None) -> dict[str, Any]:
        values.expect("do_resize", True)
        return {
            "side": values.count("patch_size") * values.count("merge_size"),
            "fewest": values.count("min_pixels", "size.shortest_edge"),
            "most": values.count("max_pixels", "size.longest_edge"),
            "is_strict": values.get("max_image_tokens") is not None,
        }

    def within(self, tokens: int) -> dict[str, Any]:
        most = tokens * self.side**2
        fewest = min(self.fewest, most // 4)  # A small image is rounded up, which must not take it past the limit.
        size = {"shortest_edge": fewest, "longest_edge": most}
        return {"size": size, "min_pixels": fewest, "max_pixels": most, "max_image_tokens": tokens}

    def grids(self, size: Size) -> tuple[Size, ...]:
        if max(size) > 200 * min(size):
            raise InputError("is over 200 times as long as it is wide, which this model cannot read. Crop it.")
        rows, columns = (round(each / self.side) for each in size)
        if rows * columns * self.side**2 > self.most:
            factor = math.sqrt(size[0] * size[1] / self.most)
            rows, columns = (max(1, math.floor(each / factor / self.side)) for each in size)
        elif rows * columns * self.side**2 < self.fewest:
            factor = math.sqrt(self.fewest / (size[0] * size[1]))
            rows, columns = (math.ceil(each * factor / self.side) for each in size)
        # transformers gives a side one token at least, however many the other then gets. Squeezing it would differ.
        if self.is_strict and min(rows, columns) == 1 and rows * columns > (most := self.most // self.side**2):
            raise InputError(
                f"is so thin that it would take {rows * columns} tokens, and the most is {most}. Crop or pad it, or "
                f"set max_image_tokens to {math.ceil(max(size) / min(size))} or more."
            )
        return ((rows, columns),)

    @property
    def written(self) -> str:
        return self.opening + self.token + self.closing

    def text(self, size: Size) -> str:
        return self.token


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3(Processor):
    """Every image as one square."""

    square: int
    across: int

    DEFAULTS: ClassVar = {"resample": 2, "size": {"height": 224, "width": 224}, "image_seq_length": 256}
    TOKENS: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }

    @classmethod
    def read(cls, values: _Values, patch: int | None) -> dict[str, Any]:
        values.expect("do_resize", True)
        values.expect("do_pan_and_scan", False)
        square, across = values.count("size.height"), values.grid("image_seq_length")
        if values.count("size.width") != square:
            raise InputError(f"size is {values.get('size')}; it must be a square.")
        return {"side": square // across, "square": square, "across": across}

    def within(self, tokens: int) -> dict[str, Any]:
        _at_least(tokens, self.across**2)
        return {}

    def grids(self, size: Size) -> tuple[Size, ...]:
        return ((self.across, self.across),)

    def cut(self, image: "Image") -> list["Image"]:
        return [self.resized(image, (self.square, self.square))]

    @property
    def placeholder(self) -> str:
        return self.opening

    def text(self, size: Size) -> str:
        return f"\n\n{super().text(size)}\n\n"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Processor):
    """The image in its own shape, as large as a budget of tokens allows."""

    budget: int

    DEFAULTS: ClassVar = {
        **{"resample": 3, "patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280},
        **{"do_normalize": False, "image_mean": 0, "image_std": 1},
    }
    TOKENS: ClassVar = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    _BUDGETS: ClassVar = (70, 140, 280, 560, 1120)

    @classmethod
    def read(cls, values: _Values, patch: int | None) -> dict[str, Any]:
        values.expect("do_resize", True)
        side = values.count("patch_size") * values.count("pooling_kernel_size")
        return {"side": side, "budget": values.count("max_soft_tokens")}

    def within(self, tokens: int) -> dict[str, Any]:
        _at_least(tokens, self._BUDGETS[0])
        return {"max_soft_tokens": max(each for each in self._BUDGETS if each <= tokens)}

    def grids(self, size: Size) -> tuple[Size, ...]:
        factor = math.sqrt(self.budget * self.side**2 / (size[0] * size[1]))
        rows, columns = (math.floor(factor * each / self.side) for each in size)
        long = min(max(size) // min(size), self.budget)
        return ((rows, columns) if rows and columns else (long, 1) if rows else (1, long),)


PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], Idefics),
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}


def has_processor(texts: Mapping[str, str]) -> bool:
    return _OWN in texts or '"image_processor"' in texts.get(_WHOLE, "")


def read_processor(
    model_type: str, texts: Mapping[str, str], *, patch: int | None = None, most_tokens: int | None = None
) -> tuple[Processor, dict[str, str]]:
    """The processor that a tokenizer's files describe, and the files that have to change for it to stay so."""
    family, loaded = PROCESSORS[model_type], {name: _loaded(texts, name) for name in (_OWN, _WHOLE)}
    before = json.dumps(loaded)
    is_nested = isinstance(loaded[_WHOLE].get("image_processor"), dict)  # As transformers now saves it, and prefers it.
    own = loaded[_WHOLE]["image_processor"] if is_nested else loaded[_OWN]
    config = _loaded(texts, "tokenizer_config.json")
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        config |= config[group] if isinstance(config.get(group), dict) else {}
    tokens = [config[key] if isinstance(config.get(key), str) else usual for key, usual in family.TOKENS.items()]

    def made() -> Processor:
        usual = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
        usual |= {"image_mean": _HALVES, "image_std": _HALVES}  # type: ignore[dict-item]
        counts = ("image_seq_len", "image_seq_length")  # transformers reads these only from the whole processor.
        whole = {key: loaded[_WHOLE].get(key) for key in counts}
        values = _Values(own, whole, usual | family.DEFAULTS)
        try:
            check_number("resample", values.get("resample"), whole=True, least=0, below=6)
            check_number("rescale_factor", values.get("rescale_factor"), above=0)
            is_normalised = values.get("do_normalize")
            return family(
                resample=values.get("resample"),
                scale=float(values.get("rescale_factor")) if values.get("do_rescale") else 1.0,
                mean=values.channels("image_mean") if is_normalised else (0.0,) * 3,
                std=values.channels("image_std") if is_normalised else (1.0,) * 3,
                token=tokens[0],
                opening=tokens[1],
                closing=tokens[-1],
                **family.read(values, patch),
            )
        except InputError as error:
            raise InputError(f"{_WHOLE if is_nested else _OWN}: {error}") from error

    if most_tokens is not None:
        own |= (changes := made().within(most_tokens))
        loaded[_OWN] |= changes if _OWN in texts else {}
    processor = made()
    changed = {name: values for name, values in loaded.items() if values != json.loads(before)[name]}
    return processor, {name: json.dumps(values, indent=2) + "\n" for name, values in changed.items()}


def _loaded(texts: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(texts.get(name, "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a JSON object ({error}). Copy or download it again.") from error
