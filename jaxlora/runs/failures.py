"""What a run tells the user when it cannot go on."""

from pathlib import Path

from jaxlora.device_memory import is_out_of_memory
from jaxlora.errors import TrainingError, first_line
from jaxlora.parallel import health
from jaxlora.runs.checkpoints import Progress


def divergence(progress: Progress, max_skipped: int, *, ending: bool) -> TrainingError | None:
    """The error for too many skipped updates in a row, or for a run that is `ending` with every update skipped."""
    if progress.skipped_in_a_row >= max_skipped:
        which = f"{progress.skipped_in_a_row} updates in a row, up to step {progress.step},"
    elif ending and progress.skipped == progress.step:
        which = f"Nothing was trained: the updates of all {progress.step} step(s)"
    else:
        return None
    return TrainingError(
        f"{which} were not finite or had nothing to learn from. Lower the learning rate, add warm-up, use float32 or "
        "bf16 rather than float16 weights, and look for broken examples."
    )


def device_failure(error: Exception, failed: str, step: int, out: Path | None, *, in_job: bool) -> TrainingError:
    """The error for one that XLA raised. `failed` lists the devices that did not pass their probe."""
    cause = f"failed: {failed}" if failed else first_line(error)
    advice = f"Run it again to resume from {out}." if out else "Set out to keep checkpoints."
    if is_out_of_memory(error):
        advice = f'Lower row_length or rows_per_device, set remat="full", or quantise the model. {advice}'
    elif in_job and not failed and health.is_lost_peer(error):
        cause = "another process of the job has ended or cannot be reached"
    return TrainingError(f"Training stopped after step {step} ({cause}). {advice}", recoverable=out is not None)


def hang(seconds: float | None, step: int, out: Path | None, *, in_job: bool) -> TrainingError:
    culprit = "a device or another process of the job" if in_job else "a device"
    advice = f"Start a new process to resume from {out}." if out else "Set out to keep checkpoints."
    return TrainingError(
        f"Training stopped after step {step}: {culprit} has not answered for {seconds:g} seconds. {advice} "
        "If one micro-batch really takes that long, raise hang_timeout.",
        recoverable=out is not None,
    )


def unanswered(culprit: str, seconds: float | None, step: int, out: Path | None) -> TrainingError:
    """For a user's function that took more than `seconds` or, without those, was still running after a signal."""
    cause = f"has not returned for {seconds:g} seconds" if seconds else "had not returned when a signal came"
    advice = f"Run it again to resume from {out}." if out else "Set out to keep checkpoints."
    more = " Give it a time limit of its own or, if it really takes that long, raise hang_timeout." if seconds else ""
    return TrainingError(
        f"Training stopped after step {step}: {culprit} {cause}. {advice}{more}", recoverable=out is not None
    )
