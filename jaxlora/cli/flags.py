"""The flags that several commands take. A flag that is left out is None, so that the library's default holds."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def flag(kind: Any, text: str, *names: str, metavar: str | None = None) -> Any:
    return Annotated[kind | None, option(text, *names, metavar=metavar)]


def switch(text: str, name: str) -> Any:
    return flag(bool, text, f"--{name}/--no-{name}")


def taking(*groups: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add groups of flags to a command, after its own. It finds their values with `given`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters

        def call(**values: Any) -> None:
            command(**{name: values[name] for name in own})

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for group in groups
            for name, kind in group.items()
        ]
        call.__doc__ = command.__doc__
        call.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in [*own.values(), *added]}
        return call

    return decorate


def given(context: typer.Context) -> dict[str, Any]:
    """The flags that were given, by their parameters' names."""
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in context.params.items()}
    return tidied({name: value for name, value in values.items() if value is not None and value != []})


def tidied(flags: dict[str, Any]) -> dict[str, Any]:
    targets = flags.get("target_modules")
    if isinstance(targets, str) and targets.lower() != "all-linear" and re.fullmatch(r"[\w.,\s]+", targets):
        flags["target_modules"] = targets.replace(",", " ").split()
    if "lora_alpha" in flags and flags["lora_alpha"].is_integer():
        flags["lora_alpha"] = int(flags["lora_alpha"])  # PEFT's field is an int, and some readers insist.
    return flags


MODEL_HELP = "A folder, or a Hub id, which may go on with a subfolder."
ADAPTER_HELP = "An adapter's folder or Hub id, or one of a run's checkpoints."
DATA_HELP = "A file, a folder, a pattern, or a data set's Hub id. Repeat it for several."

Model = Annotated[str, option(MODEL_HELP)]
ModelOfAdapter = Annotated[str | None, option(f"{MODEL_HELP} Default: the base that --adapter records.")]
Revision = Annotated[str | None, option("The model's branch, tag or commit on the Hub.")]
Adapter = Annotated[str | None, option(ADAPTER_HELP)]
Devices = Annotated[int | None, option("How many devices to use; on a CPU they are virtual. Default: all.")]
Json = Annotated[bool, option("Write JSON.", "--json")]

Data = Annotated[list[str], option(DATA_HELP)]
EvalData = Annotated[list[str] | None, option("Validation data, read as --data is.")]
BatchSize = Annotated[int | None, option("Examples in one update, over all devices. Default: 8.")]

AddTokens = Annotated[
    list[str] | None, option("Make this text one new token, and train its row. Repeatable.", "--add-token")
]
Metrics = Annotated[
    list[str] | None,
    option("Generate answers and measure exact_match, stop_rate or FILE.py:FUNCTION. Repeatable.", "--metric"),
]
AnswerLength = Annotated[int | None, option("The most tokens in an answer for --metric. Default: twice the longest.")]
AnswerTemperature = Annotated[float | None, option("The temperature of answers for --metric. Default: 0.")]
AnswerCount = Annotated[int | None, option("How many examples --metric answers. Default: all.")]

Objective = Annotated[str | None, option("sft (default), dpo, reward, kto, classify, grpo or distill.")]

RANK = 16

