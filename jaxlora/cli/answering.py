"""`jaxlora generate` and `chat`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading, output
from jaxlora.cli.flags import option
from jaxlora.cli.loading import Flags
from jaxlora.display import printable
from jaxlora.errors import InputError, logger

_CALLING = ("functions", "environment")
_FOR_A_FILE = {
    "data": f.flag(list[str], f"Answer each record, and write it with its answer as a JSON line. {f.DATA_HELP}"),
    "out": output.Out,
    "batch_size": f.flag(int, "How many records are answered at once. Default: 16."),
    **{name: f.READING[name] for name in ("columns", "encoding", "text_as")},
    **f.SPLITS,
}
_CHAT_COMMANDS = "/image FILE adds an image to your next line, /clear starts again, and /exit or Ctrl-D leaves."


@f.taking(f.GENERATION, _FOR_A_FILE, f.REWARDS, f.TEMPLATE, f.MODEL, f.SHARDED_ONLY)
def generate(
    context: typer.Context,
    model: f.ModelOfAdapter = None,
    prompts: Annotated[list[str] | None, option("Repeatable. Default: standard input, as one.", "--prompt")] = None,
    images: Annotated[list[str] | None, option("A file to show with each prompt. Repeatable.", "--image")] = None,
    adapter: f.Adapter = None,
    references: Annotated[
        list[str] | None, option("The right answer to each --prompt, for a --reward that needs one.", "--answer")
    ] = None,
    n: Annotated[int | None, option("How many answers --reward picks from. Default: 4.", "--best-of")] = None,
    as_json: f.Json = False,
) -> None:
    """Answer or continue prompts, with or without an adapter."""
    flags = f.given(context)
    if "data" in flags:
        if prompts or images or references or loading.chosen(flags, ("n", *f.REWARDS)):
            raise InputError("--data brings its own prompts and images, and goes with no --reward. Leave those out.")
        return _answer_file(flags)
    if loading.chosen(flags, _FOR_A_FILE):
        raise InputError("--out, --batch-size and the flags for reading records need --data.")
    if "reward" not in flags and (n is not None or references or "reward_weights" in flags):
        raise InputError("--best-of needs --reward, which picks the best answer. So do --answer and --reward-weights.")
    if "reward" in flags and loading.chosen(flags, _CALLING):
        raise InputError("--reward picks among answers of one turn. To score tools' use, give eval --objective grpo.")
    flags, tokenizer = _started(flags)
    texts = prompts or [_standard_input()]
    inputs: list[Any] = (
        [[*_opening(flags), _turn("user", text)] for text in texts] if _is_chat(flags, tokenizer) else texts
    )
    if images:
        inputs = [{"text" if isinstance(each, str) else "messages": each, "images": images} for each in inputs]
        tokenizer.encode_prompt(inputs[0])  # A bad file is refused before the model is loaded.
    options, base = _options(flags), loading.model(flags)
    options["adapter"] = loading.adapter(flags, base, reader=tokenizer)

    if "reward" in flags:
        fields = {"answer": references} if references else None
        found = jl.best_of_n(base, tokenizer, inputs, reward=loading.rewards(flags), fields=fields, **options)
    elif as_json or len(inputs) > 1:
        found = jl.generate(base, tokenizer, inputs, details=True, **options)
    else:
        _show(jl.stream(base, tokenizer, inputs[0], **options), [])
        return
    if as_json:
        for text, answer in zip(texts, found, strict=True):
            line = {"prompt": text} | ({"reasoning": answer.reasoning} if answer.reasoning else {})
            line |= {"completion": answer.text, "finish_reason": answer.finish_reason}
            line |= {"messages": answer.messages} if getattr(answer, "messages", None) else {}
            print(json.dumps(line | ({"score": answer.score} if "reward" in flags else {})))
        return
    print("\n\n".join(printable(answer.text) for answer in found))
    if cut := sum(answer.finish_reason == "length" for answer in found):
        logger.warning("%d of the %d answers did not stop, and were cut at --max-new-tokens.", cut, len(found))


def _answer_file(flags: Flags) -> None:
    from jaxlora.inference.record_prompts import read_prompts

    output.check_free(flags.get("out"))
    flags, tokenizer = _started(flags)
    reading = {name: value for name, value in loading.data_options(flags).items() if value}
    data = read_prompts(loading.source(flags), tokenizer, None, **reading | {"chat": _is_chat(flags, tokenizer)})
    options, base = _options(flags) | loading.chosen(flags, ["batch_size"]), loading.model(flags)
    adapter = loading.adapter(flags, base, reader=tokenizer)
    output.write_lines(jl.generate_records(base, tokenizer, data, adapter=adapter, **options), flags.get("out"))


@f.taking(f.GENERATION, f.TEMPLATE, f.MODEL, {"devices": f.SHARDED_ONLY["devices"]})
def chat(
    context: typer.Context,
    model: f.ModelOfAdapter = None,
    adapter: f.Adapter = None,
    images: Annotated[list[str] | None, option("A file to show with your first line. Repeatable.", "--image")] = None,
) -> None:
    """Talk with a model, a line at a time. /clear starts again, and Ctrl-C cuts an answer short."""
    flags, tokenizer = _started(f.given(context))
    shown = [_image(tokenizer, each) for each in images or ()]
    options, base = _options(flags), loading.model(flags)
    options["adapter"] = loading.adapter(flags, base, reader=tokenizer)
    if not (has_turns := _is_chat(flags, tokenizer)):
        logger.info("Prompts do not go through a chat template, so each line is continued by itself.")
    if sys.stdin is not None and sys.stdin.isatty():
        logger.info(_CHAT_COMMANDS)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and a history.
    messages, seed, count = _opening(flags), options.pop("seed", 0), 0
    while (line := _next_line()) not in (None, "/exit"):
        if line == "/clear":
            messages, shown = _opening(flags), []
        elif line.split()[:1] == ["/image"]:
            try:
                shown.append(_image(tokenizer, line.removeprefix("/image").strip().strip("\"'")))
            except InputError as error:
                logger.error("%s", error)
        elif line:
            plain = {"text": line, "images": [each["image"] for each in shown]} if shown else line
            messages.append(_turn("user", [*shown, {"type": "text", "text": line}] if shown else line))
            shown = []
            # The same seed at every turn would draw the same words again.
            options["seed"], count = (seed + count) % 2**32 if count else seed, count + 1
            pieces: list[str] = []
            stream = None
            try:
                _show(stream := jl.stream(base, tokenizer, messages if has_turns else plain, **options), pieces)
            except KeyboardInterrupt:
                print()
            messages += _answered(getattr(stream, "messages", None) or [])
            messages.append(_turn("assistant", "".join(pieces)))


def _answered(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls and their results, and the answers and their replies. A template cannot write a malformed call."""
    kept, starts = [], [number for number, each in enumerate(turns) if each["role"] == "assistant"]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=False):
        turn, *replies = turns[start:end]
        if replies and (replies[0]["role"] == "user" or len(replies) == len(turn.get("tool_calls", ()))):
            kept += [turn, *replies]
    return kept


