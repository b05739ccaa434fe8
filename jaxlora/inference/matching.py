"""Now in `jaxlora.rl`."""

from jaxlora.rl.matching import BUILT_IN, text_of  # noqa: F401
