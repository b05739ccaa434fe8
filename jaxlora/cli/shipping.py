"""`jaxlora merge` and `export`: the commands that write a model or an adapter for other programs."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading
from jaxlora.cli.flags import option
from jaxlora.errors import InputError, check_choice, logger

Out = Annotated[str, option("The folder to write.")]


@f.taking({"system": f.READING["system"], "shard": f.MODEL["shard"]}, f.TEMPLATE, f.SHARDED_ONLY)
def merge(
    context: typer.Context,
    adapter: Annotated[str, option(f.ADAPTER_HELP)],
    out: Out,
    model: f.ModelOfAdapter = None,
    dtype: Annotated[str, option("float32 (default), bfloat16 or float16.")] = "float32",
    quantize: Annotated[
        str | None, option("Merge into the base as nf4, int8 or none has it. Default: as it was trained.")
    ] = None,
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

    from jaxlora.inference.tuned import carrying

    flags = loading.with_base(f.given(context))
    folder = Path(out).expanduser()
    if folder.resolve() in (flags["source"].path.resolve(), Path(flags["model"]).expanduser().resolve()):
        raise InputError(f"{out} holds the adapter or its base, which exporting would overwrite. Choose another --out.")
    if (folder / "config.json").exists():
        raise InputError(f"{out} holds a model, which loaders would then apply the adapter to. Choose another --out.")
    tokenizer = loading.tokenizer(flags) if flags["source"].tokenizer and flags["source"].format else None
    with jax.default_device("cpu"):
        tuned = loading.adapter(flags, loading.model(flags | {"quantize": "none"}))
        _check_no_other_adapter(folder, tuned)
        jl.save_adapter(carrying(tuned, tokenizer) if tokenizer else tuned, out, portable=portable)
    logger.info("The adapter is in %s.", out)


def _check_no_other_adapter(folder: Path, adapter: Any) -> None:
    """An export can be made again in its folder. Any other adapter there may be the only copy."""
    from jaxlora.lora.peft_files import WEIGHTS_FILE
    from jaxlora.lora.portable import with_one_scale
    from jaxlora.lora.table_files import file_tensors
    from jaxlora.runs.results import PLAIN_WEIGHTS, holds

    if not any((folder / name).exists() for name in (WEIGHTS_FILE, "adapter_model.bin", PLAIN_WEIGHTS)):
        return
    is_of_a_run = folder.resolve().name == "adapter" and (folder.resolve().parent / "metrics.jsonl").exists()
    exports = map(file_tensors, (adapter, with_one_scale(adapter)))
    if is_of_a_run or not any(holds(folder / WEIGHTS_FILE, tensors) for tensors in exports):
        raise InputError(f"{folder} holds another adapter, which exporting would overwrite. Choose another --out.")


def _check_out(out: str) -> None:
    if not out:
        raise InputError("--out is empty; give the path of a folder.")
