"""`--config run.yaml`. Its keys and their types come from `train`'s flags, and from the configs' other fields."""

import json
import re
from pathlib import Path
from typing import Any, get_args, get_origin

import typer
import yaml

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import recorded
from jaxlora.cli.loading import Flags, fields_of
from jaxlora.errors import INT32_MAX, InputError
from jaxlora.other_names import PEFT_DEFAULTS, advice, check_peft_default

_NULL = "tag:yaml.org,2002:null"
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
# What null means for these, as in Python. For others it leaves the setting out, as an empty value always does.
_NONE = dict.fromkeys(("max_grad_norm", "target_modules", "trainable_token_indices")) | {"max_length": INT32_MAX}


class _Loader(yaml.SafeLoader):
    """It reads 1e-4 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def is_yaml(path: str) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def was_recorded(path: str | Path) -> bool:
    from jaxlora.runs.config_file import is_recorded  # It imports JAX.

    return is_recorded(Path(path).expanduser())


def with_file(flags: Flags, context: typer.Context) -> tuple[dict[str, Any], dict[str, Any]]:
    """`flags` over those of their YAML file; and `flags` alone, with the file's run as "config" if it has one."""
    from jaxlora.runs.config_file import UNKNOWN

    path, typed = Path(flags["config"]).expanduser(), {name: x for name, x in flags.items() if name != "config"}
    found = recorded.over(read(path, context), typed)
    if unknown := [f"--{name.removesuffix('s').replace('_', '-')}" for name, x in found.items() if x == UNKNOWN]:
        raise InputError(f"{path} is of a run made in Python, and cannot record all of it. Give {', '.join(unknown)}.")
    if was_recorded(path) and path.with_name("settings.json").exists():
        return {"out": str(path.parent), **found}, typed | {"config": str(path.parent)}
    return found, typed


def read(path: Path, context: typer.Context) -> dict[str, Any]:
    """The settings in the file, as `flags.given` has those of the command line."""
    from jaxlora.runs.config_file import UNKNOWN

    options = context.find_root().command.commands["train"].params  # type: ignore[attr-defined]
    flags = {_key(spelt): each for each in options if each.name != "config" for spelt in each.opts}
    names = {name: name for name in (*fields_of(jl.TrainConfig), *fields_of(jl.LoraConfig), *recorded.SEEDS)}
    names |= {each.name: each.name for each in flags.values()} | {key: each.name for key, each in flags.items()}
    names["adam_epsilon"] = names.pop("epsilon")  # In TRL's files, epsilon is GRPO's.
    opposites = {_key(spelt): each.name for each in options for spelt in each.secondary_opts}
    keys = {each.name: key for key, each in flags.items()}

    found: dict[str, Any] = {}
    first: dict[str, yaml.Node] = {}
    faults = []
    for key_node, node in _entries(path):
        key, line = _key(str(key_node.value)), key_node.start_mark.line + 1
        try:
            if not (name := names.get(key) or opposites.get(key)):
                if key not in PEFT_DEFAULTS or key == "base_model_name_or_path":
                    hint = advice(key, names, lambda ours: keys.get(ours, ours))
                    raise InputError(f"There is no setting {key!r}.{hint}")
                check_peft_default(key, _data(node))
            elif (other := first.setdefault(name, key_node)) is not key_node:
                raise InputError(f"{key} is already set on line {other.start_mark.line + 1}. Keep one of the two.")
            elif node.value == UNKNOWN:
                found[name] = UNKNOWN
            elif node.tag == _NULL:
                found |= {name: _NONE[name]} if node.value and name in _NONE else {}
            elif name == "adapter" and node.value in ("lora", "qlora") and not Path(node.value).exists():
                raise InputError("adapter names a trained one to start from, so leave it out. QLoRA is quantize: nf4.")
            else:
                _check_nothing_is_lost(key, node)
                value = _value(key, name, node) if name in keys else _data(node)
                found[name] = not value if key in opposites else value
        except (InputError, yaml.YAMLError) as error:
            faults.append(f"{path}, line {line}: {error}")
    if faults:
        raise InputError("\n".join(faults))
    return f.tidied({name: x for name, x in found.items() if x != [] or name not in keys})


def _key(spelt: str) -> str:
    return spelt.lstrip("-").replace("-", "_")


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_pasted = error.problem_mark and ":\xa0" in (error.problem_mark.buffer or "")
        fix = "A colon has a no-break space after it, so type that space again" if is_pasted else "Correct it"
        raise InputError(f"{path}, line {line}: This is not valid YAML ({error.problem}). {fix}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as YAML. Save it as plain text in UTF-8.") from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must have a line for each setting, such as 'lr: 1e-4', with a space after the colon.")
    return root.value


def _check_nothing_is_lost(key: str, node: yaml.Node) -> None:
    """YAML keeps only the last of two equal keys, and ends "Rule #1" at the #."""
    inner = [str(left.value) for left, _ in node.value] if isinstance(node, yaml.MappingNode) else []
    if twice := [each for each in inner if inner.count(each) > 1]:
        raise InputError(f"{key} has {twice[0]!r} twice. Keep one of the two.")
    rest = (node.end_mark.buffer or "")[node.end_mark.pointer :]
    if key == "system" and not getattr(node, "style", None) and re.match(r" #\S", rest):
        raise InputError("YAML would end system at the #, and read the rest as a comment. Put the text in quotes.")


def _data(node: yaml.Node) -> Any:
    try:
        return json.loads(json.dumps(_Loader("").construct_document(node), default=str))
    except (ValueError, TypeError) as error:
        raise InputError(f"The value cannot be read ({error}). Write numbers, text, lists or mappings.") from error


def _value(key: str, name: str, node: yaml.Node) -> Any:
    """Text is read as on the command line, so `class: [yes, no]` and `revision: 1.10` stay as they are written."""
    optional, option = get_args(f.TRAIN[name])
    kind = get_args(optional)[0]
    is_list, kind = get_origin(kind) is list, (*get_args(kind), kind)[0]

    def one(each: yaml.Node) -> Any:
        if not isinstance(each, yaml.ScalarNode):
            raise InputError(f"{key} takes plain values, with nothing nested in them.")
        try:
            return _Loader.bool_values[each.value.lower()] if kind is bool else kind(each.value)
        except (KeyError, ValueError):
            raise InputError(f"{key} is {each.value!r}; it must be {_KINDS[kind]}.") from None

    if isinstance(node, yaml.ScalarNode):
        return [one(node)] if is_list else one(node)
    if option.metavar in ("JSON", "FILE"):
        return json.dumps(_data(node))
    if isinstance(node, yaml.MappingNode):
        if "=" not in (option.metavar or ""):
            raise InputError(f"{key} takes no nested settings. The file is flat, with a flag as each key.")
        return [f"{one(left)}={one(right)}" for left, right in node.value]
    values = [one(each) for each in node.value]
    if is_list or name == "target_modules":
        return values
    if not name.endswith("weights"):
        raise InputError(f"{key} takes one value, and not a list. If it is text, put it in quotes.")
    return ",".join(values)
