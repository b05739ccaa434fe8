"""`jaxlora doctor`."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from typing import Annotated

import typer

import jaxlora as jl
from jaxlora import __version__
from jaxlora.cli import flags as f
from jaxlora.cli import loading
from jaxlora.display import printable
from jaxlora.errors import InputError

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


@f.taking(f.MODEL, {"devices": f.SHARDED_ONLY["devices"]})
def doctor(
    context: typer.Context, model: Annotated[str | None, f.option("Check this model on a few built-in texts.")] = None
) -> None:
    """Show versions and devices, and check a model. It says so when JAX cannot use a GPU that is present."""
    flags = f.given(context)
    if flags and model is None:
        raise InputError(f"--{next(iter(flags))} has no effect on this command without --model.")
    if model is not None:
        loading.start_shards(flags)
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
    if not healthy or (model is not None and not _show_model(flags)):
        raise typer.Exit(1)


def _show_model(flags: loading.Flags) -> bool:
    tokenizer, model = loading.tokenizer(flags, required=True), loading.model(flags)
    print(printable(f"{model.name} ({model.config.model_type}, {model.dtype.name})"))
    findings = jl.diagnose(model, tokenizer)
    print(*(f"  {each}" for each in findings), sep="\n")
    works = all(each.ok for each in findings)
    print("The model works." if works else "The model does not work as it should.")
    return works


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
