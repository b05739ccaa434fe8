"""`train`, `evaluate` and `plan`, built on the core."""
