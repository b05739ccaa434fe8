"""`jaxlora generate` and `merge`."""

import json
import logging
import sys
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading
from jaxlora.cli.flags import option
from jaxlora.display import printable
from jaxlora.errors import InputError, check_choice

_GENERATION_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "stop_tokens", "seed")

logger = logging.getLogger("jaxlora")


@f.taking(f.TEMPLATE, f.MODEL, f.SHARDED_ONLY)
def generate(
    context: typer.Context,
    model: f.Model,
    prompts: Annotated[list[str] | None, option("Repeatable. Default: standard input, as one.", "--prompt")] = None,
    adapter: f.Adapter = None,
    chat: Annotated[
        bool | None,
        option(
            "Answer the prompt as a user's turn, or continue it. Default: chat, given a template.", "--chat/--no-chat"
        ),
    ] = None,
    system: Annotated[str | None, option("A system prompt.")] = None,
    max_new_tokens: Annotated[int | None, option("Default: 128.")] = None,
    temperature: Annotated[float | None, option("Default: 0, which is greedy.")] = None,
    top_k: Annotated[int | None, option("Draw from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, option("Draw from the likeliest tokens with this much probability.")] = None,
    stop_tokens: Annotated[
        list[str] | None, option("A token that ends an answer, in place of the model's. Repeatable.", "--stop-token")
    ] = None,
    seed: Annotated[int | None, option("Default: 0.")] = None,
    reward: Annotated[str | None, option("A reward adapter: draw several answers and keep the best.")] = None,
    n: Annotated[int | None, option("How many answers --reward picks from. Default: 4.", "--best-of")] = None,
    as_json: f.Json = False,
) -> None:
    """Answer or continue prompts, with or without an adapter."""
    flags = f.given(context)
    if n is not None and reward is None:
        raise InputError("--best-of needs --reward, the adapter that picks the best answer.")
    if system is not None and chat is False:
        raise InputError("--system needs a chat; leave out --no-chat.")
    loading.start_shards(flags)
    texts = prompts or [_standard_input()]
    tokenizer = loading.tokenizer(flags, required=True)
    inputs: list[Any] = texts
    if chat or system is not None or (chat is None and tokenizer.has_chat_template):
        opening = [] if system is None else [{"role": "system", "content": system}]
        inputs = [[*opening, {"role": "user", "content": text}] for text in texts]
    base = loading.model(flags)
    options = loading.chosen(flags, (*_GENERATION_FLAGS, "n")) | {"adapter": loading.adapter(flags, base)}

    if reward is not None:
        best = jl.best_of_n(base, tokenizer, inputs, reward=loading.adapter(flags, base, "reward"), **options)
        answers = [{"completion": each.text, "score": each.score} for each in best]
    elif as_json or len(inputs) > 1:
        answers = [{"completion": text} for text in jl.generate(base, tokenizer, inputs, **options)]
    else:
        for piece in jl.stream(base, tokenizer, inputs[0], **options):
            print(printable(piece), end="", flush=True)
        print()
        return
    if as_json:
        print("\n".join(json.dumps({"prompt": text} | answer) for text, answer in zip(texts, answers, strict=True)))
    else:
        print("\n\n".join(printable(answer["completion"]) for answer in answers))


def _standard_input() -> str:
    try:
        text = "" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.read()
    except UnicodeError as error:
        raise InputError(f"Standard input is not text in this terminal's encoding: {error}.") from error
    if not text.strip():
        raise InputError("There is no prompt. Give --prompt TEXT, or pipe one in.")
    return text.removeprefix("\ufeff").rstrip("\r\n")


@f.taking({"shard": f.Shard}, f.SHARDED_ONLY)
def merge(
    context: typer.Context,
    model: f.Model,
    adapter: Annotated[str, option("A PEFT adapter's folder or Hub id.")],
    out: Annotated[str, option("The folder to write.")],
    dtype: Annotated[str, option("float32 (default), bfloat16 or float16.")] = "float32",
    revision: f.Revision = None,
) -> None:
    """Fold an adapter into its base. It writes a folder that transformers loads."""
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    if not out:
        raise InputError("--out is empty; give the path of a folder.")
    import jax

    from jaxlora.models.saving import save_merged

    flags = f.given(context)
    loading.start_shards(flags)
    # In float32 whatever is to be saved, so that weights are rounded once. Unless it is sharded, the host has the room.
    with jax.default_device(None if flags.get("shard") else "cpu"):
        base = loading.model(flags | {"dtype": "float32"})
        save_merged(base, loading.adapter(flags, base), out, dtype=dtype)
    logger.info("The merged model is in %s.", out)
