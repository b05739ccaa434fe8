"""A GRPO step with three tool turns in each of 8 answers to 2 prompts, against TRL.

Both sides run unchanged, with Qwen 2.5's chat template and the same tool. For them to do the same work, the model's
embedding and head are rewritten so that every turn is a valid call of 16 tokens, whose argument is drawn at random. Its
layers are the real ones. The fourth turn is the last. The first step, in which both compile, is left out.
"""

import dataclasses
import importlib.util
import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench import grpo
from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import generated, ours, peers
from bench.lm import work as shared

TOOL_TURNS, MOST_TOKENS, CHOICES = 3, 192, 8
_LOUD, _SURE = 2.0**20, 25.0  # An embedding that the layers hardly change, and the logit of a token that may follow it.


def look_up(key: str) -> str:
    """Find an entry in the archive.

    Args:
        key: The words to look for.
    """
    return "The archive has it on the third shelf."


def prepare(job: Job) -> dict:
    if (trl := importlib.util.find_spec("trl")) is None:
        raise Skip("the chat template comes from trl, which is not installed")
    updates, rng = job.updates or (1 if job.quick else 2), np.random.default_rng(0)
    work = shared.create(job, updates=updates + 1, batch_size=grpo.PROMPTS)
    template = Path(str(trl.origin)).with_name("chat_templates") / "qwen2_5.jinja"
    _write_caller(Path(work.model), job.inputs / "caller", template, words=1 if job.quick else 13)
    work = dataclasses.replace(work, model=str(job.inputs / "caller")).save()
    questions = [generated.words(30, rng) for _ in range(grpo.PROMPTS * work.updates)]
    shared.write_records(work.data, [{"prompt": [{"role": "user", "content": text}]} for text in questions])
    return {"timed steps": updates} | shared.describe(job, work)


def _write_caller(source: Path, folder: Path, template: Path, words: int) -> None:
    """Each token of a turn is one of the `stages`, and only a token of the next stage can follow it."""
    import tokenizers
    from safetensors.flax import load_file
    from safetensors.numpy import save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.jinja", "onnx", "runs"))
    shutil.copy(template, folder / "chat_template.jinja")
    opening, closing = '<tool_call>\n{"name": "look_up", "arguments": {"key": "', '"}}\n</tool_call>'
    stages = [[opening], *([f"w{place}_{n}," for n in range(CHOICES)] for place in range(words)), [closing]]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([text for stage in stages for text in stage])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("added_tokens_decoder", None)  # transformers would take that list in place of the tokenizer's own.
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = [[tokenizer.token_to_id(text) for text in stage] for stage in [*stages, ["<|im_end|>"]]]
    ids.insert(0, tokenizer.encode("assistant\n", add_special_tokens=False).ids[-1:])

    tensors = {k: np.asarray(x) for path in source.glob("model*.safetensors") for k, x in load_file(path).items()}
    old = tensors["model.embed_tokens.weight"]
    table = np.resize(old, (max(len(old), -(-tokenizer.get_vocab_size() // 64) * 64), old.shape[1]))
    head = np.zeros_like(table)
    for feature, (stage, following) in enumerate(itertools.pairwise(ids)):
        table[stage] = _LOUD * np.eye(table.shape[1])[feature]
        head[following, feature] = _SURE / table.shape[1] ** 0.5
    tensors |= {"model.embed_tokens.weight": table, "lm_head.weight": head, "model.norm.weight": np.ones_like(old[0])}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": len(table), "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))


def with_jaxlora(job: Job) -> dict:
    import jaxlora as jl

    work, reward, ends = shared.load(job), grpo.Tally(), []
    data = jl.load_data(shared.read_records(work.data), jl.load_tokenizer(work.model), objective="grpo")
    sizes = {"generations": grpo.GENERATIONS, "max_new_tokens": _most_tokens(job), "max_turns": TOOL_TURNS + 1}
    objective: Any = jl.objectives.GRPO(reward=reward, tools=[look_up], **sizes)
    note = [lambda _: ends.append(time.perf_counter())]
    history = jl.train(*ours.load(work), data, ours.config(work), objective=objective, callbacks=note).history
    if any(each["tools/call_frequency"] != TOOL_TURNS or each["tools/failure_frequency"] for each in history):
        raise RuntimeError("The model did not make three good calls in every answer.")
    return reward.figures(ends) | {"sampling s": float(np.mean([each["sampling_seconds"] for each in history[1:]]))}


def with_trl(job: Job, **settings: Any) -> dict:
    limits = {"max_completion_length": _most_tokens(job), "max_tool_calling_iterations": TOOL_TURNS}
    return grpo.with_trl(job, name="", tools=[look_up], changes=limits, **settings)


def _most_tokens(job: Job) -> int:
    return 2 * MOST_TOKENS if job.quick else MOST_TOKENS  # The tiny model's tokens are shorter.


def _peer(name: str, default: bool = False, **changes: Any) -> Contestant:
    settings = {"micro_batch": 2, "keep_memory": True, "onednn": True} | changes
    return peers.contestant(f"trl-{name}", with_trl, default=default, **settings)


BENCHMARK = Benchmark(
    metric="steps/s",
    prepare=prepare,
    agree={"tokens": 0.0},
    default=False,
    contestants=[
        Contestant("jaxlora", with_jaxlora),
        _peer("fastest", default=True),
        _peer("try-compiled", compile="layers"),
        _peer("try-mkl", onednn=False),
        *(_peer(f"try-batch{size}", micro_batch=size) for size in (1, 4, 8)),
    ],
    targets=[Target("jaxlora", "trl-*", at_least=3)],
)
