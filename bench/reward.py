"""Training a reward model end to end, against TRL. A pair's prompt counts as tokens of both answers."""

from bench.lm import preference

BENCHMARK = preference.benchmark("reward", speed_up=1.4)
