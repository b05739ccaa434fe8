"""Giving an adapter the rows that its data needs: those of new tokens, and of an end token that was never trained."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlora.data import Dataset
from jaxlora.errors import InputError, logger
from jaxlora.kernels import Kernels
from jaxlora.lora.adapter import PREFIX, ROWS, Adapter, from_tensors, table_rows
from jaxlora.lora.apply import project
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import Site, text_sites
from jaxlora.lora.targets import adaptable_sites, find_targets, head_follows, listed_tokens
from jaxlora.models.model import Model
from jaxlora.storage import files

# A row that was never a label in pre-training has drifted along with all the others of its kind, or has decayed to
# nothing. No hidden state can then tell its token from theirs.
_NEAR, _FAINT = 0.05, 1e-3  # Distances, as shares of the row's own length and of the usual length.
_BLOCK = 8192


def with_token_rows(model: Any, adapter: Any, data: Any, earlier_runs: Sequence[files.PathLike | None] = ()) -> Any:
    """`adapter`, with rows for the tokens of `data` that need them. A run that began without goes on without."""
    if not (isinstance(model, Model) and isinstance(adapter, Adapter) and isinstance(data, Dataset) and data.tokenizer):
        return adapter
    tokenizer, end, is_off = data.tokenizer, data.ending.token, adapter.config.trainable_token_indices == ()
    if is_off and tokenizer.new_tokens:
        raise InputError("New tokens need rows of their own. Leave out trainable_token_indices=[] (--no-train-tokens).")
    spellings = dict(tokenizer.new_tokens)
    if end is not None and end not in spellings and not adapter.has_head and _is_untrained(model, adapter, end):
        text = tokenizer.decode([end], skip_special_tokens=False)
        if is_off or any(map(_began_without_rows, filter(None, earlier_runs))):
            logger.warning("Answers end in %s, whose row was never trained, so sampled answers may not stop.", text)
        else:
            logger.info("Answers end in %s, whose row was never trained. The adapter trains it too.", text)
            spellings[end] = [end]
    # The base knows where a text may end. But an adapter that has been trained may have learnt to point at the old row.
    may_start_as_eos = end in tokenizer.new_tokens or (end in spellings and _changes_nothing(adapter))
    if may_start_as_eos and tokenizer.eos_id is not None and not _is_untrained(model, adapter, tokenizer.eos_id):
        spellings[end or 0] = [tokenizer.eos_id]
    return _with_rows(model, adapter, spellings) if spellings else adapter


def config_with_rows(config: LoraConfig, sites: tuple[Site, ...], ids: Sequence[int]) -> LoraConfig:
    """`config`, with `ids` among the trained tokens of each table that it does not adapt in another way."""
    embedding, head = sites[0], sites[-1]
    # A tokenizer may have ids past the model's last row already, and the vocabulary can have no gap.
    size, listed = embedding.shape[0], listed_tokens(config, embedding, head)
    ids = sorted({*ids, *range(size, max(ids))})
    inputs, outputs = ([*dict.fromkeys([*own, *ids])] for own in listed)
    adapted = [each.site for each in find_targets(config, sites) if each.is_adapted and each.site.kind != "score"]
    if not (tables := [site for site in (embedding, head) if site in adapted]):
        is_one_table = head.kind == "score" or (head.tied and listed[1] in ((), listed[0]))
        indices: Any = inputs if is_one_table else {embedding.name: inputs, head.name: outputs}
    elif ids[-1] >= size:
        raise InputError(
            f"New tokens are trained as rows of their own, so {tables[0].name} can be in neither target_modules nor "
            "modules_to_save. Leave it out of those."
        )
    elif head in tables or head.kind == "score" or head_follows(config, sites):
        return config  # It learns those rows with all the others.
    else:
        indices = {head.name: outputs}
    return dataclasses.replace(config, trainable_token_indices=indices)


def _with_rows(model: Model, adapter: Adapter, spellings: Mapping[int, Sequence[int]]) -> Adapter:
    """Each new row starts as the mean of those of the tokens that spell it."""
    if (config := config_with_rows(adapter.config, adapter.sites, list(spellings))) == adapter.config:
        return adapter
    sites, tensors = adaptable_sites(model, config, labels=adapter.sites[-1].shape[0]), adapter.tensors()
    sites = sites if adapter.adapts_tower else text_sites(sites)
    for target in find_targets(config, sites):
        if target.tokens:
            earlier = tensors.get(key := f"{PREFIX}{target.site.name}.{ROWS}", ())
            added = (spellings.get(number, [number]) for number in target.tokens[len(earlier) :])
            tensors[key] = np.stack([*earlier, *(table_rows(model, target.site, ids).mean(0) for ids in added)])
    return with_format(from_tensors(tensors, config, sites, adapter.base_name), format_of(adapter))


def _changes_nothing(adapter: Adapter) -> bool:
    return not any(np.any(own["A"]) and np.any(own["B"]) for own in adapter.weights.values() if "A" in own)


def _is_untrained(model: Model, adapter: Adapter, token: int) -> bool:
    """Whether the head's row for `token` is frozen, and cannot be told from others."""
    head, size = model.sites[-1], model.config.vocab_size
    owner = adapter.sites[0 if head_follows(adapter.config, adapter.sites) else -1]
    if token >= size or any(t.site == owner and (t.is_adapted or token in t.tokens) for t in adapter.targets):
        return False
    (row,) = table_rows(model, head, [token])
    # A row that is near this one has nearly the same product with it, which leaves only a few to look at.
    products = np.asarray(_through(dict(model.module(head.name)), row[None].astype(model.dtype)))[0]
    length = np.linalg.norm(row)
    alike = np.argsort(np.abs(products - products[token]), kind="stable")[:_BLOCK]
    others = table_rows(model, head, alike[alike != token].tolist())
    usual = np.linalg.norm(table_rows(model, head, range(min(size, 1024))), axis=1).mean()
    return bool(length < _FAINT * usual or (np.linalg.norm(others - row, axis=1) < _NEAR * length).any())


@jax.jit
def _through(head: Mapping[str, Any], x: jax.Array) -> jax.Array:
    return project(Kernels(), head, x, out_dtype=np.float32)


def _began_without_rows(run: files.PathLike) -> bool:
    """Whether a run's folder, or a checkpoint in one, holds a run whose adapter has no trained tokens."""
    path = Path(run).expanduser()
    folder = path.resolve().parent.parent if path.resolve().parent.name == "checkpoints" else path
    try:
        lora = files.read_json(folder / "settings.json").get("lora")
    except InputError:  # Taking up the folder says what is wrong with it.
        return False
    return isinstance(lora, dict) and not lora.get("trainable_token_indices")
