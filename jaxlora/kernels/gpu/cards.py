"""GPUs that are described to XLA's compiler, so that a step can be compiled for them on a machine that has none."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxlora.device_memory import is_described
from jaxlora.errors import InputError, first_line
from jaxlora.kernels.record import Options
from jaxlora.storage.files import PathLike

_PLUGINS = ("jax-cuda12-pjrt", "jax-cuda13-pjrt")
_LARGEST_DESCRIPTION = 2**20
_NO_CUDNN_GRAPHS = "xla_gpu_experimental_disable_binary_libraries"


class Card(NamedTuple):
    """The figures in which NVIDIA's cards differ, as far as the compiler cares."""

    name: str
    compute_capability: str  # As XLA spells it.
    memory: int  # Bytes.
    bandwidth: int  # Bytes a second.
    l2_cache: int  # Bytes.
    clock_ghz: float
    cores: int  # Streaming multiprocessors. The rest is for each one.
    fpus: int
    threads: int
    shared_memory: int  # Bytes.
    reserved: int = 1024  # Bytes of the shared memory that a kernel cannot have.

    def description(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        return f"""
            gpu_device_info {{
              name: "{self.name}" cuda_compute_capability {{ {self.compute_capability} }}
              device_memory_size: {self.memory} memory_bandwidth: {self.bandwidth} l2_cache_size: {self.l2_cache}
              clock_rate_ghz: {self.clock_ghz} core_count: {self.cores} fpus_per_core: {self.fpus}
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {self.threads}
              shared_memory_per_core: {self.shared_memory} shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_memory - self.reserved}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64 dnn_version: "9.29.0"
              driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
            }}
            platform_name: "CUDA" device_description_str: "{self.name}" dnn_version_info {{ major: 9 minor: 29 }}
        """


_HOPPER, _BLACKWELL = (f"major: {major} feature_extension: ACCELERATED_FEATURES" for major in (9, 10))
_TURING, _AMPERE, _ADA = "major: 7 minor: 5", "major: 8", "major: 8 minor: 9"
_GB, _MIB = 10**9, 2**20
CARDS = {
    "t4": Card("Tesla T4", _TURING, 14913 * _MIB, 320 * _GB, 4 * _MIB, 1.59, 40, 64, 1024, 65536, reserved=0),
    "l4": Card("NVIDIA L4", _ADA, 23_570_000_000, 300 * _GB, 48 * _MIB, 2.04, 58, 128, 1536, 102400),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", _ADA, 24081 * _MIB, 1008 * _GB, 72 * _MIB, 2.52, 128, 128, 1536, 102400),
    "a100": Card("NVIDIA A100-SXM4-80GB", _AMPERE, 85 * _GB, 2039 * _GB, 40 * _MIB, 1.41, 108, 64, 2048, 167936),
    "h100": Card("NVIDIA H100 80GB HBM3", _HOPPER, 84_942_979_072, 3352 * _GB, 50 * _MIB, 1.98, 132, 128, 2048, 233472),
    "b200": Card("NVIDIA B200", _BLACKWELL, 191_514_411_008, 7672 * _GB, 132_644_864, 1.965, 148, 128, 2048, 233472),
}


def described_devices(card: PathLike, count: int) -> tuple[Any, ...]:
    """`count` devices to compile for. `card` is a key of CARDS, or a file that holds XLA's description of a card."""
    text = _description(card)
    installed = {each.name.replace("_", "-") for each in metadata.distributions()}
    if installed.isdisjoint(_PLUGINS):
        raise InputError(
            "Planning for a GPU needs XLA's GPU compiler, but no GPU. In a clone of jaxlora, on Linux, run "
            "pip install '.[cuda13]'. Elsewhere, run pip install 'jax[cuda13]'."
        )
    describe = functools.partial(
        topologies.get_topology_desc, "card", "cuda", target_config=text, topology=f"1x1x{count}"
    )
    try:
        # Told to use the CPU, the plugin registers its compiler without looking for a driver. No backend starts here.
        with _setting("jax_platforms", "cpu"):
            try:
                found = describe().devices
            except NotImplementedError:  # JAX has started already, and gave the plugin up for lack of a GPU.
                for plugin in metadata.entry_points(group="jax_plugins"):
                    if "cuda" in plugin.name:
                        plugin.load().initialize()
                found = describe().devices
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"XLA cannot compile for {card} ({first_line(error)}). A description file holds a GpuTargetConfigProto as "
            "text; `jaxlora doctor` shows whether the CUDA plugin's version is jaxlib's."
        ) from error
    return tuple(found)


def offline_options(device: Any) -> Options:
    """What a step for `device` must be compiled with, if that is only described.

    From jax 0.12.1, XLA wants a card to build cuDNN's graphs on, and its mode for doing without one fails with some
    releases of cuDNN. This leaves the graphs unbuilt, as earlier releases did. The calls stay in the program.
    """
    is_needed = is_described(device) and jax.__version_info__ >= (0, 12, 1)
    return ((_NO_CUDNN_GRAPHS, True),) if is_needed else ()


@contextlib.contextmanager
def compiling_offline() -> Iterator[None]:
    """Compile for a described card within this block. Such programs are not tuned, so they stay out of JAX's cache."""
    try:
        with _setting("jax_persistent_cache_min_compile_time_secs", math.inf):
            yield
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN" not in str(error) and _NO_CUDNN_GRAPHS not in str(error):
            raise
        raise InputError(
            f"jax {jax.__version__} cannot compile cuDNN's attention without a GPU. Plan in another environment, "
            "after pip install 'jax[cuda13]<=0.12.1' there."
        ) from error


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _description(card: PathLike) -> str:
    if isinstance(card, str) and card.lower() in CARDS:
        return CARDS[card.lower()].description()
    path = Path(card).expanduser()
    if not path.is_file():
        raise InputError(f"gpu is {str(card)!r}; choose one of {', '.join(CARDS)}, or give a card's description file.")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_LARGEST_DESCRIPTION)
    if not re.search(r"\bdevice_memory_size\s*:\s*[1-9]", text):
        raise InputError(
            f"{path} has no device_memory_size. Give XLA's GpuTargetConfigProto of the card, as UTF-8 text."
        )
    return text
