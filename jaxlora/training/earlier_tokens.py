"""A run goes on with the tokens and the adapter that it began with, also where they are now read in another way."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlora.data import Dataset
from jaxlora.data.events import EVENTS, REWRITTEN
from jaxlora.data.mixture import Mixture
from jaxlora.errors import InputError, logger
from jaxlora.lora.chat_format import FORMAT_FILE
from jaxlora.lora.earlier_towers import LEFT_OUT, as_read_then
from jaxlora.lora.sources import RUN_TOKENIZER
from jaxlora.storage import files


def as_begun(data: Any, eval_data: Any, runs: Sequence[files.PathLike | None]) -> tuple[Any, Any]:
    """The data as it is, unless the first of `runs` that has begun did so with it as the template alone writes it."""
    sets = dict(eval_data) if isinstance(eval_data, Mapping) else {} if eval_data is None else {"": eval_data}
    every = [data, *sets.values()]
    if not all(isinstance(each, Dataset) for each in every) or not any(x.read_again for y in every for x in y.sources):
        return data, eval_data
    saved = next(filter(None, map(_fingerprints, filter(None, runs))), None)
    if saved is None or _matches(saved, data, sets) == 2:
        return data, eval_data
    best, score = (data, sets), _matches(saved, data, sets)
    for keep_reasoning in (False, True):
        with contextlib.suppress(InputError):
            found = _again(data, keep_reasoning), {name: _again(each, keep_reasoning) for name, each in sets.items()}
            if (own := _matches(saved, *found)) > score:
                best, score = found, own
        if score == 2:
            break
    if best[0] is data and best[1] is sets:
        return data, eval_data
    logger.warning(
        "An earlier jaxlora began this run, so it goes on with conversations as the chat template alone writes them. A "
        "new run trains each answer after the prompt that generation starts from, and with its reasoning."
    )
    return best[0], best[1] if isinstance(eval_data, Mapping) else best[1].get("")


def adapter_as_begun(adapter: Any, runs: Sequence[files.PathLike | None]) -> Any:
    """`adapter` as it is, unless the first of `runs` that has begun left out its part for a vision tower."""
    if not getattr(adapter, "adapts_tower", False):
        return adapter
    found = as_read_then(adapter, next(filter(None, map(_fingerprints, filter(None, runs))), None))
    if found is not adapter:
        logger.warning(LEFT_OUT)
    return found


def _fingerprints(run: files.PathLike) -> dict[str, Any] | None:
    """Those of a run's folder, or of the run that holds a checkpoint. A run that saved nothing has not begun."""
    path = Path(run).expanduser().resolve()
    folder = path.parent.parent if path.parent.name == "checkpoints" else path
    with contextlib.suppress(InputError):  # Taking up the folder says what is wrong with it.
        if any(folder.glob("checkpoints/step-*")):
            return files.read_json(folder / "settings.json").get("fingerprints")
    return None


def _matches(saved: Mapping[str, Any], data: Dataset, sets: Mapping[str, Dataset]) -> int:
    """0 for other training data, 1 for other validation data, which a branch may have, and 2 for the same of both."""
    if saved.get("training_data") != data.fingerprint:
        return 0
    hashes = " ".join(f"{name}={each.fingerprint}".removeprefix("=") for name, each in sorted(sets.items()))
    return 1 + (saved.get("evaluation_data") == (hashes or None))


def _again(data: Dataset, keep_reasoning: bool) -> Dataset:
    if isinstance(data, Mixture):
        sources, weights = [_again(each, keep_reasoning) for each in data.sources], data.made_with["weights"]
        return Mixture(sources, list(map(len, sources)) if weights == list(map(len, data.sources)) else weights)
    if data.read_again is None:
        return data
    found = data.read_again(keep_reasoning)
    for part, fraction, seed in data.made_with.get("splits", ()):
        found = found.split(fraction, seed=seed, whole_records=False)[part == "validation"]
    return found


def why_data_changed(run: Path, *data: Any) -> str:
    """For a run whose data differs: the rules that have changed since the run began, if they bear on `data`."""
    record = run / RUN_TOKENIZER / FORMAT_FILE
    sources = [source for each in data if isinstance(each, Dataset) for source in each.sources]
    if record.is_file() and files.read_json(record).get("version") != 1:
        return ""
    reasons = [
        f"{EVENTS[event]}: {count:,} (first: {source.origin.first[event]})."
        for source in sources
        for event in REWRITTEN
        if (count := source.counts[event])
    ]
    if not reasons:
        return ""
    return (
        f"An earlier jaxlora began it, and wrote these records in another way. {' '.join(dict.fromkeys(reasons))} "
        "Reading them in that way does not give its tokens either. If the data has not changed, start a new run from "
        f"its newest checkpoint's adapter, in {run / 'checkpoints'} (--adapter)."
    )
