"""A model's architecture as llama.cpp describes it. What llama.cpp would compute differently is refused by name."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxlora.errors import InputError
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import FAMILIES
from jaxlora.models.families.multimodal import MULTIMODAL, text_values
from jaxlora.models.families.values import FULL, SLIDING, Values
from jaxlora.models.model import Model
from jaxlora.models.rope import Rope, read_rope

_NAMES = dict.fromkeys(("llama", "mistral", "ministral"), "llama")
_NAMES |= {"ministral3": "mistral3", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3", "phi3": "phi3"}
_LLAMAS = ("llama", "mistral3")
_GEMMA_PERIOD, _GEMMA_27B_LAYERS = 6, 62


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str
    config: ModelConfig
    metadata: Mapping[str, Any]  # Its keys come after the name and a dot.
    rope_tensors: Mapping[str, np.ndarray]
    limit: str | None  # Why the file allows a shorter context than the model does.

    def arranged(self, module: str, array: np.ndarray) -> np.ndarray:
        """A module's weight or bias, or an adapter's B for it, as llama.cpp expects it."""
        config = self.config
        if self.name in _LLAMAS and module.endswith(("q_proj", "k_proj")):
            # Their RoPE pairs neighbouring features, and transformers' pairs a head's two halves.
            return array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if self.name == "gemma3" and module.endswith("norm"):
            array = array + np.float32(config.norm.offset)
            if module.endswith("q_norm"):  # No key holds the scores' scale. llama.cpp goes by the number of layers.
                is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS
                assumed = (config.hidden_size // config.num_attention_heads if is_27b else config.head_dim) ** -0.5
                array = array * np.float32((config.attention_scale or assumed) / assumed)
        return array


def architecture_of(model: Model) -> Architecture:
    """It needs no weights."""
    config = model.config
    if model.origin is None:
        raise InputError("A GGUF file needs a model that came from load_model, or from merging into one.")
    if config.model_type not in _NAMES:
        raise InputError(
            f"jaxlora writes no GGUF files for the family {config.model_type}, only for Llama, Mistral, Qwen 2 and 3, "
            "Gemma 3 and Phi-3. Merge into a folder, and give that to llama.cpp's convert_hf_to_gguf.py."
        )
    if config.labels:
        raise InputError(f"{model.name} is a reward model or a classifier, and jaxlora writes no GGUF files for those.")
    name, given = _NAMES[config.model_type], json.loads(model.origin.config_json)
    given = text_values(given) if given["model_type"] in MULTIMODAL else given
    values = Values({**FAMILIES[config.model_type].defaults, **given})
    _check_layers(name, config)
    context, limit = _context(name, config)
    metadata = {
        "vocab_size": config.vocab_size,
        "context_length": context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    rope, tensors = _rope(name, config, _rope_parameters(values, FULL))
    if name == "gemma3":
        metadata |= _gemma_windows(config, values)
    elif name == "phi3":
        metadata["attention.sliding_window"] = 0  # Older versions need the key.
    elif name == "mistral3":
        beta, period = config.blocks[0].mixer.position_scale  # type: ignore[attr-defined]
        metadata |= {"attention.temperature_scale": float(beta), "rope.scaling.original_context_length": period}
        # Ollama has code of its own for this family, which reads these.
        own = {key: x for key, x in values.rope_parameters().items() if key in ("mscale", "mscale_all_dim") and x}
        metadata |= {"rope.scaling_beta": float(beta)} | {f"rope.scaling.{key}": float(x) for key, x in own.items()}
    return Architecture(name, config, metadata | rope, tensors, limit)


def _refuse(config: ModelConfig, feature: str) -> NoReturn:
    raise InputError(f"llama.cpp cannot run a {config.model_type} model with {feature}. Merge into a folder instead.")


def _check_layers(name: str, config: ModelConfig) -> None:
    gelu = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    if config.activation not in (gelu if name == "gemma3" else ("silu", "swish")):
        _refuse(config, f"the activation {config.activation}")
    if name in ("qwen3", "gemma3") and config.biased:
        _refuse(config, "attention_bias")
    if name in ("qwen2", "phi3") and config.head_dim * config.num_attention_heads != config.hidden_size:
        _refuse(config, "a head_dim other than hidden_size / num_attention_heads")


def _context(name: str, config: ModelConfig) -> tuple[int, str | None]:
    """The longest sequence on which llama.cpp computes what the model does. Its server takes none that is longer."""
    limits: list[tuple[int, str | None]] = [(config.max_position_embeddings, None)]
    if name != "gemma3":
        limits += [(size, "llama.cpp ignores this family's sliding window") for size in config.windows if size]
    if config.long_after:
        limits.append((config.long_after, "with a longer one, llama.cpp uses long RoPE for short sequences too"))
    return min(limits, key=lambda limit: limit[0])


def _rope_parameters(values: Values, kind: str) -> dict[str, Any]:
    if values["model_type"] != "gemma3_text":
        return values.rope_parameters()
    own = (values.get("rope_parameters") or {}).get(kind) or {}
    if kind == SLIDING:
        return {"rope_theta": values["rope_local_base_freq"]} | own
    return {"rope_theta": values["rope_theta"]} | own | (values.get("rope_scaling") or {})


def _turns_as(rope: Rope | None, parameters: Mapping[str, Any]) -> bool:
    return rope is not None and np.allclose(rope.frequencies, _frequencies(rope, parameters), rtol=1e-6, atol=0)


def _frequencies(like: Rope, parameters: Mapping[str, Any]) -> np.ndarray:
    return np.array(read_rope(parameters, 2 * len(like.frequencies), 1).frequencies)


def _rope(name: str, config: ModelConfig, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The first of llama.cpp's forms that gives the model's own frequencies."""
    rope, plain = config.rope, {"rope_theta": given["rope_theta"]}
    assert rope is not None
    trained = given.get("original_max_position_embeddings") or config.max_position_embeddings
    factor = float(given.get("factor") or config.max_position_embeddings / trained)
    keys = {"rope.dimension_count": 2 * len(rope.frequencies), "rope.freq_base": float(given["rope_theta"])}

    def scaled(kind: str | None, gain: float, **others: Any) -> dict[str, Any]:
        own = ({"type": kind} if kind else {}) | ({} if math.isclose(gain, 1) else {"attn_factor": float(gain)})
        return keys | {f"rope.scaling.{key}": value for key, value in (own | others).items()}

    def divisors(frequencies: tuple[float, ...]) -> np.ndarray:
        return (_frequencies(rope, plain) / frequencies).astype(np.float32)

    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    if rope.long_after:
        if name in (*_LLAMAS, "phi3"):
            long, short = divisors(rope.long_frequencies), divisors(rope.frequencies)
            tensors = {"rope_factors_long.weight": long, "rope_factors_short.weight": short}
            return scaled("longrope", rope.gain, original_context_length=int(trained)), tensors
    elif name != "gemma3" or rope.gain == 1:  # llama.cpp would give Gemma's windowed layers the gain too.
        if _turns_as(rope, plain):
            return scaled(None, rope.gain), {}
        if _turns_as(rope, plain | {"rope_type": "linear", "factor": factor}):
            return scaled("linear", rope.gain, factor=factor), {}
        if name != "gemma3" and factor > 1 and _turns_as(rope, plain | yarn):
            gain = rope.gain / (1 + 0.1 * math.log(factor))  # llama.cpp multiplies by YaRN's usual gain itself.
            return scaled("yarn", gain, factor=factor, original_context_length=int(trained)), {}
        if name in _LLAMAS and all(rope.frequencies):
            return scaled(None, rope.gain), {"rope_freqs.weight": divisors(rope.frequencies)}
    _refuse(config, f"the RoPE scaling {dict(given)}")


def _gemma_windows(config: ModelConfig, values: Values) -> dict[str, Any]:
    if not (window := max(size or 0 for size in config.windows)):
        return {}
    period = config.windows.index(None) + 1 if None in config.windows else max(_GEMMA_PERIOD, len(config.windows) + 1)
    if any((size is None) != ((layer + 1) % period == 0) for layer, size in enumerate(config.windows)):
        _refuse(config, "layer_types in which full attention does not come at even intervals")
    given = _rope_parameters(values, SLIDING)
    if not _turns_as(config.windowed_rope, {"rope_theta": given["rope_theta"]}):
        _refuse(config, f"the RoPE scaling {given} in its windowed layers")
    bases = dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), float(given["rope_theta"]))  # And Ollama's.
    keys = {"attention.sliding_window": window, **bases}
    return keys if period == _GEMMA_PERIOD else keys | {"attention.sliding_window_pattern": period}
