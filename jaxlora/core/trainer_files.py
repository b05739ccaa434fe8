"""A `Trainer` on disk."""

import dataclasses
from typing import Any

import jax

from jaxlora.config import FREE_SETTINGS, LOOP_SETTINGS
from jaxlora.core import fingerprint
from jaxlora.core.learning import Learning
from jaxlora.data.source import has_images
from jaxlora.errors import InputError, logger
from jaxlora.lora.adapter import Adapter, as_base, outline_adapter
from jaxlora.lora.chat_format import ChatFormat, with_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.earlier_towers import LEFT_OUT, as_read_then, saved_sites, tower_targets, without_tower
from jaxlora.models.model import Model
from jaxlora.objectives.teacher import teacher_of
from jaxlora.planning.choices import Plan
from jaxlora.storage import store
from jaxlora.storage.checkpoint_files import section
from jaxlora.storage.files import PathLike

_FORMAT: dict[str, Any] = {"kind": "trainer", "version": 1}
_FROM_THE_DATA = ("trainable_token_indices", "task_type", "modules_to_save")  # What new tokens and a head change.


def save(trainer: Learning, folder: PathLike) -> None:
    """Every process must call it, and the first writes."""
    start, chat_format = trainer.start, trainer.format
    metadata = {
        "fingerprints": _fingerprints(trainer, trainer.start, has_images(trainer.sources.values())),
        "lora_config": start.config.to_dict() if isinstance(start, Adapter) else None,
        "outputs": start.sites[-1].shape[0] if isinstance(start, Adapter) and start.has_head else 1,
        "positions": trainer.positions,
        "steps_per_epoch": trainer.steps_per_epoch,
        "plans": {name: dataclasses.asdict(plan) for name, plan in {**trainer.plans, "": trainer.plan}.items()},
        "compares_passes": trainer.placed.compares_passes,
        "format": chat_format and chat_format.to_json(),
    }
    arrays = store.flatten({"learner": trainer.group.fetch(trainer.learner), "start": start, "tables": trainer.tables})
    with trainer.group.together():
        if trainer.group.leads:
            store.save(folder, arrays, metadata, **_FORMAT)


def load(trainer: Learning, folder: PathLike) -> None:
    """The trainer changes only once every check has passed."""
    arrays, metadata = store.load(folder, **_FORMAT)
    saved = metadata["fingerprints"]
    like = as_read_then(trainer.start, saved)
    asked = {"lora_config": {"adapt_vision": None} | saved["lora_config"]}  # It is saved only where it is set.
    given = _fingerprints(trainer, like, "vision_tower" in saved)
    config = trainer.given_config.with_default_rate(saved["config"]["learning_rate"])
    given["config"]["learning_rate"] = config.learning_rate
    given.setdefault("teacher", saved.get("teacher"))  # A trainer without one may be given any objective at each step.
    if changed := fingerprint.differences(saved | asked, given):
        raise InputError(f"{folder} was saved with other settings: {'; '.join(changed)}. Use the same ones.")
    if like is not trainer.start:
        logger.warning(LEFT_OUT)
    chat_format = metadata["format"] and ChatFormat.from_json(metadata["format"])
    if metadata["lora_config"] and LoraConfig(**metadata["lora_config"]) != like.config:
        like = outline_adapter(as_base(trainer.model), LoraConfig(**metadata["lora_config"]), metadata["outputs"])
        like = like if saved_sites(like.sites, arrays) == like.sites else without_tower(like)
    start = section(arrays, "start", like)
    learner = section(arrays, "learner", jax.eval_shape(trainer.rule.start, start))
    if not trainer.group.agree(int(learner.step)):
        raise InputError(f"The processes find different saves in {folder}; it must be on a shared disk.")
    trainer.release()
    trainer.config = config
    trainer.start = trainer.reference = with_format(start, chat_format)
    trainer.restore(learner)
    trainer.positions, trainer.loaded_format = metadata["positions"], chat_format
    trainer.tables = {
        name.removeprefix("tables/"): x.copy() for name, x in arrays.items() if name.startswith("tables/")
    }
    trainer.placed.compares_passes = metadata["compares_passes"]
    trainer.plans = {name: Plan(**values) for name, values in metadata["plans"].items()}
    trainer.plan, trainer.source, trainer.sources = trainer.plans.pop(""), None, {}
    trainer.set_schedule(metadata["steps_per_epoch"])


def _fingerprints(trainer: Learning, start: Any, with_tower: bool) -> dict[str, Any]:
    model, settings = trainer.model, trainer.config.to_dict()
    lora = start.config.to_dict() if isinstance(start, Adapter) else {}
    given = trainer.given_adapter if getattr(start, "adapts_tower", True) else without_tower(trainer.given_adapter)
    has_tower = with_tower and isinstance(model, Model) and model.tower_sites
    return {
        "base_model": model.fingerprint if isinstance(model, Model) else store.hash_tree(model),
        **({"vision_tower": model.tower_fingerprint} if has_tower else {}),
        **({"teacher": teacher.fingerprint} if (teacher := teacher_of(trainer.objective)) else {}),
        "lora_config": {name: value for name, value in lora.items() if name not in _FROM_THE_DATA},
        **tower_targets(start),
        "optimizer": fingerprint.of_optimizer(trainer.rule.optimizer.custom, given),
        "config": {name: value for name, value in settings.items() if name not in (*FREE_SETTINGS, *LOOP_SETTINGS)},
    }
