"""What TRL, transformers, PEFT and Axolotl call our settings, so that an error can give our name."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxlora.errors import InputError, suggest

T = TypeVar("T")

# By what takes each of our settings in Python.
_NAMES = {
    "TrainConfig": {
        "out": "output_dir",
        "epochs": "num_train_epochs num_epochs",
        "steps": "max_steps",
        "batch_size": "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps "
        "micro_batch_size train_batch_size eval_batch_size",
        "learning_rate": "lr",
        "schedule": "lr_scheduler_type lr_scheduler",
        "warmup": "warmup_steps warmup_ratio",
        "betas": "adam_beta1 adam_beta2",
        "epsilon": "adam_epsilon",
        "lr_ratio": "loraplus_lr_ratio",
        "seed": "data_seed",
        "shuffle": "shuffle_dataset shuffle_merged_datasets",
        "eval_every": "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
        "patience": "early_stopping_patience",
        "min_delta": "early_stopping_threshold",
        "best_metric": "metric_for_best_model load_best_model_at_end",
        "save_every": "save_steps save_strategy saves_per_epoch",
        "keep": "save_total_limit",
        "remat": "gradient_checkpointing gradient_checkpointing_kwargs activation_offloading",
        "progress": "disable_tqdm",
        "reproducible": "full_determinism",
        "report_to": "use_wandb use_mlflow use_tensorboard",
        "project": "wandb_project mlflow_experiment_name",
        "run_name": "wandb_name mlflow_run_name",
    },
    "LoraConfig": {
        "r": "lora_r lora_rank rank",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "target_modules": "lora_target_modules lora_target_linear targets",
        "target_parameters": "lora_target_parameters",
        "modules_to_save": "lora_modules_to_save",
        "layers_to_transform": "peft_layers_to_transform",
        "use_dora": "peft_use_dora dora",
        "use_rslora": "peft_use_rslora rslora",
        "task_type": "lora_task_type",
    },
    "load_model": {
        "model": "model_name_or_path base_model base_model_name_or_path model_name",
        "revision": "model_revision revision_of_model",
        "dtype": "torch_dtype bf16 fp16",
        "quantize": "load_in_4bit load_in_8bit quantization_config bnb_4bit_quant_type use_bnb_nested_quant",
        "shard": "fsdp fsdp_config deepspeed device_map",
    },
    "load_adapter": {"adapter": "lora_model_dir"},
    "load_tokenizer": {"chat_template": "chat_template_path chat_template_jinja", "add_tokens": "tokens"},
    "load_data": {
        "data": "dataset_name datasets dataset train_dataset data_files",
        "subset": "dataset_config dataset_config_name config_name",
        "split": "dataset_train_split dataset_split",
        "eval_split": "dataset_test_split dataset_eval_split",
        "max_length": "max_seq_length sequence_len max_prompt_length",
        "overlong": "truncation_mode excess_length_strategy",
        "labels": "assistant_only_loss completion_only_loss train_on_inputs",
        "columns": "dataset_text_field",
        "system": "default_system_message system_prompt",
    },
    "push_to_hub": {"push_to_hub": "hub_model_id", "public": "hub_private_repo"},
    "Dataset.split": {"eval_fraction": "val_set_size"},
    "train": {
        "objective": "rl",
        "eval_data": "eval_dataset test_datasets",
        "metrics": "compute_metrics",
    },
    "the objective": {
        "loss": "loss_type",
        "beta": "rl_beta dpo_beta",
        "gamma": "simpo_gamma",
        "center": "center_rewards_coefficient",
        "desirable_weight": "kto_desirable_weight",
        "undesirable_weight": "kto_undesirable_weight",
        "reward": "reward_funcs reward_model_name_or_path",
        "generations": "num_generations",
        "max_new_tokens": "max_completion_length",
        "iterations": "num_iterations",
        "epsilon_low": "epsilon",
        "ratio": "importance_sampling_level",
        "mask_truncated": "mask_truncated_completions",
        "environment": "environment_factory",
        "max_turns": "max_tool_calling_iterations",
        "teacher": "teacher_model teacher_model_name_or_path",
        "on_policy": "lmbda",
    },
}
_OURS = {x: (ours, place) for place, names in _NAMES.items() for ours, others in names.items() for x in others.split()}
_REMARKS = {"batch_size": " It counts all the examples in an update, and micro-batches are chosen for you."}
_NEEDLESS = {
    "Examples are always packed": "packing sample_packing eval_sample_packing padding_free pad_to_sequence_len",
    "The attention kernel is chosen for the device": "attn_implementation flash_attention use_liger_kernel",
    "Every step is logged": "logging_steps logging_strategy",
    "The same command or call again resumes the run": "resume_from_checkpoint auto_resume_from_checkpoints",
    "The optimiser is AdamW, unless `train` is given another in Python": "optim optimizer",
    "A model's own code is never run": "trust_remote_code",
    "An adapter is always what is trained": "use_peft",
    "Answers are sampled by the model that is trained": "use_vllm vllm_mode",
}
# The fields of PEFT's LoraConfig that ours lacks, with the values at which they do nothing.
PEFT_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "peft_type": (None, "LORA"),
    "megatron_core": ("megatron.core",),
    "qalora_group_size": (16,),
    "loftq_config": (None, {}),
    **dict.fromkeys(["inference_mode", "fan_in_fan_out", "use_qalora", "lora_bias"], (False,)),
    **dict.fromkeys(["auto_mapping", "peft_version", "base_model_name_or_path", "revision"], (None,)),
    **dict.fromkeys(["alora_invocation_tokens", "layer_replication", "use_bdlora", "runtime_config"], (None,)),
    **{f"{x}_config": (None,) for x in "megatron eva corda astra lora_ga velora monteclora arrow kasa".split()},  # noqa: SIM905
}


def advice(name: str, known: Iterable[str], spell: Callable[[str], str] | None = None) -> str:
    """What to write in place of the unknown setting `name`. `spell` gives a setting's name outside Python."""
    if needless := next((why for why, names in _NEEDLESS.items() if name in names.split()), None):
        return f" {needless}, so leave it out."
    if name not in _OURS:
        if not spell and (place := next((place for place, names in _NAMES.items() if name in names), None)):
            return f" It belongs to {place}."
        return suggest(name, known)
    ours, place = _OURS[name]
    where = "" if spell or ours in known else f", and gives it to {place}"
    return f" jaxlora calls it {spell(ours) if spell else ours!r}{where}.{_REMARKS.get(ours, '')}"


def check_peft_default(name: str, value: Any) -> None:
    if name == "runtime_config" and not getattr(value, "ephemeral_gpu_offload", True):
        return
    if value not in PEFT_DEFAULTS[name]:
        raise InputError(
            f"{name} is {value!r}, and jaxlora has only PEFT's default, {PEFT_DEFAULTS[name][0]!r}. Leave it out."
        )


def naming_ours(target: T) -> T:
    """Make a function or a class answer an unknown keyword with our name for it."""
    is_class, title = isinstance(target, type), target.__name__  # type: ignore[attr-defined]
    function: Any = target.__init__ if is_class else target  # type: ignore[misc]
    known = inspect.signature(function).parameters.keys() - {"self"}

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        for name in [name for name in options if name not in known]:
            if title != "LoraConfig" or name not in PEFT_DEFAULTS:
                raise UnknownSetting(f"{title} has no setting {name!r}.{advice(name, known)}")
            check_peft_default(name, options.pop(name))
        return function(*arguments, **options)

    if not is_class:
        return checked  # type: ignore[return-value]
    target.__init__ = checked  # type: ignore[misc]
    return target


class UnknownSetting(InputError, TypeError):
    """Python's own error for an unknown keyword is a TypeError, so this is one too."""