# Groups of flags, by the names of the settings that they give.
MODEL = {
    "revision": Revision,
    "dtype": flag(
        str, "float32, bfloat16 or float16. Default: float32 on a CPU, else bfloat16, or float16 on a GPU without it."
    ),
    "quantize": flag(str, "Hold the layers' weights as nf4 or int8, or none. Default: as --adapter records."),
    "shard": switch("Divide the model's weights among the devices.", "shard"),
    "deterministic": switch("The same bits each time on a GPU (default), or more speed.", "deterministic"),
}
TEMPLATE = {
    "chat_template": flag(str, "A .jinja file, a model's folder or 'plain', in place of the model's own."),
    "chat_template_kwargs": flag(
        str, """Variables for the chat template, such as '{"enable_thinking": false}'.""", metavar="JSON"
    ),
    "max_image_tokens": flag(int, "The most tokens that one image becomes. Default: as the adapter or the model says."),
}
READING = {
    "columns": flag(
        list[str], "Your name for a field, such as question=Q. Repeatable.", "--column", metavar="FIELD=NAME"
    ),
    "system": flag(str, "A system prompt for each conversation that has none."),
    "chat": switch("Put prompt strings through the chat template.", "chat"),
    "keep_reasoning": switch(
        "Keep reasoning that the template leaves out. Default: yes, except for reward and classify.", "keep-reasoning"
    ),
    "encoding": flag(str, "For text that is not UTF-8, UTF-16, UTF-32 or Windows-1252."),
    "text_as": flag(
        str, "Read .txt and .md files as lines, as documents (one a file) or as a table. Default: by content."
    ),
}
DATA = {
    "max_length": flag(int, "The most tokens in a sequence. Default: 2048."),
    "overlong": flag(str, "For a longer example: truncate (default), drop, error, or split into several."),
    "labels": flag(str, "Which tokens count: answers (default), last or all."),
    "skip_bad": switch("Count and leave out bad records.", "skip-bad"),
    **READING,
}
SPLITS = {
    "split": flag(str, "The data set's split, or a slice such as 'train[:1000]'. Default, for training: train."),
    "subset": flag(str, "The data set's subset."),
    "data_revision": flag(str, "The data set's branch, tag or commit on the Hub."),
}
EVAL_SPLITS = {
    "eval_split": flag(str, "The split to validate on: of --eval-data if that is given, or else of --data."),
    "eval_subset": flag(str, "The subset that it belongs to. Default, without --eval-data: --subset."),
}
TOOLS = {
    "tools": flag(list[str], "A function that the model may call. Repeatable.", "--tool", metavar="FILE.py:FUNCTION"),
    "environment": flag(str, "A class whose methods are tools, or that answers as the user.", metavar="FILE.py:CLASS"),
    "max_turns": flag(int, "The most turns that the model takes in an answer. Default: no limit."),
    "tool_timeout": flag(float, "Seconds until a call becomes an error that the model reads. Default: 60."),
    "tool_threads": flag(int, "How many plain functions may run at once. Default: one, on the main thread."),
}
GENERATION = {
    "chat": switch(
        "Answer a prompt as a user's turn, or continue it. Default: as trained, or else chat, given a template.", "chat"
    ),
    "system": flag(str, "A system prompt. Default: as trained."),
    "max_new_tokens": flag(int, "Default: 128."),
    "temperature": flag(float, "Default: 0, which is greedy."),
    "top_k": flag(int, "Draw from this many of the likeliest tokens."),
    "top_p": flag(float, "Draw from the likeliest tokens with this much probability."),
    "min_p": flag(float, "Draw from tokens at least this share as likely as the likeliest."),
    "repetition_penalty": flag(float, "Above 1, tokens seen so far are less likely. Default: 1."),
    "stop_tokens": flag(list[str], "A token that ends an answer, in place of the model's. Repeatable.", "--stop-token"),
    "stop_strings": flag(list[str], "Text that ends an answer. Repeatable.", "--stop"),
    "tools": flag(str, "A JSON list of tools' schemas, or a file of one. They are only described.", metavar="FILE"),
    **{"functions" if name == "tools" else name: kind for name, kind in TOOLS.items()},
    "seed": flag(int, "Default: 0."),
}
REWARDS = {
    "reward": flag(
        list[str],
        "FILE.py:FUNCTION, exact_match, last_number, math, a reward model or adapter, or a value function. Repeatable.",
        "--reward",
    ),
    "reward_weights": flag(str, "A weight for each --reward, such as 1,0.5. Default: 1 each."),
}
TEACHER = {
    "teacher": flag(str, "distill: a model with the student's tokens, or an adapter for its base.", metavar="MODEL"),
    "teacher_quantize": flag(str, "distill: hold the teacher's layers as nf4 or int8."),
    "teacher_shard": switch("distill: divide the teacher among the devices. Default: as --shard.", "teacher-shard"),
}
OBJECTIVE = {
    "objective": Objective,
    "loss": flag(
        str, "For DPO: sigmoid (default), ipo, hinge, simpo or orpo. For GRPO: dapo (default), grpo or dr_grpo."
    ),
    "beta": flag(
        float,
        "DPO's or KTO's beta (0.1, or 2 for simpo), or the weight of GRPO's KL term (0). For distill, from 0, the "
        "forward KL, to 1 (default), the reverse.",
    ),
    "gamma": flag(float, "SimPO's target margin. Default: 0.5."),
    "router_aux_loss_coef": flag(float, "The weight of the experts' load-balancing loss. Default: usually 0."),
    "center": flag(float, "How strongly a reward model's scores are pulled to 0. Default: 0."),
    "desirable_weight": flag(float, "KTO's weight for good answers. Default: 1."),
    "undesirable_weight": flag(float, "KTO's weight for bad answers. Default: 1."),
    "classes": flag(list[str], "Each class, in order. Default: those of the data.", "--class"),
    **REWARDS,
    "generations": flag(int, "GRPO: answers to each prompt. Default: 8."),
    "top_k": flag(int, "GRPO, distill: sample from this many of the likeliest tokens."),
    "top_p": flag(float, "GRPO, distill: sample from the likeliest tokens with this much probability."),
    "epsilon_low": flag(float, "GRPO: clip the ratio at 1 minus this. Default: 0.2."),
    "epsilon_high": flag(float, "GRPO: clip the ratio at 1 plus this. Default: the same."),
    "ratio": flag(str, "GRPO: a ratio for each token (default) or sequence."),
    "scale_rewards": flag(str, "GRPO: by the deviation of the group (default), batch or none."),
    "leave_one_out": switch("GRPO: compare each reward with the others' mean.", "leave-one-out"),
    "sampled_at_once": flag(int, "GRPO, distill: answers that a device samples at a time. Default: automatic."),
    "iterations": flag(int, "GRPO: updates on each batch of answers. Default: 1."),
    "mask_truncated": switch("GRPO: learn nothing from answers that were cut off.", "mask-truncated"),
    **TOOLS,
    **TEACHER,
    "on_policy": flag(float, "distill: the share of examples that the student answers. Default: 1.", metavar="SHARE"),
}
ROLLOUTS = {  # `eval` has these two for its metrics as well.
    "max_new_tokens": flag(int, "GRPO, distill: the most tokens in an answer. Default: 256."),
    "temperature": flag(float, "GRPO, distill: the temperature of sampling. Default: 1."),
}
LORA = {
    "r": flag(int, f"The adapter's rank. Default: {RANK}.", "--rank"),
    "lora_alpha": flag(float, "Default: twice the rank.", "--alpha"),
    "target_modules": flag(
        str,
        "Names such as q_proj,v_proj, a regular expression, or all-linear. Default: all linear layers, with the "
        "rank divided among a token's experts.",
        "--targets",
    ),
    "target_parameters": flag(
        list[str], "Experts or a router to adapt, such as experts.down_proj. Repeatable.", "--target-parameter"
    ),
    "adapt_vision": flag(str, "projector, or all for the vision tower too. Default: both stay frozen."),
    "lora_dropout": flag(float, "Dropout on the adapter's input. Default: 0.", "--dropout"),
    "use_dora": switch("Train a magnitude too (DoRA).", "dora"),
    "use_rslora": switch("Scale by alpha / sqrt(rank).", "rslora"),
}
ROWS = {
    "remat": flag(
        str,
        "What the backward pass recomputes: none, matmuls, full, or offload, which is full with each layer's "
        "input kept in the host's memory.",
    ),
    "row_length": flag(int, "Tokens in a packed row. Default: automatic."),
    "rows_per_device": flag(int, "Rows in a micro-batch. Default: automatic."),
    "reproducible": switch("The same bits on any number of devices.", "reproducible"),
}
JOB = {
    "distributed": flag(bool, "Join the job that the environment describes.", "--distributed"),
    "coordinator": flag(str, "Where process 0 listens.", metavar="HOST:PORT"),
    "processes": flag(int, "How many processes the job has."),
    "process_id": flag(int, "This process's number, from 0."),
    "timeout": flag(int, "Seconds until a silent peer ends the job. Default: 60."),
}
SHARDED_ONLY = {"devices": flag(int, "How many devices --shard uses. Default: all."), **JOB}
RUN = {
    "model": flag(str, f"{MODEL_HELP} Required, unless --adapter records it."),
    "data": flag(list[str], f"{DATA_HELP} Required."),
    "weights": flag(str, "Each --data's share of the examples, such as 3,1. Default: by size."),
    "out": flag(str, "The folder for adapter/, checkpoints/ and metrics.jsonl. Required."),
    "config": flag(str, "A YAML file with flags as keys, or a run's folder, for every flag that is left out."),
    "adapter": flag(str, "An adapter to start from, in place of a new one."),
    "branch_from": flag(
        str, "A run or a checkpoint to go on from in a new --out, with its settings and optimiser state."
    ),
    "add_tokens": AddTokens,
    "train_tokens": switch("Default: train an end token that the base never learnt.", "train-tokens"),
    # How long and how fast.
    "steps": flag(int, "How many updates to make, in place of --epochs."),
    "epochs": flag(float, "Passes over the data. Default: 1."),
    "batch_size": BatchSize,
    "learning_rate": flag(float, "The learning rate. Default: 2e-4, or 2e-5 for DPO and KTO.", "--lr"),
    "schedule": flag(str, "constant (default), cosine or linear."),
    "warmup": flag(float, "A number of steps or, below 1, a share of the run. Default: 0."),
    "weight_decay": flag(float, "AdamW's weight decay. Default: 0."),
    "max_grad_norm": flag(float, "Clip the gradient to this norm. Default: 1."),
    "lr_ratio": flag(float, "LoRA+: how many times faster B learns. Default: 1."),
    "seed": flag(int, "For the new adapter, the data's order and dropout. Default: 0."),
    "shuffle": switch("Default: shuffle each epoch.", "shuffle"),
    # Validation and what is kept.
    "eval_data": EvalData,
    "eval_sets": flag(
        list[str], "A validation set with a loss of its own. Repeatable.", "--eval-set", metavar="NAME=PATH"
    ),
    "eval_fraction": flag(float, "Hold out this share of --data for validation."),
    "eval_every": flag(int, "Steps between evaluations. Default: each epoch."),
    "patience": flag(int, "Stop after this many evaluations with no improvement."),
    "metrics": Metrics,
    "best_metric": flag(str, "The metric that chooses the adapter to keep and drives --patience. Default: the loss."),
    "greater_is_better": flag(
        bool,
        "Which way --best-metric is better. Needed for a metric of your own.",
        "--greater-is-better/--less-is-better",
    ),
    "eval_max_new_tokens": AnswerLength,
    "eval_temperature": AnswerTemperature,
    "eval_samples": AnswerCount,
    "save_every": flag(int, "Steps between checkpoints. Default: every five minutes."),
    "keep": flag(int, "How many checkpoints to keep. Default: 3."),
    "report_to": flag(list[str], "wandb, mlflow, trackio, tensorboard or none (default). Repeatable."),
    "project": flag(str, "The trackers' project or experiment. Default: jaxlora."),
    "run_name": flag(str, "The run's name in the trackers. Default: that of --out."),
    "tensorboard": switch("The same as --report-to tensorboard.", "tensorboard"),
    "progress": switch("Default: show a bar.", "progress"),
    "devices": Devices,
    "hang_timeout": flag(
        float, "Seconds until a device, peer or reward that hangs ends the run. Default: 1800; none on a lone CPU."
    ),
    "all_reduce": flag(str, "How gradients are summed: xla (default) or ring."),
}
PUBLISHING = {
    "push_to_hub": flag(str, "Upload the result to this repository of the Hub.", metavar="OWNER/NAME"),
    "public": switch("Let that repository be public. Default: it is private.", "public"),
}
SHIPPING = {
    "gguf": flag(str, "End by merging into OUT/model.gguf, in f16, bf16, q8_0 or f32.", metavar="TYPE"),
    **PUBLISHING,
}
# All the flags of `train`. They are the keys of its YAML files, and a run records each one that is not in UNRECORDED.
TRAIN = RUN | OBJECTIVE | ROLLOUTS | LORA | DATA | SPLITS | EVAL_SPLITS | TEMPLATE | MODEL | ROWS | JOB | SHIPPING
UNRECORDED = ("config", "branch_from", "train_tokens", "data_revision", *PUBLISHING, *JOB)
