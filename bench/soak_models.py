"""What the soak's child processes run. Both programs end as any command does, with its messages and exit codes."""

import gc
import itertools
import json
import os
import resource
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Flags = dict[str, Any]
Program = Callable[[Path, Flags], None]

VOCABULARY, WIDTH = 64, 16
LLAMA = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (23, 16), np.int32)
SETTINGS = {"batch_size": 5, "schedule": "cosine", "keep": 3}


def write_inputs(root: Path) -> None:
    import tokenizers

    from jaxlora.models.random_model import write_random_model

    write_random_model(root / "model", LLAMA)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0")
    tokenizers.Tokenizer(words).save(str(root / "model" / "tokenizer.json"))  # So that an export has all its files.
    records = [{"input_ids": row[: 6 + index % 11]} for index, row in enumerate(TOKENS.tolist())]
    (root / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def llama(root: Path, flags: Flags) -> None:
    """`jaxlora train` on a Llama of one layer. Each start spends two seconds tracing it."""
    from jaxlora.cli import main

    flags = flags | SETTINGS | {"model": root / "model", "data": root / "data.jsonl", "lr": 0.01, "row_length": 32}
    flags |= {"rank": 4, "dropout": 0.1, "targets": "v_proj"} | (
        {"eval_fraction": 0.2} if "best_metric" in flags else {}
    )
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    main(["train", "--reproducible", "--no-progress", *given])


def bigram_loss(model: Any, adapter: Any, tokens: Any, key: Any) -> Any:
    """Predict each token from the one before, through a frozen head with a LoRA adapter and dropout."""
    import jax

    from jaxlora.objectives import Loss

    states = jax.nn.one_hot(tokens[:, :-1], VOCABULARY) @ model["embedding"]
    kept = states if key is None else states * jax.random.bernoulli(key, 0.9, states.shape) / 0.9
    logprobs = jax.nn.log_softmax(states @ model["embedding"].T + kept @ adapter["A"] @ adapter["B"])
    return Loss(-(logprobs * jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).sum(), tokens[:, 1:].size)


def bigram(root: Path, flags: Flags) -> None:
    """`jaxlora.train` on a model that is traced in a moment, which makes hundreds of restarts affordable."""
    import jaxlora as jl
    from jaxlora.cli import app, loading

    @app.app.command()
    def soak() -> None:
        loading.start_devices(flags | {"reproducible": True})
        random = np.random.default_rng(0)
        model = {"embedding": random.standard_normal((VOCABULARY, WIDTH), np.float32) / 4}
        adapter = {"A": random.standard_normal((WIDTH, 4), np.float32), "B": np.zeros((4, VOCABULARY), np.float32)}
        settings = SETTINGS | loading.chosen(
            flags, ("out", "steps", "save_every", "devices", "best_metric", "eval_every")
        )
        config = jl.TrainConfig(**settings, learning_rate=0.01, row_length=1, reproducible=True, progress=False)
        held_out = TOKENS[:4, ::-1] if "best_metric" in flags else None
        jl.train(model, adapter, TOKENS, config, objective=bigram_loss, eval_data=held_out)

    app.main(["soak"])


def cut_off_export(fault: str, after: int) -> None:
    """Once the export has put so many files in place, the process is killed, or no file can grow any more."""
    from jaxlora.runs.results import Results

    export, replace, limits = Results.export, os.replace, resource.getrlimit(resource.RLIMIT_FSIZE)
    placed = itertools.count(1)

    def strike() -> None:
        if fault == "kill":
            signal.raise_signal(signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))

    def counted(*paths: Any) -> None:
        replace(*paths)
        if next(placed) == after:
            strike()

    def faulty(*arguments: Any) -> None:
        if not after:
            strike()
        try:
            with mock.patch.object(os, "replace", counted):
                export(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)  # The log is a file too.

    mock.patch.object(Results, "export", faulty).start()


def child(program: Program, root: Path, log: Path, flags: Flags) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(2, 1)
    gc.disable()  # A collection would touch, and so copy, all the memory that is shared with the server.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # gRPC would send even loopback traffic to a proxy.
    # A job of two processes compiles at every start, and for a model this small unoptimised code is quick enough.
    os.environ |= {"XLA_FLAGS": "--xla_backend_optimization_level=0", "JAXLORA_CACHE": str(root / "cache")}
    import jax
    from tqdm import tqdm

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(root / "cache" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    tqdm.set_lock(threading.RLock())  # A kill would leak the semaphore in its own lock.
    if fault := flags.pop("export_fault", None):
        cut_off_export(*fault)
    program(root, flags)
