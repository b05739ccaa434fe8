"""The tools and environments that a user gave, checked and described, with the limits on their use."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxlora.data import Tokenizer
from jaxlora.errors import InputError, check_number, first_line, logger, suggest
from jaxlora.inference.functions import function_in_file, names_a_function
from jaxlora.inference.tools.joining import Joiner
from jaxlora.inference.tools.schemas import Schema, schema_of

TIMEOUT = 60.0  # Seconds.
_NOT_TOOLS = ("reset", "get_reward", "get_reply")


class EnvironmentFault(InputError):
    """A user's environment or tool did something that no message to the model can put right."""


class Kit(NamedTuple):
    """What the episodes of one environment have. Without an environment, `make` is None."""

    make: Callable[[], Any] | None
    kind: type
    methods: list[str]  # Those that are tools.
    schemas: list[Schema]
    pool: list[Any]  # As in TRL, an instance is made once and reset often.


def _listed(tools: Any) -> list[Any]:
    return list(tools) if isinstance(tools, list | tuple) else [] if tools is None else [tools]


class Toolbox:
    """`environment` is a class or a factory, or a dict of those by the name in each record's field `environment`."""

    def __init__(
        self, tools: Any, environment: Any, max_turns: int | None, timeout: float | None, threads: int | None
    ) -> None:
        for name, value in (("max_turns", max_turns), ("tool_threads", threads)):
            if value is not None:
                check_number(name, value, whole=True, least=1)
        if timeout is not None:
            check_number("tool_timeout", timeout, above=0)
        self.max_turns, self.timeout, self.threads = max_turns, timeout, threads
        functions = [_loaded(each, "tool", "FUNCTION") for each in _listed(tools)]
        self._schemas = list(map(schema_of, functions))
        self.functions = {each.__name__: each for each in functions}
        named = environment if isinstance(environment, Mapping) else {None: environment}
        self.kits: dict[Any, Kit] = {name: self._kit(each) for name, each in named.items()}
        self.has_environment = any(kit.make for kit in self.kits.values())
        self._joiner = functools.lru_cache(64)(self._new_joiner)
        self._has_warned = False

    def _kit(self, given: Any) -> Kit:
        kit = Kit(None, type(None), [], self._schemas, [])
        if given is not None:
            make = _loaded(given, "environment", "CLASS")
            first = made(make)
            names = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction)]
            if "reset" not in names:
                raise InputError(f"The environment {type(first).__name__} has no method reset(**record). Add one.")
            methods = [name for name in names if name[0] != "_" and name not in _NOT_TOOLS]
            schemas = [*self._schemas, *(schema_of(getattr(first, name)) for name in methods)]
            kit = Kit(make, type(first), methods, schemas, [first])
        names = [each["function"]["name"] for each in kit.schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two tools have the name {twice[0]!r}. Rename one.")
        return kit

    def name_in(self, record: Mapping[str, Any]) -> Any:
        """Which of the `kits` a record uses."""
        if None in self.kits:
            return None
        if not isinstance(name := record.get("environment"), str) or name not in self.kits:
            raise InputError(
                f"The field 'environment' is {name!r:.60}; it must be one of {', '.join(map(repr, self.kits))}."
                + suggest(str(name), self.kits)
            )
        return name

    def joiner(self, tokenizer: Tokenizer, name: Any, variables: Mapping[str, Any]) -> Joiner:
        return self._joiner(tokenizer, name, json.dumps(variables, default=str))

    def _new_joiner(self, tokenizer: Tokenizer, name: Any, variables: str) -> Joiner:
        kit = self.kits[name]
        joiner = Joiner(tokenizer, kit.schemas, json.loads(variables))
        if hasattr(kit.kind, "get_reply"):
            joiner.after_answer(".")  # A template that cannot take a reply is refused now.
        if kit.schemas and "tools" not in joiner.template.names and not self._has_warned:
            self._has_warned = True
            logger.warning("The chat template from %s does not describe tools to the model.", joiner.template.origin)
        return joiner

    def rewards(self) -> dict[str, Callable[..., Any]]:
        """As in TRL, each class with `get_reward` is a reward of that name, which scores only its own episodes."""
        kinds: list[Any] = [kit.kind for kit in self.kits.values() if hasattr(kit.kind, "get_reward")]
        return {kind.__name__: _reward_of([x for x in kinds if x.__name__ == kind.__name__]) for kind in kinds}

    @property
    def names(self) -> list[str]:
        return [*self.functions, *(kit.kind.__name__ for kit in self.kits.values() if kit.make)]

    def described(self) -> list[Any]:
        """What the model is told, and what must be the same for a run to resume."""
        return [[name, kit.make and kit.kind.__name__, kit.schemas] for name, kit in self.kits.items()]


def toolbox_for(
    tools: Any, environment: Any, max_turns: int | None, timeout: float | None = TIMEOUT, threads: int | None = None
) -> Toolbox | None:
    """None if there is nothing to call, as when `tools` holds only the schemas of some."""
    if environment or any(callable(each) or names_a_function(each) for each in _listed(tools)):
        return Toolbox(tools, environment or None, max_turns, timeout, threads)
    if (max_turns, timeout, threads) != (None, TIMEOUT, None):
        raise InputError(
            "max_turns, tool_timeout and tool_threads have no effect without functions in tools (--tool) or an "
            "environment (--environment). Add one."
        )
    return None


def made(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (Exception, SystemExit) as error:  # The user's class can raise anything.
        raise EnvironmentFault(
            f"Making the environment {getattr(make, '__name__', make)} with no arguments raised "
            f"{type(error).__name__} ({first_line(error)})."
        ) from error


def _loaded(given: Any, role: str, name: str) -> Any:
    if names_a_function(given):
        return function_in_file(given, role)
    if not callable(given):
        raise InputError(f"The {role} is {given!r:.80}; give a {name.lower()}, or name one as FILE.py:{name}.")
    return given


def _reward_of(kinds: list[Any]) -> Callable[..., Any]:
    """Classes of one name, as from two files, are one reward."""

    def get_reward(environments: list[Any]) -> list[Any]:
        return [each.get_reward() if type(each) in kinds else None for each in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return [await each if inspect.isawaitable(each) else each for each in get_reward(environments)]

    return awaited if any(inspect.iscoroutinefunction(kind.get_reward) for kind in kinds) else get_reward
