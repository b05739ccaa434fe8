"""`load_data` and `load_inputs`."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlora.data.build import Settings, build
from jaxlora.data.cache import cached
from jaxlora.data.dataset import Dataset
from jaxlora.data.events import REWRITTEN, Log
from jaxlora.data.extras import check_names
from jaxlora.data.read.formats import Records, read_files, read_objects
from jaxlora.data.read.paths import find_files
from jaxlora.data.read.shapes import IMAGE_FIELDS, check_columns
from jaxlora.data.read.splits import Split, open_split
from jaxlora.data.read.values import field_name
from jaxlora.data.text.tasks import HEADER_FIELDS, KINDS
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.errors import InputError, check_choice, check_number, logger
from jaxlora.other_names import naming_ours


@naming_ours
def load_data(
    source: Any,
    tokenizer: Tokenizer | None = None,
    *,
    max_length: int | None = 2048,
    overlong: str = "truncate",
    labels: str = "answers",
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    chat: bool = False,
    skip_bad: bool = False,
    encoding: str | None = None,
    text_as: str | None = None,
    keep_reasoning: bool | None = None,
    cache: bool = True,
    progress: bool = True,
    objective: str | None = None,
    extras: Sequence[str] = (),
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
) -> Dataset:
    """Read and tokenise training data.

    A record's images are in `image`, `image_path`, `image_file` or their plurals, in `file_name` in a metadata.jsonl,
    in the field that `columns={"image": NAME}` names, or in a message's parts. They may be JPEG, PNG, WebP, GIF, BMP,
    TIFF, AVIF, PPM or JPEG 2000. Each is turned by its EXIF tag, put on white where it is transparent, and brought to
    8-bit RGB. A record is bad if an image is missing, broken or too large, if the text marks another number of them, or
    if `max_length` would cut through one. No pixels stay in memory. Images without a file of their own go to a
    temporary file, and a file that changes during a run stops it. Parquet is read a page at a time, and pyarrow writes
    up to 1,024 images in a page unless its `write_batch_size` is lower.

    A field named `source` is a prompt only beside `target`. In a table, a title above the header is skipped, and so is
    a last row of sums, means or counts. A cell of `prompt` and its answers, or `chosen` and `rejected` together, may
    hold messages as JSON or as Python prints them. A `margin` may have a decimal comma. An ambiguous one such as 1,500
    is read as 1.5 where semicolons separate the cells, and is refused elsewhere. A field of numbers that each go with
    one answer only is taken to name classes, and not to mark answers as bad.

    With `overlong="split"`, each later piece starts with any BOS and the last token of the piece before. A preference
    pair cannot be split.

    Pairs whose sides are identical, before or after truncation, are dropped. If the tokenizer merges the end of a
    prompt into one answer's first token, scoring starts where the answers' tokens begin to differ.

    Where a template rewrites earlier turns, each of them is trained in a copy of the conversation that ends there, and
    the shared tokens are computed once. Preference pairs and `labels="all"` get no copies, so only their last answer is
    sure to follow the prompt that generation would give it.

    A message may have these:

    - Parts, as a list in `content`. Each has a `text` or a `value`, and the `type` text, reasoning, thinking,
      tool_call, tool_use or image.
    - Reasoning, as a part, as <think>...</think> at the start of the content, or in a field named `reasoning_content`,
      `reasoning` or `thinking`. The field is renamed to whichever the template reads.
    - Tool calls, as `tool_calls`, `function_call`, a part, or ShareGPT's `function_call` turn, in which reasoning may
      come before the JSON. A call's `arguments`, `parameters`, `args`, `params` or `input` are an object, or JSON text
      however often it was encoded. Arrow pads objects with null keys, so a tool's null properties are removed, and so
      are null arguments that its schema does not list.
    - A mask, which makes it context only: `weight: 0`; `masked: true`; or false or 0 in `train`, `training`,
      `trainable`, `loss`, `loss_weight`, `loss_mask` or `step_loss_mask`. A single part of text or reasoning can have
      one too.

    Reward models, classifiers and `load_inputs` leave out the reasoning that the template does, so that transformers
    gives the same scores. If they should judge the reasoning too, train with a `chat_template` that writes it.
    `keep_reasoning=True` also works, but only jaxlora's `score` then reads inputs in the same way.

    The JSON and CSV files of a data set on the Hub are read as if you had named them, unless its card declares their
    features. In other formats, `datasets` downloads every split of the subset, and offline it has only the commit that
    was read last.

    The cache of a frozen vision tower's results takes at most a quarter of the free disk. When one run's images
    overfill it, the rest go through the tower each time.

    Cached tokens are keyed by the files' paths and contents, the tokenizer and the options, and are checked and
    memory-mapped as they load. A large source in memory moves its tokens to a temporary file.

    Args:
        source: A file, a folder, a pattern, a list of files, a list of records, a DataFrame or a `datasets.Dataset`;
            or a data set's id on the Hub, such as "owner/name".
        tokenizer: From `load_tokenizer`. Records that are already token ids need none.
        max_length: The most tokens in a sequence, or None for no limit.
        overlong: "truncate" cuts the end off a longer example, "drop" leaves it out and "error" refuses it.
            "split" makes it several examples, in which every token is trained exactly once.
        labels: Train on all "answers", on the "last" one only, or on "all" tokens.
        columns: Your name for each field, such as `{"question": "Q", "answer": "A"}`. Dots name a field inside
            another, as in `"reward_model.ground_truth"`.
        system: A system prompt for each conversation that has none. It implies `chat`.
        chat: Put a `prompt` string through the chat template, as a user's turn, instead of continuing it.
        skip_bad: Count and leave out bad records instead of stopping at the first.
        encoding: For text files that are not UTF-8, UTF-16, UTF-32 or Windows-1252.
        text_as: Read each .txt or .md file as "lines", as one of the "documents", or as a "table". By default a
            .txt file is a text a line, unless it starts with JSON or with the names of known columns.
        keep_reasoning: Train on reasoning that the chat template leaves out. By default it is trained, except for
            "reward" and "classify".
        cache: Keep the tokens of large files on disk for the next run.
        progress: Show a progress bar on a terminal when reading takes a while.
        objective: "kto" reads answers with a true or false `label`, "classify" texts with a class as their `label`,
            and "grpo" or "distill" prompts with any other fields. SFT and preference data are known by their fields,
            but "reward" keeps pairs as the chat template writes them, where they would be fitted to generation.
            `train` uses this objective unless it is given another.
        extras: Fields whose numbers your own objective reads from `batch.extras`. One number goes to each of the
            record's sequences. A list has a number for each of its labels, or for each of its tokens.
        split: Of a data set on the Hub, or of a folder laid out like one: the split, or a slice such as "train[:1000]".
            The default is "train", or the only one unless that is held out, as "test" is.
        subset: That data set's subset, which `datasets` calls a config.
        revision: Its branch, tag or commit. "owner/name@revision" says the same.

    Returns:
        A `Dataset` for `train`, `evaluate` or `batches`. Its `counts` say what was truncated, dropped or skipped.

    Example:
        >>> data = jl.load_data("train.jsonl", tokenizer, max_length=1024)
    """
    check_choice("overlong", overlong, ["truncate", "drop", "error", "split"])
    check_choice("labels", labels, ["answers", "last", "all"])
    check_choice("objective", objective, KINDS)
    if (kind := KINDS[objective]) and (overlong == "split" or (kind != "unpaired" and labels != "answers")):
        raise InputError(f"For {objective}, a record is one example. Leave out overlong='split' and labels.")
    source = open_split(source, split, subset, revision)
    features = getattr(source, "features", None) or {} if kind == "classes" else {}
    settings = Settings(
        kind=kind,
        class_names={key: each.names for key, each in features.items() if hasattr(each, "names")},
        ending={"classes": "none", "prompts": "prompt"}.get(kind or "", "eos"),
        for_head=objective == "reward",
        max_length=max_length,
        overlong=overlong,
        labels=None if kind in ("classes", "prompts") else labels,
        columns=check_columns(columns, ["label"] if kind else ()),
        system=system,
        chat=chat,
        skip_bad=skip_bad,
        keep_reasoning=objective not in ("reward", "classify") if keep_reasoning is None else keep_reasoning,
        encoding=encoding,
        text_as=text_as,
        extras=check_names(extras),
    )
    if taken := {"unpaired": {"desirable"}, "classes": {"label"}}.get(kind or "", set()) & {*settings.extras}:
        raise InputError(
            f"For {objective}, batch.extras[{taken.pop()!r}] already holds the label. Leave it out of extras."
        )
    if kind == "prompts" and isinstance(source, list | tuple):
        source = [{"prompt": each} if isinstance(each, str) else each for each in source]
    data = _load(source, tokenizer, settings, cache and kind != "prompts", progress)
    data.made_with = {**data.made_with, "kept_by_default": keep_reasoning is None and data.counts["kept_reasoning"] > 0}
    data.made_with = {**data.made_with, "objective": objective}
    if not len(data):
        remarks = "; ".join(remark.removesuffix(".") for remark in data.origin.warnings())
        advice = " Raise max_length." if any(map(data.counts.get, ("too_long", "no_labels", "cut_pairs"))) else ""
        name = str(source) if isinstance(source, str | os.PathLike | Split) else "The data"
        raise InputError(f"{name} has no example left: {remarks}.{advice}" if remarks else f"{name} holds no records.")
    return data


def load_inputs(
    source: Any,
    tokenizer: Tokenizer | None = None,
    *,
    max_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    chat: bool = False,
    encoding: str | None = None,
    text_as: str | None = None,
    keep_reasoning: bool = False,
    progress: bool = True,
    add_eos: bool = True,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
) -> Dataset:
    """Read texts, conversations or records to score or embed.

    Each is tokenised as an answer with the same content is in preference data.

    A `prompt` string with `chosen` or `completion` is joined to it as it stands. A `prompt` with `response` goes
    through the chat template, and so does any `question`.

    Args:
        source: Anything that `load_data` reads. A list of strings is a list of texts; to name several files, use
            `pathlib.Path`.
        tokenizer, columns, system, chat, encoding, text_as, progress, subset, revision: As for `load_data`.
        split: As for `load_data`, but needed if there are several.
        max_length: The most tokens in a sequence, or None for no limit. A longer one has its end cut off.
        keep_reasoning: Keep reasoning that the chat template leaves out.
        add_eos: End plain text with an EOS, as a reward adapter expects. A classifier expects none.

    Returns:
        A `Dataset` for `score` or `embed`, with one sequence for each input, in order, and none left out.

    Example:
        >>> vectors = jl.embed(model, tokenizer, jl.data.load_inputs("texts.jsonl", tokenizer, max_length=512))
    """
    if isinstance(source, list | tuple):
        source = [{"text": each} if isinstance(each, str) else each for each in source]
    source = open_split(source, split, subset, revision, default=None)
    settings = Settings(
        max_length=max_length,
        overlong="truncate",
        ending="eos" if add_eos else "none",
        labels=None,
        columns=check_columns(columns),
        system=system,
        chat=chat,
        skip_bad=False,
        keep_reasoning=keep_reasoning,
        encoding=encoding,
        text_as=text_as,
    )
    return _load(source, tokenizer, settings, False, progress)


def load_prompts(
    source: Any,
    tokenizer: Tokenizer | None,
    *,
    reads_context: bool,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    chat: bool = False,
    encoding: str | None = None,
    text_as: str | None = None,
    **chosen: Any,
) -> Dataset:
    """The prompt of every record, to be answered. None is cut or left out. `chosen` is for `open_split`."""
    source = list(source) if isinstance(source, Iterator) else source
    if isinstance(source, list | tuple):
        source = [{"prompt": each} if isinstance(each, str) else each for each in source]
    fixed: dict[str, Any] = {"kind": "prompts", "ending": "prompt", "overlong": "error", "labels": None}
    fixed |= {"max_length": None, "skip_bad": False, "keep_reasoning": True, "reads_context": reads_context}
    settings = Settings(
        columns=check_columns(columns), system=system, chat=chat, encoding=encoding, text_as=text_as, **fixed
    )
    return _load(open_split(source, **chosen, default=None), tokenizer, settings, False, True)


def answers_as_inputs(records: list[dict[str, Any]], tokenizer: Tokenizer, *, add_eos: bool = True) -> Dataset:
    """`load_inputs` for a model's own answers, of whose oddities the user need not be warned."""
    unset: dict[str, Any] = dict.fromkeys(("max_length", "labels", "system", "encoding", "text_as"))
    unset["ending"] = "eos" if add_eos else "none"
    settings = Settings(overlong="truncate", columns={}, chat=False, skip_bad=False, keep_reasoning=False, **unset)
    return build(read_objects(records), tokenizer, settings, Log(), progress=False)


