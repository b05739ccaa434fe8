"""A model's architecture: its blocks, what lies around them, and how its files name them."""

import dataclasses
import functools
from typing import NamedTuple

from jaxlora.errors import InputError
from jaxlora.kernels import Heads
from jaxlora.lora.sites import SCORE, Site
from jaxlora.models.block import Block
from jaxlora.models.layers import Attention, Experts, LatentAttention, Norm, Streams
from jaxlora.models.quantization import Quantization
from jaxlora.models.rope import Rope
from jaxlora.models.vision import Tower


class Names(NamedTuple):
    """The module paths of transformers. All but the head's lie under `root`."""

    root: str = "model."
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"  # With several residual streams, the modules that join them.
    positions: str | None = None  # A learnt embedding of positions.


class Storage(NamedTuple):
    """How a family's files differ from its modules."""

    renames: tuple[tuple[str, str], ...] = ()  # (a part of a module's path, how published files spell it)
    aliases: tuple[tuple[str, str], ...] = ()  # Other spellings, which are read and never written.
    transposed: tuple[str, ...] = ()  # The kinds of site whose matrices lie as [in, out].
    unused: str = r".*rotary_emb\.inv_freq"  # A regex for tensors that old files carry, and that nothing reads.
    # Whether the files also hold a vision or an audio tower. Every tensor outside `Names.root` is then one of theirs.
    has_towers: bool = False
    quantized: Quantization | None = None
    ngram_shards: int = 1  # The tensors that a table of n-grams is cut into.


