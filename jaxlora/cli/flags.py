"""The flags that several commands take. A flag that is left out is None, so that the library's default holds."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def taking(*groups: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add groups of flags to a command, after its own. It finds their values with `given`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters

        def call(**values: Any) -> None:
            command(**{name: values[name] for name in own})

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for group in groups
            for name, flag in group.items()
        ]
        call.__doc__ = command.__doc__
        call.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in [*own.values(), *added]}
        return call

    return decorate


def given(context: typer.Context) -> dict[str, Any]:
    """The flags that were given, by their parameters' names."""
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in context.params.items()}
    flags: dict[str, Any] = {name: value for name, value in values.items() if value is not None and value != []}
    targets = flags.get("target_modules", "all-linear")
    if targets.lower() != "all-linear" and re.fullmatch(r"[\w.,\s]+", targets):
        flags["target_modules"] = targets.replace(",", " ").split()
    if "lora_alpha" in flags and flags["lora_alpha"].is_integer():
        flags["lora_alpha"] = int(flags["lora_alpha"])  # PEFT's field is an int, and some readers insist.
    return flags


MODEL_HELP = "A Hub id or a folder."
ADAPTER_HELP = "An adapter's folder or Hub id, or one of a run's checkpoints."
DATA_HELP = "A file, a folder or a pattern. Repeat it for several."

Model = Annotated[str, option(MODEL_HELP)]
ModelOfAdapter = Annotated[str | None, option(f"{MODEL_HELP} Default: the base that --adapter records.")]
Revision = Annotated[str | None, option("The model's branch, tag or commit on the Hub.")]
Dtype = Annotated[
    str | None,
    option("float32, bfloat16 or float16. Default: float32 on a CPU, else bfloat16, or float16 on a GPU without it."),
]
Quantize = Annotated[
    str | None, option("Hold the layers' weights as nf4 or int8, or none. Default: as --adapter records.")
]
Shard = Annotated[bool | None, option("Divide the model's weights among the devices.", "--shard/--no-shard")]
Deterministic = Annotated[
    bool | None,
    option("The same bits each time on a GPU (default), or more speed.", "--deterministic/--no-deterministic"),
]
Adapter = Annotated[str | None, option(ADAPTER_HELP)]
Devices = Annotated[int | None, option("How many devices to use; on a CPU they are virtual. Default: all.")]
Json = Annotated[bool, option("Write JSON.", "--json")]

Data = Annotated[list[str], option(DATA_HELP)]
EvalData = Annotated[list[str] | None, option("Validation data, read as --data is.")]
MaxLength = Annotated[int | None, option("The most tokens in a sequence. Default: 2048.")]
Overlong = Annotated[
    str | None, option("For a longer example: truncate (default), drop, error, or split into several.")
]
Labels = Annotated[str | None, option("Which tokens count: answers (default), last or all.")]
Columns = Annotated[
    list[str] | None, option("Your name for a field, such as question=Q. Repeatable.", "--column", metavar="FIELD=NAME")
]
System = Annotated[str | None, option("A system prompt for each conversation that has none.")]
Chat = Annotated[bool | None, option("Put prompt strings through the chat template.", "--chat/--no-chat")]
ChatTemplate = Annotated[str | None, option("A .jinja file, a model's folder or 'plain', in place of the model's own.")]
ChatTemplateKwargs = Annotated[
    str | None, option("""Variables for the chat template, such as '{"enable_thinking": false}'.""", metavar="JSON")
]
KeepReasoning = Annotated[
    bool | None,
    option(
        "Keep reasoning that the template leaves out. Default: yes, except for reward and classify.",
        "--keep-reasoning/--no-keep-reasoning",
    ),
]
TextAs = Annotated[
    str | None,
    option("Read .txt and .md files as lines, as documents (one a file) or as a table. Default: by content."),
]
SkipBad = Annotated[bool | None, option("Count and leave out bad records.", "--skip-bad/--no-skip-bad")]
Encoding = Annotated[str | None, option("For text that is not UTF-8, UTF-16, UTF-32 or Windows-1252.")]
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

Objective = Annotated[str | None, option("sft (default), dpo, reward, kto, classify or grpo.")]
Loss = Annotated[
    str | None,
    option("For DPO: sigmoid (default), ipo, hinge, simpo or orpo. For GRPO: dapo (default), grpo or dr_grpo."),
]
Beta = Annotated[
    float | None, option("DPO's or KTO's beta (0.1, or 2 for simpo), or the weight of GRPO's KL term (0).")
]
Rewards = Annotated[
    list[str] | None,
    option(
        "FILE.py:FUNCTION, exact_match, last_number, math, a reward adapter or a value function. Repeatable.",
        "--reward",
    ),
]
RewardWeights = Annotated[str | None, option("A weight for each --reward, such as 1,0.5. Default: 1 each.")]
Gamma = Annotated[float | None, option("SimPO's target margin. Default: 0.5.")]
Center = Annotated[float | None, option("How strongly a reward model's scores are pulled to 0. Default: 0.")]

RANK = 16

