"""Held-out pairwise accuracy of the span method against dense Adam, at several scales of the features.

    python -m bench.value_accuracy --data FILE

FILE is an .npz with `features` [N, D] and `ratings` [N]. Each split feeds its first ratings to a new value function,
one at a time, and holds out the rest. Both methods get the same splits, starting weights and pairs.
"""

import argparse
import sys

import numpy as np

import jaxlora as jl

SCALES = {
    "as-given": lambda features: features,
    "unit-norm": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True),
    "offset": lambda features: features + 10 * features.std(),
    "x100": lambda features: features * 100,
}
ALLOWED_LOSS = 0.01


def pairwise_accuracy(scores: np.ndarray, ratings: np.ndarray) -> float:
    """The share of unequally rated pairs that the scores put in order. Equal scores count as half right."""
    leads = (scores[:, None] - scores)[ratings[:, None] > ratings]
    return float(np.mean((np.sign(leads) + 1) / 2))


def run_split(features: np.ndarray, ratings: np.ndarray, method: str, split: int, options: argparse.Namespace) -> float:
    rated, held_out = np.split(np.random.default_rng(split).permutation(len(ratings)), [options.rated])
    function = jl.OnlineValueFunction(features.shape[1], seed=split, method=method)
    for start in range(0, len(rated), options.every):
        rows = rated[start : start + options.every]
        function.train_on_many(features[rows], ratings[rows], rounds=1)
    return pairwise_accuracy(function.score_many(features[held_out]), ratings[held_out])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--rated", type=int, default=100, help="ratings to train on in each split")
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument("--every", type=int, default=1, help="to save time, train only after this many ratings")
    parser.add_argument("--stride", type=int, default=1, help="to save time, keep one feature in this many")
    options = parser.parse_args()
    with np.load(options.data) as data:
        features, ratings = data["features"][:, :: options.stride].astype(np.float32), data["ratings"]
    if options.splits < 2 or not 2 <= options.rated <= len(ratings) - 2:
        parser.error(f"give at least 2 splits, and leave at least 2 of the {len(ratings)} ratings on each side")

    print("| Features | Span | Dense Adam | Difference, points | Standard error |\n|---|---|---|---|---|")
    worst = 0.0
    for name in options.scales:
        scaled = SCALES[name](features)
        span, dense = (
            np.array([run_split(scaled, ratings, method, split, options) for split in range(options.splits)])
            for method in ("span", "dense")
        )
        gaps = span - dense
        error = gaps.std(ddof=1) / np.sqrt(len(gaps))
        print(
            f"| {name} | {span.mean():.3f} | {dense.mean():.3f} | {100 * gaps.mean():+.1f} | {100 * error:.1f} |",
            flush=True,
        )
        worst = min(worst, gaps.mean())
    return int(worst < -ALLOWED_LOSS)


if __name__ == "__main__":
    sys.exit(main())
