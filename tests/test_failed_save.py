"""A save that fails gives one error, and nothing else."""

import subprocess
import sys

SCRIPT = """
import resource, sys, time
import numpy as np
from jaxlora import StorageError
from jaxlora.storage import store

arrays = {str(n): np.random.rand(50_000) for n in range(60)}
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
try:
    store.save_async(sys.argv[1], arrays, {}, kind="test", version=1).result()
except StorageError as error:
    print(error)
time.sleep(1)
"""


def test_a_full_disk_prints_no_tracebacks(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "save"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Cannot save to") and "Traceback" not in done.stderr, done.stderr