# Groups of flags, by the names of the settings that they give.
MODEL = {"revision": Revision, "dtype": Dtype, "quantize": Quantize, "shard": Shard, "deterministic": Deterministic}
TEMPLATE = {"chat_template": ChatTemplate, "chat_template_kwargs": ChatTemplateKwargs}
READING = {
    "columns": Columns,
    "system": System,
    "chat": Chat,
    "keep_reasoning": KeepReasoning,
    "encoding": Encoding,
    "text_as": TextAs,
}
DATA = {"max_length": MaxLength, "overlong": Overlong, "labels": Labels, "skip_bad": SkipBad, **READING}
GENERATION = {
    "chat": Annotated[
        bool | None,
        option(
            "Answer a prompt as a user's turn, or continue it. Default: as trained, or else chat, given a template.",
            "--chat/--no-chat",
        ),
    ],
    "system": Annotated[str | None, option("A system prompt. Default: as trained.")],
    "max_new_tokens": Annotated[int | None, option("Default: 128.")],
    "temperature": Annotated[float | None, option("Default: 0, which is greedy.")],
    "top_k": Annotated[int | None, option("Draw from this many of the likeliest tokens.")],
    "top_p": Annotated[float | None, option("Draw from the likeliest tokens with this much probability.")],
    "min_p": Annotated[float | None, option("Draw from tokens at least this share as likely as the likeliest.")],
    "repetition_penalty": Annotated[float | None, option("Above 1, tokens seen so far are less likely. Default: 1.")],
    "stop_tokens": Annotated[
        list[str] | None, option("A token that ends an answer, in place of the model's. Repeatable.", "--stop-token")
    ],
    "stop_strings": Annotated[list[str] | None, option("Text that ends an answer. Repeatable.", "--stop")],
    "tools": Annotated[str | None, option("A JSON list of tools' schemas, or a file of one.", metavar="FILE")],
    "seed": Annotated[int | None, option("Default: 0.")],
}
REWARDS = {"reward": Rewards, "reward_weights": RewardWeights}
OBJECTIVE = {
    "objective": Objective,
    "loss": Loss,
    "beta": Beta,
    "gamma": Gamma,
    "center": Center,
    "desirable_weight": Annotated[float | None, option("KTO's weight for good answers. Default: 1.")],
    "undesirable_weight": Annotated[float | None, option("KTO's weight for bad answers. Default: 1.")],
    "classes": Annotated[list[str] | None, option("Each class, in order. Default: those of the data.", "--class")],
    **REWARDS,
    "generations": Annotated[int | None, option("GRPO: answers to each prompt. Default: 8.")],
    "top_k": Annotated[int | None, option("GRPO: sample from this many of the likeliest tokens.")],
    "top_p": Annotated[float | None, option("GRPO: sample from the likeliest tokens with this much probability.")],
    "epsilon_low": Annotated[float | None, option("GRPO: clip the ratio at 1 minus this. Default: 0.2.")],
    "epsilon_high": Annotated[float | None, option("GRPO: clip the ratio at 1 plus this. Default: the same.")],
    "ratio": Annotated[str | None, option("GRPO: a ratio for each token (default) or sequence.")],
    "scale_rewards": Annotated[str | None, option("GRPO: by the deviation of the group (default), batch or none.")],
    "leave_one_out": Annotated[
        bool | None, option("GRPO: compare each reward with the others' mean.", "--leave-one-out/--no-leave-one-out")
    ],
    "sampled_at_once": Annotated[
        int | None, option("GRPO: answers that a device samples at a time. Default: automatic.")
    ],
    "iterations": Annotated[int | None, option("GRPO: updates on each batch of answers. Default: 1.")],
    "mask_truncated": Annotated[
        bool | None,
        option("GRPO: learn nothing from answers that were cut off.", "--mask-truncated/--no-mask-truncated"),
    ],
}
ROLLOUTS = {  # `eval` has these two for its metrics as well.
    "max_new_tokens": Annotated[int | None, option("GRPO: the most tokens in an answer. Default: 256.")],
    "temperature": Annotated[float | None, option("GRPO: the temperature of sampling. Default: 1.")],
}
LORA = {
    "r": Annotated[int | None, option(f"The adapter's rank. Default: {RANK}.", "--rank")],
    "lora_alpha": Annotated[float | None, option("Default: twice the rank.", "--alpha")],
    "target_modules": Annotated[
        str | None,
        option(
            "Names such as q_proj,v_proj, a regular expression, or all-linear. Default: all linear layers, with the "
            "rank divided among a token's experts.",
            "--targets",
        ),
    ],
    "target_parameters": Annotated[
        list[str] | None,
        option("Experts or a router to adapt, such as experts.down_proj. Repeatable.", "--target-parameter"),
    ],
    "lora_dropout": Annotated[float | None, option("Dropout on the adapter's input. Default: 0.", "--dropout")],
    "use_dora": Annotated[bool | None, option("Train a magnitude too (DoRA).", "--dora/--no-dora")],
    "use_rslora": Annotated[bool | None, option("Scale by alpha / sqrt(rank).", "--rslora/--no-rslora")],
}
ROWS = {
    "remat": Annotated[
        str | None,
        option(
            "What the backward pass recomputes: none, matmuls, full, or offload, which is full with each layer's "
            "input kept in the host's memory."
        ),
    ],
    "row_length": Annotated[int | None, option("Tokens in a packed row. Default: automatic.")],
    "rows_per_device": Annotated[int | None, option("Rows in a micro-batch. Default: automatic.")],
    "reproducible": Annotated[
        bool | None, option("The same bits on any number of devices.", "--reproducible/--no-reproducible")
    ],
}
JOB = {
    "distributed": Annotated[bool | None, option("Join the job that the environment describes.", "--distributed")],
    "coordinator": Annotated[str | None, option("Where process 0 listens.", metavar="HOST:PORT")],
    "processes": Annotated[int | None, option("How many processes the job has.")],
    "process_id": Annotated[int | None, option("This process's number, from 0.")],
    "timeout": Annotated[int | None, option("Seconds until a silent peer ends the job. Default: 60.")],
}
SHARDED_ONLY = {"devices": Annotated[int | None, option("How many devices --shard uses. Default: all.")], **JOB}
