"""`jaxlora merge` and `export`: the commands that write a model or an adapter for other programs."""

import logging
from pathlib import Path
from typing import Annotated

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading
from jaxlora.cli.flags import option
from jaxlora.errors import InputError, check_choice

Out = Annotated[str, option("The folder to write.")]

logger = logging.getLogger("jaxlora")


@f.taking({"system": f.System, "shard": f.Shard}, f.TEMPLATE, f.SHARDED_ONLY)
def merge(
    context: typer.Context,
    adapter: Annotated[str, option(f.ADAPTER_HELP)],
    out: Out,
    model: f.ModelOfAdapter = None,
    dtype: Annotated[str, option("float32 (default), bfloat16 or float16.")] = "float32",
    revision: f.Revision = None,
) -> None:
    """Fold an adapter into its base. It writes a folder that transformers loads."""
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    _check_out(out)
    import jax

    from jaxlora.inference.tuned import carrying
    from jaxlora.models.saving import save_merged

    flags = f.given(context)
    loading.start_shards(flags)
    flags = loading.with_base(flags)
    tokenizer = loading.tokenizer(flags) if loading.sets_format(flags) else None
    # In float32 whatever is to be saved, so that weights are rounded once. Unless it is sharded, the host has the room.
    with jax.default_device(None if flags.get("shard") else "cpu"):
        base = loading.model(flags | {"dtype": "float32"})
        tuned = loading.adapter(flags, base)
        save_merged(base, carrying(tuned, tokenizer) if tokenizer else tuned, out, dtype=dtype)
    logger.info("The merged model is in %s.", out)


def export(
    context: typer.Context,
    adapter: Annotated[str, option(f.ADAPTER_HELP)],
    out: Out,
    model: f.ModelOfAdapter = None,
    portable: Annotated[
        bool, option("Fold every scale into the tensors, as vLLM and llama.cpp need.", "--portable/--no-portable")
    ] = True,
    revision: f.Revision = None,
) -> None:
    """Write an adapter, or a checkpoint's, with a scale that every reader agrees on."""
    _check_out(out)
    import jax

    flags = loading.with_base(f.given(context))
    if Path(out).expanduser().resolve() in (
        flags["source"].path.resolve(),
        Path(flags["model"]).expanduser().resolve(),
    ):
        raise InputError(f"{out} holds the adapter or its base, which exporting would overwrite. Choose another --out.")
    with jax.default_device("cpu"):
        jl.save_adapter(loading.adapter(flags, loading.model(flags)), out, portable=portable)
    logger.info("The adapter is in %s.", out)


def _check_out(out: str) -> None:
    if not out:
        raise InputError("--out is empty; give the path of a folder.")
