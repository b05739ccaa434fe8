"""Now in `jaxlora.rl`."""

from jaxlora.rl.functions import arguments_of, function_in_file, names_a_function  # noqa: F401
