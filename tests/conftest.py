import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

# These are read once, at start-up. Child processes inherit them, but choose their own device count.
_CACHE = os.environ.setdefault("JAXLORA_CACHE", os.path.join(tempfile.gettempdir(), "jaxlora-test-cache"))
# Most of the suite's time is compiling, and many tests and processes compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_CACHE, "programs"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Trackio reads this when it is imported, which TRL does too. Its default is the user's own store.
_TRACKIO = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["TRACKIO_DIR"] = _TRACKIO.name
# Other workers have the other cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tracing makes so many small objects that, at Python's default, collecting them takes a fifteenth of the time.
gc.set_threshold(100_000, 20, 20)
# Files that take long, often with few tests. They start first, so that no worker is left to finish alone.
_SLOWEST = {"test_families", "test_notebooks", "test_from_yaml", "test_training_torch", "test_images", "test_llama_cpp"}


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every test as users do, which is much slower")


def pytest_configure(config):
    # The tolerances and virtual devices of all other tests are for a CPU.
    if config.getoption("markexpr") != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Child processes need the GPU too.
    # A shell's `&` starts pytest with Ctrl-C ignored, which jaxlora respects and child processes inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    if _may_compile_quickly(config):
        from tests import quick_compiling

        quick_compiling.turn(True)


def _may_compile_quickly(config):
    return not config.getoption("optimised") and config.getoption("markexpr") not in ("gpu", "compiled")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in _SLOWEST)


def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("run `pytest -m gpu` on a machine with a GPU")
    if item.get_closest_marker("compiled") and item.config.getoption("markexpr") != "compiled":
        pytest.skip("run `make test-compiled`")


@pytest.fixture(autouse=True)
def optimised_only_where_it_matters(request):
    """Tests about rounding, and tests on real models, compile as users do."""
    matters = any(request.node.get_closest_marker(name) for name in ("optimised", "hub"))
    if not (matters and _may_compile_quickly(request.config)):
        yield
        return
    import jax

    from tests import quick_compiling

    jax.clear_caches()
    quick_compiling.turn(False)
    yield
    jax.clear_caches()
    quick_compiling.turn(True)


@pytest.fixture(autouse=True, scope="module")
def room_for_compiled_programs():
    """Each compiled kernel takes memory mappings of its own, and a process crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
