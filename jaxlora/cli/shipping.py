"""`jaxlora merge` and `export`, and the end of `train`: writing a model or an adapter for other programs."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading
from jaxlora.cli.flags import option
from jaxlora.cli.loading import Flags
from jaxlora.errors import InputError, check_choice, logger

Out = Annotated[str, option("The folder to write, or a file whose name ends in .gguf.")]
_GGUF_TYPES = "For a GGUF file: f16 (default), bf16, q8_0 or f32."


@f.taking({"system": f.READING["system"], "shard": f.MODEL["shard"]}, f.TEMPLATE, f.SHARDED_ONLY, f.PUBLISHING)
def merge(
    context: typer.Context,
    adapter: Annotated[str, option(f.ADAPTER_HELP)],
    out: Out,
    model: f.ModelOfAdapter = None,
    dtype: Annotated[str | None, option(f"float32 (default), bfloat16 or float16. {_GGUF_TYPES}")] = None,
    quantize: Annotated[
        str | None, option("Merge into the base as nf4, int8 or none has it. Default: as it was trained.")
    ] = None,
    revision: f.Revision = None,
) -> None:
    """Fold an adapter into its base. It writes a folder that transformers loads, or a GGUF file."""
    flags = f.given(context)
    if not (is_gguf := _check_out(flags)) and dtype not in (None, "float32", "bfloat16", "float16"):
        raise InputError(
            f"--dtype is {dtype!r}; choose float32, bfloat16 or float16. The others need an --out that ends in .gguf."
        )
    import jax

    from jaxlora.inference.tuned import carrying
    from jaxlora.models.saving import save_merged

    loading.start_shards(flags)
    flags = loading.with_base(flags)
    tokenizer = loading.tokenizer(flags) if loading.sets_format(flags) else None
    # In float32 whatever is to be saved, so that weights are rounded once. Unless it is sharded, the host has the room.
    with jax.default_device(None if flags.get("shard") else "cpu"):
        base = loading.model(flags | {"dtype": "float32"})
        tuned = loading.adapter(flags, base)
        tuned = carrying(tuned, tokenizer) if tokenizer else tuned
        if is_gguf:
            jl.save_gguf(base, out, adapter=tuned, dtype=dtype or "f16")
        else:
            save_merged(base, tuned, out, dtype=dtype or "float32")
    logger.info("The merged model is in %s.", out)
    _publish(flags, out)


@f.taking(f.PUBLISHING)
def export(
    context: typer.Context,
    adapter: Annotated[str, option(f.ADAPTER_HELP)],
    out: Out,
    model: f.ModelOfAdapter = None,
    portable: Annotated[
        bool, option("Fold every scale into the tensors, as vLLM and llama.cpp need.", "--portable/--no-portable")
    ] = True,
    dtype: Annotated[str | None, option(_GGUF_TYPES)] = None,
    base_out: Annotated[
        str | None, option("For a GGUF file: write the base too, as it was trained, with the adapter's template.")
    ] = None,
    revision: f.Revision = None,
) -> None:
    """Write an adapter, or a checkpoint's, with a scale that every reader agrees on."""
    flags = f.given(context)
    if not (is_gguf := _check_out(flags)) and (dtype or base_out):
        raise InputError("--dtype and --base-out need an --out that ends in .gguf.")
    import jax

    from jaxlora.inference.tuned import carrying

    flags = loading.with_base(flags)
    folder = Path(out).expanduser()
    if folder.resolve() in (flags["source"].path.resolve(), Path(flags["model"]).expanduser().resolve()):
        raise InputError(f"{out} holds the adapter or its base, which exporting would overwrite. Choose another --out.")
    if (folder / "config.json").exists():
        raise InputError(f"{out} holds a model, which loaders would then apply the adapter to. Choose another --out.")
    has_tokenizer = flags["source"].tokenizer and (flags["source"].format or is_gguf)
    tokenizer = loading.tokenizer(flags) if has_tokenizer else None
    with jax.default_device("cpu"):
        base = loading.model(flags | ({"dtype": "float32"} if base_out else {"quantize": "none"}))
        tuned = loading.adapter(flags, base)
        tuned = carrying(tuned, tokenizer) if tokenizer else tuned
        if is_gguf:
            jl.save_gguf_adapter(base, tuned, out, base=base_out, dtype=dtype or "f16")
        else:
            _check_no_other_adapter(folder, tuned)
            jl.save_adapter(tuned, out, portable=portable)
    logger.info("The adapter is in %s.", out)
    _publish(flags, out)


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


def _check_out(flags: Flags) -> bool:
    """It gives whether --out is a GGUF file."""
    if not flags["out"]:
        raise InputError("--out is empty; give the path of a folder.")
    check_flags(flags)
    if is_gguf := Path(flags["out"]).suffix.lower() == ".gguf":
        from jaxlora.export.gguf_files import checked_path  # It imports JAX.

        checked_path(flags["out"], flags.get("dtype", "f16"))
    return is_gguf


def check_flags(flags: Flags) -> None:
    """Refuse what can be refused before any model or data is read."""
    if "push_to_hub" in flags:
        from jaxlora.export.publishing import check_repository

        check_repository(flags["push_to_hub"])
    elif flags.get("public"):
        raise InputError("--public has no effect without --push-to-hub OWNER/NAME.")
    if "gguf" in flags:
        from jaxlora.export.gguf_files import TYPES, checked_path

        check_choice("--gguf", flags["gguf"].lower(), TYPES)
        checked_path(_gguf_of_run(flags), flags["gguf"])
        if flags.get("objective") in ("reward", "classify"):
            raise InputError(f"--objective {flags['objective']} trains a head, which --gguf cannot hold. Leave it out.")


def check_run(flags: Flags, model: Any, adapter: Any, data: Any) -> None:
    """Refuse a run that could not end as its flags ask."""
    if "gguf" in flags:
        from jaxlora.export.gguf_files import check_merge, source_of

        check_merge(model, adapter, data)
        if (path := _gguf_of_run(flags)).exists() and source_of(path) is None:
            raise InputError(f"jaxlora did not write {path}, which --gguf would overwrite. Move it first.")
    if "push_to_hub" in flags:
        from jaxlora.export.publishing import open_repository

        kind = "gguf" if "gguf" in flags else "adapter"
        _in_first_process(lambda: open_repository(flags["push_to_hub"], kind, public=flags.get("public", False)))


def finish_run(flags: Flags, model: Any, adapter: Any) -> None:
    result = Path(flags["out"]).expanduser() / "adapter"
    if "gguf" in flags:
        result = _gguf_of_run(flags)

        def write() -> None:
            jl.save_gguf(model, result, adapter=adapter, dtype=flags["gguf"], overwrite=True)

        if flags.get("shard"):
            write()
        else:
            _in_first_process(write)
        logger.info("The merged model is in %s.", result)
    _publish(flags, result)


def _gguf_of_run(flags: Flags) -> Path:
    return Path(flags["out"]).expanduser() / "model.gguf"


def _publish(flags: Flags, source: str | Path) -> None:
    if "push_to_hub" in flags:
        _in_first_process(lambda: jl.push_to_hub(source, flags["push_to_hub"], public=flags.get("public", False)))


def _in_first_process(action: Callable[[], object]) -> None:
    """The job's other processes wait for it, and fail if it does."""
    from jaxlora.parallel.group import Group

    with (group := Group.of()).together():
        if group.leads:
            action()
