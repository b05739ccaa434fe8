"""The table of commands, and what they all share: logging, the compilation cache and exit codes."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from jaxlora import __version__
from jaxlora.cli import data_commands, demo, doctor, model_commands, train
from jaxlora.display import printable
from jaxlora.errors import InputError, JaxloraError

_CACHE_BYTES = 2 * 10**9

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("train")(train.train)
app.command("eval")(data_commands.evaluate)
app.command("generate")(model_commands.generate)
app.command("score")(data_commands.score)
app.command("merge")(model_commands.merge)
app.command("inspect")(data_commands.inspect)
app.command("doctor")(doctor.doctor)
app.command("demo")(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxlora {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """LoRA fine-tuning for Hugging Face models in JAX."""
    _cache_compiled_programs()


def _cache_compiled_programs() -> None:
    """JAX reads these when it is imported. A cache that the user has chosen is left as it is."""
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    from jaxlora.files import cache_folder

    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("jaxlora"), _AboveTheBar()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Orbax gives the root logger a handler, which would print each line again.
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, then exit: with 2 for bad input, and 1 when a run or a save failed."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the terminal cannot encode.
    try:
        with _logging_to_stderr():
            app(arguments, prog_name="jaxlora")
    except JaxloraError as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
