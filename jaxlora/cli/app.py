"""The table of commands, and what they all share: logging, JAX's settings and exit codes."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Annotated, NoReturn

import typer

from jaxlora import __version__
from jaxlora.cli import answering, data_commands, demo, doctor, plan, shipping, train
from jaxlora.device_memory import COMMAND_MEMORY_SHARE, SHARE_VARIABLES, is_out_of_memory
from jaxlora.display import ForgivingStream, printable
from jaxlora.errors import InputError, JaxloraError, first_line
from jaxlora.storage import compile_cache

_EXIT_SECONDS = 5
_LESS_MEMORY = (
    "Lower --batch-size, --max-length or --max-new-tokens, add --quantize nf4, or take a smaller model; "
    "and check that no other program holds the memory."
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("train")(train.train)
app.command("plan")(plan.plan)
app.command("eval")(data_commands.evaluate)
app.command("generate")(answering.generate)
app.command("chat")(answering.chat)
app.command("score")(data_commands.score)
app.command("merge")(shipping.merge)
app.command("export")(shipping.export)
app.command("inspect")(data_commands.inspect)
app.command("doctor")(doctor.doctor)
app.command("demo")(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxlora {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """LoRA fine-tuning for Hugging Face models in JAX."""
    _configure_jax(context.invoked_subcommand)
    context.with_resource(_delivering_results())


@contextlib.contextmanager
def _delivering_results() -> Iterator[None]:
    """A command whose results cannot be written has failed, so they are flushed before it counts as done."""
    yield
    if sys.stdout is not None and sys.exc_info()[0] is None:
        sys.stdout.flush()


def _configure_jax(command: str | None) -> None:
    """Settings for a process that is the command's own. What the user has set stays."""
    if "jax" in sys.modules:
        return
    if not any(map(os.environ.get, SHARE_VARIABLES)):
        os.environ[SHARE_VARIABLES[0]] = str(COMMAND_MEMORY_SHARE)
    if command in ("doctor", "plan"):  # These are often run beside a job that has the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # In a job of several processes, this service would swallow a SIGTERM that comes before training has started.
    os.environ.setdefault("JAX_ENABLE_PREEMPTION_SERVICE", "false")
    compile_cache.use_before_importing_jax()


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


@contextlib.contextmanager
def _surviving_closed_streams() -> Iterator[None]:
    """A Ctrl-C also ends `tee`. The command must still save its work and exit with its own code."""
    try:
        with contextlib.redirect_stderr(ForgivingStream(sys.stderr)):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then exit with 120.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _explain(error: Exception) -> str | None:
    """The message for a failure of the input or the machine. Any other error is a bug, and keeps its traceback."""
    if isinstance(error, JaxloraError):
        return str(error)
    if is_out_of_memory(error):
        return f"Out of memory ({first_line(error)}). {_LESS_MEMORY}"
    if isinstance(error, OSError):
        return f"{first_line(error)}. Check the free space, the permissions and the disk, and run it again."
    if "jax" in sys.modules:
        from jaxlora.parallel import health

        if health.is_device_error(error):
            if health.is_lost_peer(error):
                return "Another process of the job has ended or cannot be reached. Start the job again."
            return f"XLA failed ({first_line(error)}). `jaxlora doctor` checks the devices."
    return None


def _fail(message: str, code: int) -> NoReturn:
    line = f"Error: {printable(message)}"
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        from jaxlora.parallel.exits import leave_job

        leave_job(line, code)
    print(line, file=sys.stderr)
    sys.exit(code)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, then exit: with 2 for bad input, and 1 when a run, a save or the machine failed."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the terminal cannot encode.
    try:
        with _surviving_closed_streams():
            try:
                with _logging_to_stderr():
                    app(arguments, prog_name="jaxlora")
            except Exception as error:
                if (message := _explain(error)) is None:
                    raise
                _fail(message, 2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        if arguments is None and isinstance(ending.code, int) and ending.code:
            # Python would wait for ever for the threads and processes of a reward that hangs.
            last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [ending.code])
            last_resort.daemon = True
            last_resort.start()
        raise
