import os
import subprocess
import sys

SCRIPT = """
import jax, jaxlora as jl
jax.jit(lambda x: x + 1)(1)
jl.use_compile_cache()
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
print(jax.jit(lambda x: x * 3)(2))
"""


def run(cache, **more):
    env = {name: value for name, value in os.environ.items() if "_CACHE" not in name} | more
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env | {"JAXLORA_CACHE": str(cache)}, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().split(), done.stderr.decode()


def test_a_later_process_finds_what_was_compiled_and_compiles_what_is_torn(tmp_path):
    assert run(tmp_path) == (["6"], "")
    assert run(tmp_path) == (["hit", "6"], "")
    (entry,) = tmp_path.glob("compiled/*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    printed, warned = run(tmp_path)
    assert printed == ["6"] and "Error reading persistent compilation cache entry" in warned


def test_the_users_own_cache_stays_and_a_folder_that_cannot_be_made_is_named(tmp_path):
    run(tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
    assert not (tmp_path / "compiled").exists()
    (tmp_path / "file").touch()
    printed, warned = run(tmp_path / "file")
    assert printed == ["6"] and f"{tmp_path / 'file' / 'compiled'} cannot be written to" in warned
