"""A model's architecture, read from config.json."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.kernels import Heads
from jaxlora.lora.sites import Site
from jaxlora.models.families import FAMILIES, Family
from jaxlora.models.rope import Rope, read_rope

EMBEDDING = "model.embed_tokens"
LAYER = "model.layers.*."
FINAL_NORM = "model.norm"
HEAD = "lm_head"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")
_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Everything that decides a model's arithmetic. Fields that transformers has keep its names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    activation: str
    attention_scale: float
    biased: tuple[str, ...]
    windows: tuple[int | None, ...]  # For each layer, how many positions a query sees, its own included.
    rope: Rope = dataclasses.field(repr=False)
    windowed_rope: Rope = dataclasses.field(repr=False)
    pad_token_id: int | None = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    @functools.cached_property
    def sites(self) -> tuple[Site, ...]:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        linear = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        norms = {"input_layernorm": width, "post_attention_layernorm": width}
        if self.family.head_norms:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        if self.family.sandwich_norms:
            norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
        depth = self.num_hidden_layers
        return (
            Site(EMBEDDING, "embedding", (self.vocab_size, width), padding=self.pad_token_id),
            *(Site(LAYER + name, "linear", shape, depth, name.endswith(self.biased)) for name, shape in linear.items()),
            *(Site(LAYER + name, "norm", (size,), depth) for name, size in norms.items()),
            Site(FINAL_NORM, "norm", (width,)),
            Site(HEAD, "head", (self.vocab_size, width)),
        )

    @property
    def stored_sites(self) -> tuple[Site, ...]:
        """The sites with arrays of their own: all but a tied head."""
        return tuple(site for site in self.sites if not (site.name == HEAD and self.tie_word_embeddings))


def read_config(given: Mapping[str, Any], where: object) -> ModelConfig:
    """The architecture that config.json's values describe. What is not implemented is refused by name."""
    try:
        return _read(given)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _read(given: Mapping[str, Any]) -> ModelConfig:
    check_choice("model_type", given.get("model_type"), FAMILIES)
    family = FAMILIES[given["model_type"]]
    values = {**family.defaults, **given}
    _refuse_unsupported(values)
    for field in (*_SIZES, "max_position_embeddings"):
        check_number(field, values[field], whole=True, least=1)
    heads = values["num_attention_heads"]
    key_heads = values.get("num_key_value_heads") or heads
    head_dim = values.get("head_dim") or values["hidden_size"] // heads
    check_number("num_key_value_heads", key_heads, whole=True, least=1)
    check_number("head_dim", head_dim, whole=True, least=2)
    check_number("rms_norm_eps", values["rms_norm_eps"], least=0)
    check_choice(family.activation_key, values[family.activation_key], ACTIVATIONS)
    for field in _SWITCHES:
        check_choice(field, values.get(field, False), (False, True))
    if heads % key_heads or head_dim % 2:
        raise InputError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even.")
    rope, windowed_rope = (
        read_rope(each, head_dim, values["max_position_embeddings"]) for each in _ropes(values, family)
    )
    scalar = values["query_pre_attn_scalar"] if "query_pre_attn_scalar" in family.defaults else head_dim
    check_number("query_pre_attn_scalar", scalar, above=0)
    pad, vocabulary = values.get("pad_token_id"), values["vocab_size"]
    return ModelConfig(
        model_type=values["model_type"],
        **{field: values[field] for field in _SIZES},
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        max_position_embeddings=values["max_position_embeddings"],
        rms_norm_eps=values["rms_norm_eps"],
        tie_word_embeddings=bool(values["tie_word_embeddings"]),
        activation=values[family.activation_key],
        attention_scale=scalar**-0.5,
        biased=family.biased(values),
        windows=_windows(values, family),
        rope=rope,
        windowed_rope=windowed_rope,
        pad_token_id=pad % vocabulary if isinstance(pad, int) and -vocabulary <= pad < vocabulary else None,
    )


def _refuse_unsupported(values: Mapping[str, Any]) -> None:
    if quantised := values.get("quantization_config") or values.get("quantization"):  # The second is MLX's.
        method = quantised.get("quant_method", quantised) if isinstance(quantised, dict) else quantised
        raise InputError(
            f"the checkpoint is already quantised (quantization_config: {method}), in a format jaxlora cannot read. "
            "Load the unquantised model with quantize='nf4' or 'int8'."
        )
    for field in _UNSUPPORTED:
        if values.get(field):
            raise InputError(f"{field} is {values[field]!r}, and jaxlora implements only models without it.")
    if not values.get("is_causal", True):
        raise InputError("is_causal is false, and jaxlora implements only causal attention.")
    if values.get("attention_dropout"):
        raise InputError("attention_dropout is not implemented. It acts in training only; set it to 0 to go without.")


def _windows(values: Mapping[str, Any], family: Family) -> tuple[int | None, ...]:
    depth = values["num_hidden_layers"]
    if kinds := values.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != depth:
            raise InputError(f"layer_types is {kinds!r}; it must list one type for each of the {depth} layers.")
        for kind in kinds:
            check_choice("an entry of layer_types", kind, ("full_attention", "sliding_attention"))
        if values["model_type"] == "mistral":
            raise InputError("a mistral config with layer_types is a Ministral model, which is not supported.")
    windows = tuple(values["sliding_window"] if family.windowed(values, layer) else None for layer in range(depth))
    for window in windows:
        if window is not None:
            check_number("sliding_window", window, whole=True, least=1)
    return windows


def _ropes(values: Mapping[str, Any], family: Family) -> tuple[dict[str, Any], dict[str, Any]]:
    """RoPE parameters of the full and the windowed layers, from the old or the new spelling."""
    old, new = values.get("rope_scaling") or {}, values.get("rope_parameters") or {}
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise InputError("rope_scaling and rope_parameters must be JSON objects or null.")
    outside = {name: values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if family.local_rope:
        if not all(isinstance(value, dict | None) for value in new.values()):
            raise InputError("rope_parameters must hold an object each for full_attention and sliding_attention.")
        local = outside | {"rope_theta": values["rope_local_base_freq"]} | (new.get("sliding_attention") or {})
        return outside | (new.get("full_attention") or {}) | old, local
    if any(isinstance(value, dict) for value in new.values()):
        raise InputError(f"rope_parameters by layer type are not supported for {values['model_type']}.")
    rope = outside | (old or new)
    if "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    return rope, rope
