import os
import tempfile

# Both are read once, at start-up. Child processes inherit the cache but choose their own device count.
os.environ.setdefault("JAXLORA_CACHE", os.path.join(tempfile.gettempdir(), "jaxlora-test-cache"))

import jax

jax.config.update("jax_num_cpu_devices", 8)
