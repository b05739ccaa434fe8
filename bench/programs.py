"""Training steps and decoded tokens, compiled for a card that is only described, and what they move and launch."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxlora as jl
from bench import hlo
from jaxlora.device_memory import bytes_of
from jaxlora.inference import decode_loop
from jaxlora.inference.sampling import sampling
from jaxlora.kernels import Kernels
from jaxlora.kernels.gpu.attention import tiling
from jaxlora.kernels.gpu.cards import CARDS, compiling_offline, described_devices
from jaxlora.kernels.gpu.experts import round_shapes
from jaxlora.lora.adapter import outline_adapter
from jaxlora.lora.apply import bind
from jaxlora.models.cache import cache_bytes, reach_for
from jaxlora.models.decoder import with_rounded_factors
from jaxlora.models.default_lora import default_lora
from jaxlora.models.families import read_config
from jaxlora.models.loading import outline_model
from jaxlora.models.serving import Weights
from jaxlora.parallel.group import OutlineGroup


def write_config(folder: Path, values: dict[str, Any]) -> Path:
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def card_with(folder: Path, gigabytes: int) -> Path:
    """An H100 with another amount of memory."""
    (folder / "card.txtpb").write_text(CARDS["h100"]._replace(memory=gigabytes * 10**9).description())
    return folder / "card.txtpb"


def step_counts(plan: Any, *, expert_rounds: int = 0) -> hlo.Counts:
    """For one example that fills its row, so that every label chunk and every tile below the diagonal is computed."""
    if not plan.fits or plan.hlo is None:
        raise RuntimeError(plan.advice)
    length = plan.row_lengths[-1]
    tiles, blocks = tiling(length)[0], -(-length // 512)
    trips = {"label_chunks": -(-length // Kernels.head_tile[0]), "expert_rounds": expert_rounds, "masked_tiles": 0}
    trips |= {"whole_tiles": (tiles - 1) / 2, "pair_rounds": -(-blocks * (blocks + 1) // 72)}
    return hlo.count(plan.hlo, trips)


def uneven_routings(folder: Path, tokens: int) -> dict[str, int]:
    """For a model with experts, the further rounds that a layer takes if its routing is skewed, and at worst.

    In the first, the experts' popularity is log-normal, with a deviation of 1. In the second, as many experts as can
    be get one pair more than their first tile holds.
    """
    config = read_config(json.loads((folder / "config.json").read_text()), folder)
    if not (experts := config.experts):
        return {}
    random, (size, at_once) = np.random.default_rng(0), round_shapes(tokens, experts.chosen, experts.count)
    logits = random.standard_normal(experts.count) + random.gumbel(size=(tokens, experts.count))
    pairs = np.bincount(np.argsort(-logits)[:, : experts.chosen].ravel())
    tiles = {"skewed": np.maximum(np.ceil(pairs / size) - 1, 0).sum(), "worst": tokens * experts.chosen // (size + 1)}
    return {name: math.ceil(count / at_once) for name, count in tiles.items()}


class Token(NamedTuple):
    counts: hlo.Counts
    weight_bytes: float  # Those that it needs, the adapter's included.
    cache_bytes: int  # The filled part.

    @property
    def ratio(self) -> float:
        return self.counts.bytes / (self.weight_bytes + self.cache_bytes)


def decoded_token(
    folder: Path, *, rows: int, filled: int, capacity: int = 2048, quantize: str | None = None, **settings: Any
) -> Token:
    """One trip of `generate`'s loop on an H100, with the default adapter. `settings` are for sampling."""
    group = OutlineGroup(described_devices("h100", 1))
    with compiling_offline():
        model = outline_model(folder, group.devices[0], dtype=None, quantize=quantize, revision=None)
        model = model.replace(kernels=model.kernels.for_decoding())
        adapter = outline_adapter(model, default_lora(model.config))
        weights = Weights(model, jax.eval_shape(lambda m, own: with_rounded_factors(m, bind(m, own)), model, adapter))
        chosen = sampling(**{"temperature": 0, "top_k": None, "top_p": None} | settings).compiled_in()
        rules = decode_loop.Rules(chosen, np.zeros(model.config.vocab_size, bool), np.uint32(0))
        state = jax.eval_shape(lambda own: decode_loop.empty_state(own, rules, rows, capacity, None), weights)
        arguments = group.share((weights, state, rules, np.zeros(rows, np.int32), np.int32(0), np.int32(0)))
        text = decode_loop.advance_rows.lower(*arguments, reach_for(model, state.cache, filled)).compile().as_text()
    counts = hlo.count(text, {"tokens": 1, "expert_rounds": 0})
    return Token(counts, _needed_bytes(weights, rows), cache_bytes(model, rows, filled))


def _needed_bytes(weights: Weights, rows: int) -> float:
    """All but an embedding that is not also the head, and the experts that an even routing leaves unused."""
    config, total = weights.model.config, 0.0
    experts = config.experts
    for site in config.sites[1:]:
        size = bytes_of(jax.tree.leaves((weights.model.module(site.name), weights.bound.get(site.name))))
        total += size * (1 - (1 - experts.chosen / experts.count) ** rows if experts and site.experts else 1)
    return total


def longest_example(folder: Path, gigabytes: int, start: int, grain: int = 4096) -> tuple[int, Any]:
    """The most tokens, in whole grains, that a model in nf4 can train on in so much memory, and that run's plan.

    Memory is nearly linear in the length, so each try is placed by the two before it.
    """
    config, card = jl.TrainConfig(batch_size=1, remat="offload"), card_with(folder, gigabytes)
    plans: dict[int, Any] = {}
    length = start // grain * grain
    while length not in plans:
        plan = plans[length] = jl.plan(folder, config=config, length=length, gpu=card, quantize="nf4")
        other = next((each for each in reversed(plans) if each != length), 0)
        slope = (plan.device_bytes - (plans[other].device_bytes if other else plan.weight_bytes)) / (length - other)
        length = min(int(length + (plan.available_bytes - plan.device_bytes) / max(slope, 1)) // grain * grain, 2**20)
    longest = max(each for each, plan in plans.items() if plan.fits)
    return longest, plans[longest]
