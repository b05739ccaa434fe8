"""The `jaxlora` command. Nothing here imports JAX until a command runs, so that `--help` is quick."""

from jaxlora.cli.app import main

__all__ = ["main"]
