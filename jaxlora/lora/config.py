"""LoRA settings, under PEFT's field names."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.errors import INT32_MAX, InputError, check_choice, check_number
from jaxlora.other_names import naming_ours

# Fields of adapter_config.json that change nothing about a saved adapter's arithmetic on these models.
_IGNORED = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "unsloth_training_method",
}
_REQUIRED = {"peft_type": "LORA", "bias": "none"}
# Fields that stored runs do not have. They are left out of the JSON unless they are set, so that those runs resume.
_LATER_FIELDS: dict[str, Any] = {
    "target_parameters": None,
    "trainable_token_indices": None,
    "ensure_weight_tying": False,
    "adapt_vision": None,
}
# PEFT adds no head for these, so on a decoder they differ from CAUSAL_LM only in name.
_HEADLESS_TASKS = ("SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_INITS = (True, False, "gaussian")
_HARMLESS_INITS = ("eva", "orthogonal")  # Not offered here, but they leave the base weights alone.


@naming_ours
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LoraConfig:
    """Which modules get an adapter, and of what kind. All but the last field are those of `peft.LoraConfig`.

    PEFT's other fields are accepted at their defaults, as in `bias="none"`.

    A new token's row starts as the mean of the rows of the tokens that its text used to be split into. `train` takes an
    end token to be untrained if its row is nearly zero, or differs from another row by under 5% of its length. In a new
    adapter this row starts as a copy of the EOS's, as does that of a new token that ends turns. A run that began
    without the end token's row resumes without it. As in torch, the embedding of the config's `pad_token_id` gets no
    gradient. Gemma 4's per-layer embeddings cannot grow, and a table with trained rows cannot also have LoRA or be in
    `modules_to_save`.

    For `mixtral`, `qwen3_moe`, `deepseek_v3` and `glm4_moe_lite`, `target_modules` also takes the names that experts
    have in transformers 4, such as `gate_proj` or `w1`. Adapters from that version, with a module for each expert, are
    not read.

    In a multimodal model, `q_proj` and "all-linear" mean the text model. Without `adapt_vision`, the tower is reached
    only by a name that can mean nothing else, such as `fc1`, or by a regex that spells "vision", "visual", "connector"
    or "projector". Gemma 3's projector is a bare matrix, which is trained whole with its norm. `exclude_modules`
    applies to the tower too. The saved config spells the modules out, so PEFT adapts the same ones.

    Args:
        r: The rank. A matrix W becomes W + (lora_alpha / r) B A.
        lora_alpha: Sets the scale of the adapter's change, which is lora_alpha / r.
        lora_dropout: The rate of dropout on the adapter's input, in training only.
        target_modules: A list of names or dotted suffixes, a regex for whole paths, or "all-linear", which leaves out
            the head. None means q_proj and v_proj, or the one map that gives q, k and v, unless there are
            `target_parameters`.
        exclude_modules: A list or a regex of modules to leave out, even if they are targets.
        layers_to_transform: The number of a layer to adapt, or a list of them. The default is all layers. It cannot go
            with a string as `target_modules`.
        layers_pattern: The name before a layer's number in a path, such as "layers", for `layers_to_transform`.
        rank_pattern: Other ranks for some modules, as `{regex: rank}`. A regex is matched at the end of a path, and the
            first match wins.
        alpha_pattern: Other alphas for some modules, in the same form.
        use_rslora: Make the scale lora_alpha / sqrt(r).
        use_dora: Also learn the length of each output row, as DoRA does.
        modules_to_save: A list of modules to train whole, such as `["lm_head", "norm"]`.
        init_lora_weights: With True or "gaussian" a new adapter has no effect. With False it starts at random.
        target_parameters: A list of names or dotted suffixes of experts and routers, such as `"experts.down_proj"` and
            `"gate.weight"`. Each expert gets factors of its own. It cannot go with `lora_dropout` or `use_dora`.
        trainable_token_indices: The ids of tokens whose rows of the embedding are trained, and of the head if it is
            tied. A dict such as `{"embed_tokens": ids, "lm_head": ids}` names the tables. Ids past the vocabulary grow
            it. `train` adds new tokens and an untrained end token by itself, unless this is `[]`.
        ensure_weight_tying: If the head is tied to the embedding and either is adapted, adapt both alike.
        task_type: "SEQ_CLS" puts a scalar head in place of `lm_head`. None and "CAUSAL_LM" keep `lm_head`.
        adapt_vision: "projector" also adapts the linear maps between a vision tower and the text model, and "all" the
            tower's too. By default both are frozen, unless a name can mean nothing else. With "targets", every name and
            pattern applies to them as well, as in PEFT.

    Example:
        >>> jl.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear").r
        16
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    target_modules: str | Sequence[str] | None = None  # Name suffixes, a regex, or "all-linear". None: q_proj, v_proj.
    exclude_modules: str | Sequence[str] | None = None
    layers_to_transform: int | Sequence[int] | None = None
    layers_pattern: str | Sequence[str] | None = None
    rank_pattern: Mapping[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = dataclasses.field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: Sequence[str] | None = None
    init_lora_weights: bool | str = True
    task_type: str | None = None  # "SEQ_CLS" adds a scalar head.
    target_parameters: Sequence[str] | None = None
    trainable_token_indices: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    ensure_weight_tying: bool = False
    adapt_vision: str | None = None

    def __post_init__(self) -> None:
        check_number("r", self.r, whole=True, least=1)
        check_number("lora_alpha", self.lora_alpha)
        check_number("lora_dropout", self.lora_dropout, least=0, below=1)
        check_choice("init_lora_weights", self.init_lora_weights, _INITS)
        check_choice("task_type", self.task_type, (None, "CAUSAL_LM", "SEQ_CLS"))
        check_choice("adapt_vision", self.adapt_vision, (None, "projector", "all", "targets"))
        check_choice("use_rslora", self.use_rslora, (False, True))
        check_choice("use_dora", self.use_dora, (False, True))
        check_choice("ensure_weight_tying", self.ensure_weight_tying, (False, True))
        object.__setattr__(self, "trainable_token_indices", _token_indices(self.trainable_token_indices))
        for field in ("target_modules", "exclude_modules", "layers_pattern", "modules_to_save", "target_parameters"):
            self._freeze_list(field, str)
        self._freeze_list("layers_to_transform", int)
        for field in ("rank_pattern", "alpha_pattern"):
            self._copy_pattern(field)
        for field in ("modules_to_save", "target_parameters"):
            if isinstance(getattr(self, field), str):
                raise InputError(f"{field} must be a list; write [{getattr(self, field)!r}].")
        if self.target_parameters and (self.lora_dropout or self.use_dora):
            raise InputError(
                "target_parameters can go with neither lora_dropout nor use_dora, as in PEFT. Turn those off."
            )
        if isinstance(self.target_modules, str) and self.layers_to_transform is not None:
            raise InputError("layers_to_transform needs target_modules to be a list of names, not a string.")
        if self.layers_pattern and self.layers_to_transform is None:
            raise InputError("layers_pattern has no effect without layers_to_transform; set both or neither.")
        for field in ("target_modules", "exclude_modules"):
            if isinstance(getattr(self, field), str):
                _check_regex(field, getattr(self, field))
        for pattern in [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern or ():
            _check_regex("layers_pattern", pattern)
        # Equal settings must give equal JSON, which NumPy scalars cannot even be written as.
        plain: dict[str, Any] = {"r": int, "lora_alpha": _plain, "lora_dropout": float}
        for field, convert in (plain | dict.fromkeys(("use_rslora", "use_dora", "ensure_weight_tying"), bool)).items():
            object.__setattr__(self, field, convert(getattr(self, field)))

    def _freeze_list(self, field: str, kind: type) -> None:
        value = getattr(self, field)
        if value is None or isinstance(value, kind):
            return
        if not isinstance(value, list | tuple | set | range) or not all(isinstance(item, kind) for item in value):
            raise InputError(f"{field} is {value!r}; it must be a list of {kind.__name__}.")
        object.__setattr__(self, field, tuple(sorted(value) if isinstance(value, set) else value))

    def _copy_pattern(self, field: str) -> None:
        pattern = getattr(self, field) or {}
        if not isinstance(pattern, Mapping):
            raise InputError(f"{field} is {pattern!r}; it must map module patterns to numbers.")
        is_rank = field == "rank_pattern"
        for key, value in pattern.items():
            _check_regex(field, key)
            check_number(f"{field}[{key!r}]", value, whole=is_rank, least=1 if is_rank else None)
        object.__setattr__(self, field, {key: _plain(value) for key, value in pattern.items()})

    def to_dict(self) -> dict[str, Any]:
        """Give the settings in a form that can be saved.

        Returns:
            A dict of the fields as JSON values.

        Example:
            >>> adapter.config.to_dict()
        """
        return json.loads(self._json())

    def _json(self) -> str:
        values = dataclasses.asdict(self)
        return json.dumps({name: value for name, value in values.items() if (name, value) not in _LATER_FIELDS.items()})

    # The order of a pattern's keys matters, and dictionaries compare without it.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoraConfig) and self._json() == other._json()

    def __hash__(self) -> int:
        return hash(self._json())


def checked_config(config: object) -> LoraConfig:
    """`config`, or the defaults for None."""
    if config is not None and not isinstance(config, LoraConfig):
        kind = type(config)
        raise InputError(f"Expected a jaxlora.LoraConfig, not a {kind.__module__}.{kind.__name__}.")
    return config or LoraConfig()


def _token_indices(given: Any) -> Any:
    if isinstance(given, Mapping) and all(isinstance(ids, list | tuple | range) for ids in given.values()):
        return {str(name): _token_indices(ids) for name, ids in given.items()}
    if given is None:
        return None
    if not isinstance(given, list | tuple | range):
        raise InputError(f"trainable_token_indices is {given!r}; give a list of token ids, or a dict of such lists.")
    for each in given:
        check_number("An id in trainable_token_indices", each, whole=True, least=0, most=INT32_MAX)
    if len(set(given)) < len(given):
        raise InputError("trainable_token_indices lists a token twice. Remove one.")
    return tuple(map(int, given))


def _plain(number: Any) -> int | float:
    return int(number) if number == int(number) else float(number)


def _check_regex(field: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, TypeError, OverflowError) as error:
        raise InputError(f"{field} holds {pattern!r}, which is not a valid regular expression: {error}.") from error


def read_config(values: Mapping[str, Any], where: object) -> LoraConfig:
    """The config that PEFT's `values` describe. Every feature that is not implemented is refused by name."""
    fields = {field.name for field in dataclasses.fields(LoraConfig)}
    unsupported = [
        f"{name}={value!r}"
        for name, value in values.items()
        if name not in fields | _IGNORED and value != _REQUIRED.get(name) and (value or type(value) is int)
    ]
    if unsupported:
        raise InputError(
            f"{where} uses PEFT features that jaxlora does not implement: {', '.join(unsupported)}. "
            "Merge the adapter with PEFT and load the merged model instead."
        )
    # A null stands for the default, but a guessed rank or alpha would change the scale in silence.
    given = {name for name, value in values.items() if value is not None or name in ("r", "lora_alpha")}
    known = {name: values[name] for name in fields & given}
    if known.get("task_type") in _HEADLESS_TASKS:
        known["task_type"] = None
    init = known.get("init_lora_weights", True)
    if init in _HARMLESS_INITS:
        known["init_lora_weights"] = True
    elif init not in _INITS:
        raise InputError(
            f"{where} has init_lora_weights={init!r}, which jaxlora does not implement: it may have altered the "
            "base weights. Save it again with PEFT's path_initial_model_for_weight_conversion, or merge it with PEFT."
        )
    try:
        return LoraConfig(**known)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def peft_config(config: LoraConfig, base_name: str | None) -> dict[str, Any]:
    """The contents of adapter_config.json."""
    config = dataclasses.replace(
        config, trainable_token_indices=config.trainable_token_indices or None, adapt_vision=None
    )
    return {**_REQUIRED, "base_model_name_or_path": base_name, "inference_mode": True, **config.to_dict()}
