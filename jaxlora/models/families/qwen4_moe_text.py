"""Qwen4 with Qwen3.5's experts, and embeddings of hashed n-grams in some layers.

The table of n-grams has 320 million rows by default. It is never quantised, `shard` divides it, and `save_model` holds
all of it on the host in float32.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxlora.errors import InputError
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen3_5_moe_text, qwen4_text
from jaxlora.models.families.values import Family, Values
from jaxlora.models.layers import GatedDeltaRule, Ngrams
from jaxlora.models.layers.ngrams import LARGEST

DEFAULTS = (qwen3_5_moe_text.DEFAULTS | qwen4_text.DEFAULTS) | {
    "num_experts_per_tok": 10,
    "num_experts": 512,
    "norm_topk_prob": True,
    "indexer_n_heads": 4,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
}


def _splitmix64(seed: int) -> Iterator[int]:
    """The generator's numbers, from its second on."""
    for step in itertools.count(2):
        x = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> shift) * factor % 2**64
        yield x


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(max(least, 2)) if (n % np.arange(2, math.isqrt(n) + 1)).all())


def _ngrams(values: Values, number: int) -> Ngrams:
    """Those of the layer that comes after `number` others with n-grams. Each has multipliers and primes of its own."""
    longest = values.size("ngram_size", least=2, most=16)
    heads = (longest - 1) * values.size("heads_per_ngram", most=256)
    size = values.size("ple_embed_dim" if values.get("ple_embed_dim") is not None else "hidden_size")
    if size % heads:
        raise InputError(f"ple_embed_dim is {size}; it must be a multiple of the {heads} heads of the n-grams.")
    half = (2**63 - 1) // values.size("vocab_size", most=LARGEST // 2) // 2
    random = _splitmix64(values.size("seed", least=0) + 10007 * number)
    multipliers = tuple(2 * (each % half) + 1 for each in itertools.islice(random, longest))
    least = values.size("ngram_vocab_size_base", most=min(LARGEST // 2, 2**30 // heads))
    primes = tuple(itertools.islice(_primes(least), number * heads, (number + 1) * heads))
    grain = values.size("make_ngram_vocab_size_divisible_by")
    if (ends := values.get("eos_token_id")) and isinstance(ends, list):
        values["eos_token_id"] = ends[0]
    end = values.size("eos_token_id", least=0, most=LARGEST // 2)
    norm = values.norm(offset=1.0, groups=values.size("hc_count"))
    rows, taps = -(-sum(primes) // grain) * grain, values.size("ple_conv_kernel_size")
    return Ngrams(multipliers, primes, rows, size, taps, end, norm)


def read(values: Values) -> ModelConfig:
    values.only("ple_embedding_mode", "ngram")
    config = qwen4_text.decoder(values, qwen3_5_moe_text.experts(values, renormalised=values.switch("norm_topk_prob")))
    blocks = list(config.blocks)
    for number, layer in enumerate(sorted(set(values.layer_numbers("ple_layer_ids")))):
        if not (1 <= layer <= len(blocks) and isinstance(blocks[layer - 1].mixer, GatedDeltaRule)):
            raise InputError(f"ple_layer_ids holds {layer}, which is not a layer of linear attention, counting from 1.")
        blocks[layer - 1] = dataclasses.replace(blocks[layer - 1], ngrams=_ngrams(values, number))
    storage = config.storage._replace(ngram_shards=values.size("split_ngram_parts", most=2**16))
    return dataclasses.replace(config, blocks=tuple(blocks), storage=storage)


FAMILY = Family(DEFAULTS, read)