class Stack(NamedTuple):
    """The layers that have one kind of block. Their weights are stacked."""

    block: Block
    layers: tuple[int, ...]
    prefix: str  # Its sites' names start with this: "model.layers.*.", and "model.layers.*2." for a second kind.


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Everything that decides a model's arithmetic. Fields that transformers has keep its names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    pad_token_id: int | None
    blocks: tuple[Block, ...] = dataclasses.field(repr=False)
    windows: tuple[int | None, ...]  # For each layer, how many positions a query sees, its own included.
    rope: Rope | None = dataclasses.field(repr=False)
    windowed_rope: Rope | None = dataclasses.field(repr=False)
    unrotated: tuple[int, ...] = ()  # Layers without RoPE.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    labels: tuple[str, ...] = ()  # A reward model's one output, or a classifier's classes.
    names: Names = dataclasses.field(default=Names(), repr=False)
    storage: Storage = dataclasses.field(default=Storage(), repr=False)
    router_aux_loss_coef: float | None = None  # None in a family that transformers gives no load-balancing loss.
    output_router_logits: bool = False  # Whether the config asks for that loss.
    vision: Tower | None = dataclasses.field(default=None, repr=False)
    no_vision: str = dataclasses.field(default="it has no vision tower.", repr=False)  # Why, if `vision` is None.

    @property
    def tower(self) -> Tower:
        """`vision`, for a caller that cannot do without it."""
        if self.vision is None:
            raise InputError(f"This {self.model_type} model cannot read images: {self.no_vision}")
        return self.vision

    @property
    def num_hidden_layers(self) -> int:
        return len(self.blocks)

    @property
    def norm(self) -> Norm:
        return self.blocks[0].norm

    @property
    def rms_norm_eps(self) -> float:
        return self.norm.eps

    @property
    def activation(self) -> str | None:
        return getattr(self.blocks[0].mlp, "activation", None)

    @property
    def attention_scale(self) -> float | None:
        return next((mixer.scale for mixer in self._attentions), None)

    @property
    def biased(self) -> tuple[str, ...]:
        """The names of the linear maps that have a bias."""
        names = (site.name.rpartition(".")[2] for site in self.sites if site.kind == "linear" and site.bias)
        return tuple(dict.fromkeys(names))

    @property
    def heads(self) -> tuple[Heads, ...]:
        """The shapes of its attention."""
        return tuple(dict.fromkeys(mixer.heads for mixer in self._attentions))

    @property
    def _attentions(self) -> list[Attention | LatentAttention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention | LatentAttention)]

    @property
    def experts(self) -> Experts | None:
        """Those of any layer whose whole MLP they are."""
        return next((block.mlp for block in self.blocks if isinstance(block.mlp, Experts)), None)

    @property
    def streams(self) -> Streams | None:
        return self.blocks[0].streams

    def layer_prefix(self, layer: int) -> str:
        """How the paths of one layer's modules start, under `Names.root`."""
        return f"{self.names.layers}.{layer}."

    @property
    def constants(self) -> dict[str, tuple[int, ...]]:
        """Tensors of integers that the files hold, although the config decides them."""
        found = {}
        for layer, block in enumerate(self.blocks):
            if own := block.ngrams:
                holder = f"{self.names.root}{self.layer_prefix(layer)}ple.ple_embedding"
                found[f"{holder}.layer_multipliers"] = own.multipliers
                found[f"{holder}.ngram_heads_vocab_sizes"] = own.primes
                found[f"{holder}.ngram_heads_offsets"] = own.offsets
        return found

    @property
    def embedding(self) -> str:
        """The name of the token embedding's site."""
        return self.names.root + self.names.embedding

    @property
    def head(self) -> str:
        """The name of the head's site."""
        return "lm_head"

    @property
    def position_limit(self) -> int | None:
        """The most positions that the model can read at all. One with RoPE only gets worse past its maximum."""
        return self.max_position_embeddings if self.names.positions else None

    @property
    def long_after(self) -> int | None:
        """With long RoPE, the length past which a whole sequence is rotated in another way."""
        return self.rope.long_after if self.rope else None

    def rope_of(self, layer: int) -> Rope | None:
        rope = self.windowed_rope if self.windows[layer] else self.rope
        return rope.still() if rope and layer in self.unrotated else rope

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        return tuple(
            Stack(
                block,
                tuple(layer for layer, own in enumerate(self.blocks) if own == block),
                f"{self.names.root}{self.names.layers}.*{number if number > 1 else ''}.",
            )
            for number, block in enumerate(dict.fromkeys(self.blocks), 1)
        )

    @functools.cached_property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For each layer, the number of its stack and its index there."""
        found = {layer: (n, i) for n, stack in enumerate(self.stacks) for i, layer in enumerate(stack.layers)}
        return tuple(found[layer] for layer in range(len(found)))

    @functools.cached_property
    def cache_places(self) -> tuple[tuple[int, int], ...]:
        """As `places`, in a cache, where the layers of a stack lie apart if their windows differ."""
        kinds = [(stack, window) for (stack, _), window in zip(self.places, self.windows, strict=True)]
        numbers = list(dict.fromkeys(kinds))
        return tuple((numbers.index(kind), kinds[:layer].count(kind)) for layer, kind in enumerate(kinds))

    @functools.cached_property
    def sites(self) -> tuple[Site, ...]:
        names, width = self.names, self.hidden_size
        before = [Site(names.embedding, "embedding", (self.vocab_size, width), padding=self.pad_token_id)]
        if names.positions:
            before.append(Site(names.positions, "embedding", (self.max_position_embeddings, width)))
        if inputs := self.blocks[0].layer_inputs:
            before += inputs.model_sites(width, self.num_hidden_layers, self.pad_token_id)
        for layer, block in enumerate(self.blocks):
            before += [block.ngrams.table(self.layer_prefix(layer), self.storage.ngram_shards)] if block.ngrams else []
        after = [self.norm.site(names.final_norm, width)]
        after = self.streams.sites(names.final_norm, width, writes=False) if self.streams else after

        def placed(site: Site, prefix: str = names.root, layers: tuple[int, ...] | None = None) -> Site:
            transposed = site.kind in self.storage.transposed
            return dataclasses.replace(site, name=prefix + site.name, indices=layers, transposed=transposed)

        return (
            *map(placed, before),
            *(placed(site, stack.prefix, stack.layers) for stack in self.stacks for site in stack.block.sites(width)),
            *map(placed, after),
            Site(SCORE, "score", (len(self.labels), width), padding=self.pad_token_id)
            if self.labels
            else Site(self.head, "head", (self.vocab_size, width), tied=self.tie_word_embeddings),
        )

    @property
    def stored_sites(self) -> tuple[Site, ...]:
        """The sites with arrays of their own: all but a tied head."""
        return tuple(site for site in self.sites if not (site.kind == "head" and self.tie_word_embeddings))
