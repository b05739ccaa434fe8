"""Benchmarks of jaxlora beside its peers. Run `python -m bench --help` in the repository root."""
