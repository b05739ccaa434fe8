"""The hardware and software of this machine, and what a process uses of them."""

import contextlib
import importlib.metadata
import os
import platform
import re
import resource
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

PACKAGES = ("jaxlora", "jax", "jaxlib", "optax", "numpy", "torch", "transformers", "peft", "trl")


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    nvml, handles = _gpus()
    return {
        "processor": _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory GB": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9, 1),
        "gpus": [nvml.nvmlDeviceGetName(handle) for handle in handles],
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def peak_memory() -> dict[str, float]:
    """This process's peak resident memory and, if it used an accelerator, its allocator's peak on one device."""
    # On Linux, getrusage would also count the parent's memory from before exec.
    if resident := _proc_field("self/status", "VmHWM"):
        host = int(resident.split()[0]) * 1024
    else:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = [0]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peaks.append(torch.cuda.max_memory_allocated())
    elif jax := sys.modules.get("jax"):
        peaks += [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    return {"host GB": host / 1e9} | ({"device GB": max(peaks) / 1e9} if max(peaks) else {})


class GpuWatch:
    """Samples the busiest GPU's utilisation in the background. Without a GPU or nvidia-ml-py it does nothing."""

    def __init__(self, interval: float = 0.1) -> None:
        self._nvml, self._handles = _gpus()
        self._samples: list[tuple[float, int]] = []
        self._done = threading.Event()
        if self._handles:
            threading.Thread(target=self._watch, args=(interval,), daemon=True).start()

    def _watch(self, interval: float) -> None:
        while not self._done.wait(interval):
            busiest = max(self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self._handles)
            self._samples.append((time.time(), busiest))

    def stop(self, since: float) -> dict[str, float]:
        self._done.set()
        busy = [percent for when, percent in list(self._samples) if when >= since]
        return {"GPU %": statistics.fmean(busy)} if busy else {}


def _gpus() -> tuple[Any, list[Any]]:
    try:
        import pynvml
    except ImportError:
        return None, []
    try:
        pynvml.nvmlInit()
        return pynvml, [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return None, []


def _proc_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    found = re.search(rf"^{name}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None