def _as_template_writes(
    source: Any, tokenizer: Tokenizer | None, settings: Settings, cache: bool, keep: bool
) -> Dataset:
    return _load(source, tokenizer, dataclasses.replace(settings, keep_reasoning=keep, for_head=True), cache, False)


def _records(
    source: Any, paths: Any, tokenizer: Tokenizer | None, settings: Settings, log: Log, *, every_column: bool
) -> Records:
    options = settings.columns, settings.encoding, settings.text_as
    also = [*HEADER_FIELDS.get(settings.kind or "", ())]
    if tokenizer and tokenizer.reads_images:
        also += [*IMAGE_FIELDS, *["file_name", "file_names"] * any(x.stem == "metadata" for x in paths or ())]
    numbers = [field_name(part) for name in settings.extras for part in (name, name.partition(".")[0])]

    def read(files: list[Path]) -> Records:
        return read_files(files, *options, log, every_column=every_column, also=also, numbers=numbers)

    if isinstance(source, Split):
        return source.placed_records(log, read)
    return read_objects(source) if paths is None else read(paths)


def _load(source: Any, tokenizer: Tokenizer | None, settings: Settings, cache: bool, progress: bool) -> Dataset:
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must come from jaxlora.load_tokenizer; this is a {type(tokenizer).__name__}.")
    if settings.max_length is not None:
        check_number("max_length", settings.max_length, whole=True, least=2 if settings.labels else 1)
    if not isinstance(settings.system, str | None):
        raise InputError(f"system must be text, not a {type(settings.system).__name__}.")
    check_choice("text_as", settings.text_as, [None, "lines", "documents", "table"])
    check_choice("keep_reasoning", settings.keep_reasoning, [False, True])
    listing = Log()  # The cache knows only the files that are read, so what is said of the others is kept apart.
    paths = find_files(source, settings.text_as, listing)

    def make() -> Dataset:
        log = Log()
        records = _records(source, paths, tokenizer, settings, log, every_column=bool(settings.kind))
        try:
            return build(records, tokenizer, settings, log, progress=progress)
        except InputError:
            for note in log.about_files():  # How a file was read may be the cause.
                logger.warning("%s", note)
            raise

    def describe() -> object:
        own = tokenizer and tokenizer.format
        defaults = tokenizer and own and [tokenizer.template_origins, own.chat, own.system, own.model_type, own.classes]
        return [tokenizer and tokenizer.fingerprint, defaults, repr(dataclasses.asdict(settings)), *rows]

    read, rows = (source.files, [str(source)]) if isinstance(source, Split) else (paths, [])
    data = cached(read, describe, make) if cache and read else make()
    data.tokenizer = tokenizer
    if not isinstance(source, Iterator):
        data.read_records = lambda: _records(source, paths, tokenizer, settings, Log(), every_column=True)
    given = source if isinstance(source, list | tuple) else [source]
    data.made_with = vars(settings) | {"paths": paths and [os.path.abspath(os.path.expanduser(x)) for x in given]}
    if isinstance(source, Split):
        data.made_with = {**data.made_with, **source.made_with}
    if any(data.counts[event] for event in REWRITTEN):
        data.read_again = functools.partial(_as_template_writes, source, tokenizer, settings, cache)
    origin, listed = data.origin, listing.origin({})
    data.origin = dataclasses.replace(origin, notes=listed.notes + origin.notes, asides=listed.asides + origin.asides)
    if (unused := origin.unused_fields) and not settings.reads_context:
        logger.info("Read as %s. Fields not used: %s", "; ".join(origin.shapes), ", ".join(unused))
    for remark in data.origin.information():
        logger.info("%s", remark)
    for remark in data.origin.warnings() if len(data) else ():
        logger.warning("%s", remark)
    return data
