"""What a checkpoint's `quantization_config` says: how its matrices are stored, and which of them.

- bitsandbytes' NF4 takes 4.5 bits a weight, since double quantisation is undone as it loads. Its int8 has a scale for
  each row, and takes 8.
- `fp8` is E4M3 with a scale for each block, as Qwen publishes it, or for each tensor, as Mistral does.
  `compressed-tensors` may also have one for each group or row. They take 8.25 bits with blocks of 128, and otherwise 8.
- `mxfp4` is for gpt-oss's experts, and takes 4.25 bits.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxlora.errors import InputError, check_number

Block = tuple[int | None, int | None]  # The rows and the columns that share a scale. None is all of them.

NAMES = {"nf4": "NF4", "int8": "int8", "fp8": "FP8", "mxfp4": "MXFP4"}


class Quantization(NamedTuple):
    """The files decide how each tensor is read. This lets a model be sized before they are there."""

    scheme: str  # One of `NAMES`.
    block: Block = (None, None)
    kinds: tuple[str, ...] = ("linear", "experts")  # The kinds of site that it applies to.
    targets: tuple[str, ...] = ("",)  # Regexes that are found in the paths of the modules that are quantised,
    skipped: tuple[str, ...] = ()  # and in those of the modules that are left out.

    def covers(self, spellings: Iterable[str]) -> bool:
        """Whether the module with these spellings of its path is quantised."""
        paths = list(spellings)
        targeted, skipped = (
            any(re.search(pattern, path) for pattern in patterns for path in paths)
            for patterns in (self.targets, self.skipped)
        )
        return targeted and not skipped


def read_quantization(given: Mapping[str, Any], model_type: str) -> Quantization | None:
    """From config.json's values. A method that jaxlora cannot read is refused by name."""
    places = given, given.get("text_config") or {}
    keys = "quantization_config", "compression_config", "quantization"  # The last is MLX's.
    if not (found := next((place[key] for place in places for key in keys if place.get(key)), None)):
        return None
    method = found.get("quant_method", found) if isinstance(found, dict) else found
    try:
        if method == "mxfp4" and model_type == "gpt_oss":
            return Quantization("mxfp4", kinds=("experts",))
        if method == "bitsandbytes":
            return _bitsandbytes(found, str(given.get("transformers_version")))
        if method == "fp8":
            return _fine_grained(found)
        if method == "compressed-tensors":
            return _compressed_tensors(found)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise InputError(f"quantization_config is not that of {method} ({error!r}). Fetch it again.") from error
    raise _refusal(method)


def _refusal(method: object) -> InputError:
    return InputError(
        f"the checkpoint is already quantised (quantization_config: {method}), and jaxlora reads only FP8, "
        "bitsandbytes' NF4 and int8, and gpt-oss's MXFP4. Load the unquantised model with quantize='nf4' or 'int8'."
    )


def _bitsandbytes(found: Mapping[str, Any], version: str) -> Quantization:
    scheme = found.get("bnb_4bit_quant_type", "fp4") if found.get("load_in_4bit") else "int8"
    if scheme not in ("nf4", "int8"):
        raise _refusal(f"bitsandbytes {scheme}")
    # It takes linear modules only, which each expert's matrices were in transformers 4.
    kinds = ("linear", "experts") if version.startswith("4.") else ("linear",)
    return Quantization(scheme, kinds=kinds, skipped=_modules(found.get("llm_int8_skip_modules")))


def _fine_grained(found: Mapping[str, Any]) -> Quantization:
    for key, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if found.get(key) not in (None, usual):
            raise _refusal(f"fp8 with {key} {found[key]}")
    skipped = _modules(found.get("modules_to_not_convert") or found.get("ignored_layers"))
    return Quantization("fp8", _block(found.get("weight_block_size", (128, 128))), skipped=skipped)


def _compressed_tensors(found: Mapping[str, Any]) -> Quantization:
    groups = [group for group in found["config_groups"].values() if group["weights"]]
    if not groups or found.get("format") == "dense":
        raise _refusal("compressed-tensors with no compressed weights")
    if found.get("transform_config") or (found.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with transforms or sparsity")
    for own in (group["weights"] for group in groups):
        if (own["type"], own["num_bits"]) != ("float", 8) or not own.get("symmetric", True):
            raise _refusal(f"compressed-tensors {own['type']}{own['num_bits']}")

    def regexes(names: Iterable[str]) -> tuple[str, ...]:
        found = (
            "" if x == "Linear" else f"^(?:{x[3:]})" if x.startswith("re:") else f"^{re.escape(x)}$" for x in names
        )
        return tuple(re.compile(each).pattern for each in found)

    weights = groups[0]["weights"]
    block = _block(weights.get("block_structure") or (None, weights.get("group_size")))
    targets = regexes(name for group in groups for name in group["targets"])
    return Quantization("fp8", block, targets=targets, skipped=regexes(found.get("ignore") or ()))


def _modules(names: Iterable[str] | None) -> tuple[str, ...]:
    """transformers takes each name as a regex for whole parts of a path."""
    return tuple(re.compile(rf"(?:^|\.)(?:{name.strip('.')})(?:\.|$)").pattern for name in names or ())


def _block(given: Any) -> Block:
    if len(sizes := tuple(given or (None, None))) != 2:
        raise TypeError(f"a block has two sizes, not {given}")
    for size in sizes:
        check_number("The size of a block of scales", 1 if size is None else size, whole=True, least=1)
    return sizes[0], sizes[1]
