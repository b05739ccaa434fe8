"""Reading config.json's values, with the checks and the usual parts that the families share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlora.errors import InputError, check_choice
from jaxlora.kernels import Heads
from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.layers import Attention, Experts, Mlp
from jaxlora.models.rope import Rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # What transformers assumes for keys that config.json leaves out.
    read: Callable[["Values"], ModelConfig]
    reads: tuple[str, ...] = ()  # The options that it implements, of those that are otherwise refused.


def gated_mlp(holder: str, size: int, activation: str) -> Mlp:
    return Mlp(size, activation, (f"{holder}.gate_proj", f"{holder}.up_proj"), f"{holder}.down_proj")


class Values(ConfigValues):
    """A config's values over its family's defaults, and the usual parts of a decoder that they describe."""

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", most=_MOST_LAYERS)

    @property
    def heads(self) -> Heads:
        queries = self.size("num_attention_heads")
        keys = self.size("num_key_value_heads") if self.get("num_key_value_heads") else queries
        if queries % keys:
            raise InputError("num_attention_heads must be a multiple of num_key_value_heads.")
        return Heads(
            queries, keys, self.size("head_dim") if self.get("head_dim") else self.size("hidden_size") // queries
        )

    def layer_types(self, is_full: Callable[[int], bool], other: str = SLIDING) -> list[str]:
        """Each layer's type. Where the config lists none, `is_full` says which have full attention."""
        kinds = self.get("layer_types") or [FULL if is_full(layer) else other for layer in range(self.depth)]
        if not isinstance(kinds, list) or len(kinds) != self.depth:
            raise InputError(f"layer_types is {kinds!r}; it must list one type for each of the {self.depth} layers.")
        for kind in kinds:
            check_choice("an entry of layer_types", kind, (FULL, other))
        return kinds

    def windows(self, kinds: Sequence[str] | None = None) -> tuple[int | None, ...]:
        """The window of each layer of these types. Without `kinds`, every layer has it."""
        kinds = kinds or [SLIDING] * self.depth
        window = self.size("sliding_window") if SLIDING in kinds and self.get("sliding_window") is not None else None
        return tuple(window if kind == SLIDING else None for kind in kinds)

    def _spellings(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        old, new = self.get("rope_scaling") or {}, self.get("rope_parameters") or {}
        if not isinstance(old, dict) or not isinstance(new, dict):
            raise InputError("rope_scaling and rope_parameters must be JSON objects or null.")
        return {name: self.get(name) for name in ("rope_theta", "partial_rotary_factor")}, old, new

    def rope_parameters(self) -> dict[str, Any]:
        """Those of every layer, from the old or the new spelling."""
        outside, old, new = self._spellings()
        if any(isinstance(value, dict) for value in new.values()):
            raise InputError(f"rope_parameters by layer type are not supported for {self['model_type']}.")
        return outside | (old or new) | {key: self[key] for key in ["original_max_position_embeddings"] if key in self}

    def rope(self, parameters: Mapping[str, Any] | None = None, width: int = 0, *, partial: bool = False) -> Rope:
        limit = self.size("max_position_embeddings")
        return read_rope(parameters or self.rope_parameters(), width or self.heads.width, limit, partial=partial)

    def ropes_by_type(self, sliding_theta: float, full_width: int = 0) -> dict[str, Rope]:
        """The `rope` and `windowed_rope` of a family that has one for each type of layer."""
        outside, old, new = self._spellings()
        if not all(isinstance(value, dict | None) for value in new.values()):
            raise InputError(f"rope_parameters must hold an object each for {FULL} and {SLIDING}.")
        return {
            "rope": self.rope(outside | (new.get(FULL) or {}) | old, full_width),
            "windowed_rope": self.rope(outside | {"rope_theta": sliding_theta} | (new.get(SLIDING) or {})),
        }

    def attention(self, *, bias: bool = False, **options: Any) -> Attention:
        heads = options.pop("heads", self.heads)
        return Attention(heads, **{"scale": heads.width**-0.5, "input_bias": bias, "output_bias": bias} | options)

    def mlp(self, activation: str = "hidden_act", **options: Any) -> Mlp:
        return Mlp(self.size("intermediate_size"), self.activation(activation), **options)

    def experts(self, size: str, **options: Any) -> Experts:
        """transformers reads the number of experts under two names."""
        count = self.size("num_local_experts" if "num_local_experts" in self else "num_experts")
        return Experts(
            count, self.size("num_experts_per_tok", most=count), self.size(size), self.activation(), **options
        )

    def decoder(self, blocks: Block | Sequence[Block], **options: Any) -> ModelConfig:
        """The architecture with this block in every layer, or with one for each. `options` replace the usual ones."""
        if "rope" not in options:
            options["rope"] = self.rope()
        heads, vocabulary, pad = self.heads, self.size("vocab_size"), self.get("pad_token_id")
        return ModelConfig(
            model_type=self["model_type"],
            vocab_size=vocabulary,
            **{key: self.size(key) for key in ("hidden_size", "intermediate_size", "max_position_embeddings")},  # type: ignore[arg-type]
            num_attention_heads=heads.queries,
            num_key_value_heads=heads.keys,
            head_dim=heads.width,
            tie_word_embeddings=self.switch("tie_word_embeddings"),
            pad_token_id=pad % vocabulary if isinstance(pad, int) and -vocabulary <= pad < vocabulary else None,
            blocks=(blocks,) * self.depth if isinstance(blocks, Block) else tuple(blocks),
            **{"windows": (None,) * self.depth, "windowed_rope": options["rope"]} | options,
        )
