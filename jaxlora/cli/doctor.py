"""`jaxlora doctor`."""

import os
import platform
import shutil
import subprocess
from importlib import metadata

import typer

from jaxlora import __version__
from jaxlora.display import printable

_PACKAGES = ("jax", "jaxlib", "optax", "flax", "orbax-checkpoint", "numpy", "tokenizers", "huggingface_hub")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_VARIABLES: tuple[str, ...] = (
    "JAX_PLATFORMS",
    "CUDA_VISIBLE_DEVICES",
    "XLA_FLAGS",
    "JAX_COMPILATION_CACHE_DIR",
    "HF_HUB_OFFLINE",
)
_VARIABLES += ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def doctor() -> None:
    """Show versions and devices. It says so when JAX cannot use a GPU that is present."""
    print(f"jaxlora {__version__} on Python {platform.python_version()}, {platform.platform()}")
    for name in (*_PACKAGES, *filter(_version, _PLUGINS)):
        print(f"  {name} {_version(name) or 'is not installed'}")
    for name in _VARIABLES:
        if name in os.environ:
            print(printable(f"  {name}={os.environ[name]}"))
    backend, healthy = _show_devices()
    gpus = _nvidia_gpus()
    if gpus and backend != "gpu":
        print(printable(f"A GPU is present ({'; '.join(gpus)}), but JAX cannot use it. {_gpu_advice()}"))
    elif backend == "cpu":
        print("No NVIDIA GPU was found, so jaxlora runs on the CPU.")
    if not healthy:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show_devices() -> tuple[str | None, bool]:
    try:
        import jax

        from jaxlora.parallel import probe

        backend, found = jax.default_backend(), probe(jax.local_devices())
    except Exception as error:  # A broken installation is what this command is for, however it shows.
        print(printable(f"JAX cannot start: {type(error).__name__}: {error}"))
        return None, False
    print("Devices")
    for each in found:
        limit = (each.device.memory_stats() or {}).get("bytes_limit") if each.ok else None
        memory = f", {limit / 1e9:.1f} GB" if limit else ""
        print(f"  {each.device} ({each.device.device_kind}{memory}): {'works' if each.ok else each.problem}")
    return backend, all(each.ok for each in found)


def _nvidia_gpus() -> list[str]:
    """What the driver reports, whatever JAX sees."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        lines = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        print("nvidia-smi is installed but fails. If this machine has a GPU, repair its driver.")
        return []
    return [line.replace(", ", ", driver ") for line in lines if line.strip()]


def _gpu_advice() -> str:
    if not any(map(_version, _PLUGINS)):
        return "Install JAX's CUDA build: pip install 'jax[cuda]', or 'jax[cuda13]' for CUDA 13."
    if os.environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        return "Unset JAX_PLATFORMS."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "Unset CUDA_VISIBLE_DEVICES."
    return "Check that the driver is new enough for the CUDA plugin, and that the plugin's version is jaxlib's."