def _started(flags: Flags) -> tuple[dict[str, Any], Any]:
    if flags.get("system") and flags.get("chat") is False:
        raise InputError("--system needs a chat; leave out --no-chat.")
    loading.start_shards(flags)
    flags = loading.with_base(flags)
    return flags, loading.tokenizer(flags, required=True)


def _is_chat(flags: Flags, tokenizer: Any) -> bool:
    """What the flags say, or else how the model was trained, or else whether it has a template."""
    choices = flags.get("chat"), any(map(flags.get, ("system", "tools", *_CALLING))) or None, tokenizer.format.chat
    return next((choice for choice in choices if choice is not None), tokenizer.has_chat_template)


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _image(tokenizer: Any, path: str) -> dict[str, Any]:
    """A part of a message, with an image that has been read and checked."""
    if not path:
        raise InputError("Give the image's file, as in /image chart.png.")
    return {"type": "image", "image": tokenizer.encode_prompt({"image": path}).pictures[0]}


def _opening(flags: Flags) -> list[dict[str, str]]:
    """An empty --system takes away the system prompt that the adapter records, if it records one."""
    has_own = (source := flags.get("source")) and source.format and source.format.system
    return [_turn("system", flags["system"])] if "system" in flags and (flags["system"] or not has_own) else []


def _options(flags: Flags) -> dict[str, Any]:
    options = loading.chosen(flags, [name for name in (*f.GENERATION, "n") if name not in ("chat", "system")])
    if "tools" in options and not options["tools"].lstrip().startswith("["):
        try:
            options["tools"] = Path(options["tools"]).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"--tools must be a JSON list or a UTF-8 file that holds one: {error}.") from error
    if "functions" in options:
        if "tools" in options:
            raise InputError("--tool describes its function to the model by itself. Leave out --tools.")
        options["tools"] = options.pop("functions")
    source: Any = flags.get("source")
    if (recorded := source and source.format) and recorded.stop_token_ids and "stop_tokens" in options:
        logger.warning("--stop-token takes the place of the stop tokens that %s was trained with.", source.path)
    if recorded and recorded.stop_strings and "stop_strings" in options:
        logger.warning("--stop takes the place of %r, which %s was trained with.", recorded.stop_strings, source.path)
    return options


def _show(stream: Any, pieces: list[str]) -> None:
    """Reasoning, calls and results go to standard error, so that standard output holds the answer alone."""
    from jaxlora.inference.episodes import spelt_message  # It imports JAX.

    for kind, piece in stream.with_reasoning():
        if kind == "message":
            piece = "\n" * bool(stream.reasoning) + spelt_message(piece) + "\n"
        if kind == "text":
            if stream.reasoning and not pieces:
                print("\n", file=sys.stderr)
            pieces.append(piece)
        print(printable(piece), end="", flush=True, file=sys.stdout if kind == "text" else sys.stderr)
    print(flush=True)
    if stream.finish_reason == "length":
        logger.warning("The answer did not stop, and was cut at --max-new-tokens.")
    elif stream.finish_reason == "tool_calls":
        logger.warning("The model was still calling tools at --max-turns.")


def _next_line() -> str | None:
    try:
        if sys.stdin is None:
            return None
        return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeError as error:
        raise InputError(f"Standard input is not text in this terminal's encoding: {error}.") from error


def _standard_input() -> str:
    try:
        text = "" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.read()
    except UnicodeError as error:
        raise InputError(f"Standard input is not text in this terminal's encoding: {error}.") from error
    if not text.strip():
        raise InputError("There is no prompt. Give --prompt TEXT, or pipe one in.")
    return text.removeprefix("\ufeff").rstrip("\r\n")
