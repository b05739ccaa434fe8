"""Held-out Spearman correlation of value functions, beside ridge regression with a cross-validated penalty.

    python -m bench.value_accuracy --data FILE [FILE ...]

A FILE is an .npz with `features` [N, D] and `ratings` [N]. Each split feeds its first ratings to a new value function,
one at a time, and holds out the rest. Every contestant gets the same splits. A lead is that of the first method, with
its standard error over the splits. The exit status is 1 unless it leads plain ridge on average at every size.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import jaxlora as jl

SCALES = {
    "as-given": lambda features: features,
    "unit-norm": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True),
    "offset": lambda features: features + 10 * features.std(),
    "x100": lambda features: features * 100,
}
PENALTIES = np.logspace(-4, 3, 22)  # In units of the centred samples' mean squared norm.
BASELINES = {"ridge": False, "standardised ridge": True}


def pairwise_accuracy(scores: np.ndarray, ratings: np.ndarray) -> float:
    """The share of unequally rated pairs that the scores put in order. Equal scores count as half right."""
    leads = (scores[:, None] - scores)[ratings[:, None] > ratings]
    return float(np.mean((np.sign(leads) + 1) / 2))


def ridge(features: np.ndarray, ratings: np.ndarray, unseen: np.ndarray, standardise: bool = False) -> np.ndarray:
    """Scores of `unseen` by ridge regression with a free intercept and the penalty of least leave-one-out error."""
    centre, spread = features.mean(0, np.float64), features.std(0) if standardise else np.ones(1)
    features, unseen = ((each - centre) / np.where(spread > 0, spread, 1) for each in (features, unseen))
    gram = features @ features.T
    basis = np.linalg.qr(np.ones((len(gram), 1)), "complete").Q[:, 1:]  # The intercept takes the constant direction.
    values, vectors = np.linalg.eigh(basis.T @ gram @ basis / gram.diagonal().mean())
    vectors, inverses = basis @ vectors, 1 / (values + PENALTIES[:, None])
    coefficients = (inverses * (ratings @ vectors)) @ vectors.T
    errors = np.square(coefficients / (inverses @ np.square(vectors).T)).mean(1)
    return unseen @ (features.T @ coefficients[errors.argmin()]) / gram.diagonal().mean()


def run_split(features: np.ndarray, ratings: np.ndarray, split: list[int], options: argparse.Namespace) -> np.ndarray:
    """Correlations [sizes, contestants]. Scores that are all equal count as 0."""
    rated, held_out = np.split(np.random.default_rng(split).permutation(len(ratings)), [max(options.rated)])
    functions = [jl.OnlineValueFunction(features.shape[1], seed=split[0], method=each) for each in options.methods]
    results, unseen = [], features[held_out]
    for before, size in zip([0, *options.rated], options.rated, strict=False):
        for function in functions:
            for start in range(before, size, options.every):
                rows = rated[start : min(start + options.every, size)]
                function.train_on_many(features[rows], ratings[rows], rounds=1)
        scores = [function.score_many(unseen) for function in functions]
        scores += [ridge(features[rated[:size]], ratings[rated[:size]], unseen, each) for each in BASELINES.values()]
        results.append([spearmanr(each, ratings[held_out]).statistic for each in scores])
    return np.nan_to_num(results)


def report(name: str, results: np.ndarray, sizes: list[int]) -> None:
    """Print a row for each size of `results` [splits, sizes, contestants]."""
    for size, each in zip(sizes, results.swapaxes(0, 1), strict=True):
        leads = each[:, :1] - each[:, 1:]
        errors = leads.std(0, ddof=1) / np.sqrt(len(leads))
        cells = [f"{value:.3f}" for value in each.mean(0)]
        cells += [f"{lead:+.3f} ± {error:.3f}" for lead, error in zip(leads.mean(0), errors, strict=True)]
        print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--splits", type=int, default=40)
    parser.add_argument("--first-split", type=int, default=1000, help="the defaults were tuned on splits below 1000")
    parser.add_argument("--rated", type=int, nargs="+", default=[20, 50, 100], help="numbers of ratings to test at")
    parser.add_argument("--methods", nargs="+", choices=["auto", "newton", "span", "dense"], default=["auto"])
    parser.add_argument("--scale", choices=SCALES, default="as-given")
    parser.add_argument("--every", type=int, default=1, help="to save time, train only after this many ratings")
    options = parser.parse_args()
    options.rated = sorted(set(options.rated))

    names = [*options.methods, *BASELINES]
    columns = ["Data", "Ratings", *names, *(f"Lead over {name}" for name in names[1:])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    splits, results = range(options.first_split, options.first_split + options.splits), []
    for index, path in enumerate(options.data):
        with np.load(path) as data:
            features, ratings = SCALES[options.scale](data["features"].astype(np.float32)), data["ratings"]
        if options.splits < 2 or options.rated[0] < 2 or options.rated[-1] > len(ratings) - 2:
            parser.error(f"give at least 2 splits, and leave at least 2 ratings of {path} on each side")
        results.append(np.array([run_split(features, ratings, [split, index], options) for split in splits]))
        report(Path(path).stem, results[-1], options.rated)
    mean = np.mean(results, 0)
    if len(results) > 1:
        report("Mean", mean, options.rated)
    return int((mean[..., 0] - mean[..., names.index("ridge")]).mean(0).min() <= 0)


if __name__ == "__main__":
    sys.exit(main())
