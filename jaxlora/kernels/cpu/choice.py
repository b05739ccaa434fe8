"""Choosing between AMX and plain products, by a short timing that is made once for a machine.

A processor's flags say that it has the units, but not that the operating system or this release of XLA uses them.
"""

import contextlib
import functools
import hashlib
import logging
import os
import time
from pathlib import Path

import jax
import jaxlib.version
import numpy as np

from jaxlora import files
from jaxlora.errors import check_choice
from jaxlora.kernels.cpu import amx
from jaxlora.kernels.cpu.halved import Halved

_ROWS, _INPUTS, _OUTPUTS = 512, 1024, 2048
_ROUNDS = 8
_NOISE = 1.1  # A tie goes to AMX, which gains more in decoding than in the product that is timed.

logger = logging.getLogger("jaxlora")


@functools.cache
def _processor() -> list[str]:
    """The lines in which Linux names the processor and its flags."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return [line for line in lines if line.startswith(("model name", "flags"))][:2]


def has_amx() -> bool:
    return any("amx_bf16" in line for line in _processor())


def wants_amx(*, timed: bool = True) -> bool:
    """Whether to use the units of a processor that has them. Hosts must agree, so a job of several times nothing."""
    if asked := os.environ.get("JAXLORA_AMX"):
        check_choice("JAXLORA_AMX", asked, ("0", "1"))
        return asked == "1"
    return not timed or jax.process_count() > 1 or amx_is_faster()


def amx_is_faster() -> bool:
    """The verdict is a link's target, so of processes that start together the first decides for all."""
    settings = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "XLA_FLAGS")]
    machine = repr((_processor(), jaxlib.version.__version__, settings))
    verdict = files.cache_folder("kernels") / hashlib.sha256(machine.encode()).hexdigest()[:16]
    if not os.path.lexists(verdict):
        with contextlib.suppress(OSError):
            verdict.parent.mkdir(parents=True, exist_ok=True)
            verdict.symlink_to(_faster_form())
    return (os.readlink(verdict) if os.path.islink(verdict) else _faster_form()) == "amx"


@functools.cache
def _faster_form() -> str:
    with_amx, plain = _seconds()
    form = "amx" if with_amx < _NOISE * plain else "plain"
    logger.info("AMX products take %.2f times as long as plain ones; using the %s form.", with_amx / plain, form)
    return form


def _seconds() -> tuple[float, float]:
    """The best times of a product with AMX and without, taken in turn."""
    forms = jax.jit(amx.linear), jax.jit(lambda x, weight: x @ weight.expand().T)
    inputs = np.ones((_ROWS, _INPUTS), np.float32), Halved(np.full((_OUTPUTS, _INPUTS), 0x3F80, np.uint16))
    times = np.empty((_ROUNDS, len(forms)))
    with jax.core.eval_context():
        inputs = jax.device_put(inputs, jax.local_devices(backend="cpu")[0])
        for turn, form in np.ndindex(times.shape):
            start = time.perf_counter()
            forms[form](*inputs).block_until_ready()
            times[turn, form] = time.perf_counter() - start
    return tuple(times.min(0))
