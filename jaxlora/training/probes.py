"""Whether a user's objective, rewards and metric still do what they did, judged by their results on saved inputs.

Their code would say less: it leaves out helpers, methods and files that have changed, and counts caches that have not.

- A reward is tried on the answers of the first batch and of a recent one, and must agree to 0.01% of the largest score.
  If a score differs, it is asked up to five times in all. One whose scores vary passes if the saved ones lie within
  four of its standard deviations.
- The metric that is `best_metric` is tried on the answers of the last evaluation, with the same tolerance.
- An objective is tried on one micro-batch of the first update, with the adapter moved a little off its start. Its loss
  and gradient must agree to 0.01% on a CPU, 0.5% on a GPU, and 3% in 16 bits.
- An optimiser is tried on fixed gradients, at 16 steps from 0 to a million. Each update must agree to 0.1%.

After an upgrade of jaxlora, JAX, optax or Flax, a changed objective or optimiser brings only a warning. So does a
checkpoint of version 1 or 2, which has no results to compare.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.core import fingerprint
from jaxlora.core.step import Learner
from jaxlora.device_memory import is_out_of_memory
from jaxlora.errors import logger
from jaxlora.models.model import Model
from jaxlora.objectives.base import as_given
from jaxlora.objectives.named import built_in_name
from jaxlora.parallel.group import Group
from jaxlora.rl.grpo import RolloutSource
from jaxlora.training.identity import is_users, judging_metric
from jaxlora.training.job import Job

# JSON values: "objective" has a loss and a gradient, "rewards" two scored batches, and "metric" each set's answers.
Probes = Mapping[str, Any]
Scores = Sequence[float | None]

_NUDGE = 0.02  # How far the adapter is moved from its start, where B is 0 and hides much of an objective.
_SCORE_TOLERANCE = 1e-4
_MOST_DRAWS, _RANDOM_SPREAD = 5, 4  # A random reward may miss its saved scores by this many of its own deviations.


def with_objective(probes: Probes, job: Job) -> Probes:
    """`probes`, with what a user's objective gives under these versions. It runs the program that the steps will."""
    config, plan = job.config, job.trainer.plan
    is_current = probes.get("objective", {}).get("versions") == fingerprint.versions()
    if is_current or built_in_name(as_given(job.objective)) or isinstance(job.source, RolloutSource):
        return probes
    row_length = plan.row_length or -(-config.batch_size // job.trainer.group.size)
    cut = {"row_length": row_length, "rows_per_device": plan.rows_per_device, "max_shapes": plan.max_shapes}
    found = {"cut": cut, "results": _results(job, cut), "tolerance": _tolerance(job)}
    return {**probes, "objective": found | {"versions": fingerprint.versions()}}


def with_answers(probes: Probes, job: Job) -> Probes:
    """`probes`, with the answers that have been scored since."""
    found = dict(probes)
    if isinstance(job.source, RolloutSource) and _users_rewards(job.source) and (latest := job.source.latest):
        # Early answers and late ones are wrong in different ways. Equal scores say little of a reward.
        first, recent = probes.get("rewards") or [latest, latest]
        found["rewards"] = [first, latest if _telling(latest) >= _telling(recent) else recent]
    name = judging_metric(job)
    if scored := {key: each.latest[name] for key, each in job.metrics.items() if name and name in each.latest}:
        found["metric"] = scored
    return found


def _telling(batch: Mapping[str, Any]) -> int:
    return sum(len(set(scores)) > 1 for scores in batch["rewards"].values())


def objective_differences(probes: Probes, job: Job) -> list[str]:
    """The saved rows are used again, so that another plan or number of devices draws the same dropout."""
    if (old := probes.get("objective")) is None:
        return []
    try:
        results, tolerance = _results(job, old["cut"]), max(old["tolerance"], _tolerance(job))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        logger.warning("Your objective is taken to be the same, since the rows to check it on no longer fit in memory.")
        return []
    return fingerprint.measured_differences("objective", old, fingerprint.agree(old["results"], results, tolerance))


def _tolerance(job: Job) -> float:
    """How much another plan or machine may change the rounding. Accelerators multiply float32 in fewer bits."""
    model = job.model
    types = [model.dtype] if isinstance(model, Model) else map(jnp.result_type, jax.tree.leaves(model))
    if any(each in (jnp.bfloat16, jnp.float16) for each in types):
        return 3e-2
    return 1e-4 if job.trainer.group.local[0].platform == "cpu" else 5e-3


def _results(job: Job, cut: Mapping[str, Any]) -> list[list[float]]:
    """The loss, the weight and the gradient of one micro-batch, which every device is given whole."""
    trainer, group = job.trainer, job.trainer.group
    alone = dataclasses.replace(trainer.work, group=Group(group.local[:1]))
    update = alone.loader(dataclasses.replace(trainer.plan, **cut)).update(0)
    batch = update.batches[0]
    batch = jax.tree.map(lambda leaf: np.concatenate([leaf] * group.size), batch)
    noise = np.random.RandomState(0).standard_normal(10_007).astype(np.float32)

    def like(leaf: Any, shift: int) -> np.ndarray:
        return np.resize(np.roll(noise, 101 * shift), np.shape(leaf))

    leaves, structure = jax.tree.flatten(job.trainer.start)
    nudged = [(np.asarray(leaf) + _NUDGE * like(leaf, n)).astype(leaf.dtype) for n, leaf in enumerate(leaves)]
    learner = group.replicate(Learner(jax.tree.unflatten(structure, nudged), (), *np.zeros(2, np.int32)))
    (batch,) = trainer.with_references(dataclasses.replace(update, batches=[batch]), job.objective, None).batches
    differentiated, batches = trainer.differentiated(job.objective), [trainer.blank(batch, job.objective)]
    sums = group.fetch(trainer.placed.sum_gradients(differentiated, learner, batches, seed=job.config.seed)[0])
    gradient = np.zeros(4)  # Its squared norm, and its products with three fixed directions.
    for n, leaf in enumerate(jax.tree.leaves(sums.gradients)):
        leaf = np.nan_to_num(leaf.astype(np.float64), posinf=0, neginf=0)
        gradient += [np.vdot(leaf, leaf), *(np.vdot(leaf, like(leaf, -3 * n - k)) for k in (1, 2, 3))]
    norm = np.sqrt(gradient[0])
    # The second number is how far the loss can move, which gives a scale to one that is near 0.
    rows = [[np.min(sums.loss.total), _NUDGE * norm], [np.max(sums.loss.weight)], [norm, *gradient[1:]]]
    return [np.nan_to_num(np.array(row, np.float64) / group.size, posinf=0, neginf=0).tolist() for row in rows]


def score_differences(probes: Probes, job: Job, beat: Callable[[], None]) -> list[str]:
    """A phrase for each reward or metric that scores the saved answers otherwise now. `beat` precedes each call."""
    found = []
    if (
        isinstance(source := job.source, RolloutSource)
        and (batches := probes.get("rewards"))
        and _users_rewards(source)
    ):
        batches = batches[:1] if batches[0] == batches[1] else batches

        def joined(parts: Sequence[Mapping[str, Scores]]) -> dict[str, Scores]:
            names = [name for name in _users_rewards(source) if all(name in each["rewards"] for each in batches)]
            return {f"reward {name}": [score for part in parts for score in part[name]] for name in names}

        def scored(batch: Mapping[str, Any]) -> Mapping[str, Scores]:
            beat()
            return source.score_again(batch)

        saved = joined([batch["rewards"] for batch in batches])
        found += _changed(saved, lambda: joined(list(map(scored, batches))))
    if (name := judging_metric(job)) and (sets := probes.get("metric")):

        def measured() -> dict[str, Scores]:
            beat()
            parts = (job.metrics[key].scores(name, each["arguments"]) for key, each in sets.items())
            return {f"metric {name}": [score for part in parts for score in part]}

        found += _changed({f"metric {name}": [x for each in sets.values() for x in each["scores"]]}, measured)
    return found


def _users_rewards(source: RolloutSource) -> list[str]:
    return [term.name for term in source.rewards.terms if not term.uses_model and is_users(term.judge)]


def _changed(saved: Mapping[str, Scores], score: Callable[[], Mapping[str, Scores]]) -> list[str]:
    """Scores that differ are asked for again, to learn whether they are random and how far they vary."""
    doubted: dict[str, list[Scores]] = {name: [] for name in saved}
    for _ in range(_MOST_DRAWS):
        drawn = score()
        for name, draws in list(doubted.items()):
            draws.append(drawn[name])
            if _could_be_drawn(saved[name], draws):
                del doubted[name]
                if len(draws) > 1:
                    logger.info("The %s is random. Its saved scores are within its spread, so the run goes on.", name)
        if not doubted:
            break
    return [f"the {name} differs ({_example(saved[name], draws[0])})" for name, draws in doubted.items()]


def _could_be_drawn(saved: Scores, draws: list[Scores]) -> bool:
    if any(len(draw) != len(saved) for draw in draws):
        return False
    old, *new = table = _numbers([saved, *draws])
    if (np.abs(new[-1] - old) <= _SCORE_TOLERANCE * np.abs(table).max(initial=0)).all():
        return True
    if len(new) < 3:
        return False
    # Each answer's score, and the mean of all, in which a small shift shows through the noise.
    errors, variance = np.mean(new, 0) - old, np.var(new, 0, ddof=1).mean()
    mean_variance = max(variance / len(old), np.var(np.mean(new, 1), ddof=1))
    limit = _RANDOM_SPREAD**2 * (1 + 1 / len(new))
    return bool(np.mean(errors**2) <= limit * variance and errors.mean() ** 2 <= limit * mean_variance)


def _numbers(rows: Sequence[Scores]) -> np.ndarray:
    """None counts as a score below all the others."""
    table = np.array(rows, np.float64)
    return np.where(np.isfinite(table), table, -1 - np.abs(table[np.isfinite(table)]).max(initial=0))


def _example(saved: Scores, now: Scores) -> str:
    if len(saved) != len(now):
        return f"it gave {len(saved)} score(s) for the saved answers, and now gives {len(now)}"
    worst = int(np.abs(np.subtract(*_numbers([saved, now]))).argmax())
    old, new = ("None" if scores[worst] is None else f"{scores[worst]:.6g}" for scores in (saved, now))
    return f"a saved answer scored {old}, and now scores {new}"
