"""Now in `jaxlora.rl`."""

from jaxlora.rl.rewards import Answered, Rewards, Term, read_rewards  # noqa: F401
