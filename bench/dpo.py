"""DPO end to end, the reference pass included, against TRL. A pair's prompt counts as tokens of both answers."""

from bench.lm import preference

BENCHMARK = preference.benchmark("dpo", speed_up=1.7)
