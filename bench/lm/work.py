"""The model, the starting adapter and the examples that every contestant of a benchmark is given."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Job
from bench.lm import generated
from bench.lm.matmul_rate import jax_rate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA = 16, 32
LEARNING_RATE, MAX_GRAD_NORM, DPO_BETA = 1e-4, 1.0, 0.1
# bf16 keeps 8 bits, so two correct programs differ by far more than in float32.
AGREE = {"loss": 1e-3, "bf16 loss": 3e-2, "tokens": 0.0}


@dataclasses.dataclass(frozen=True)
class Work:
    """Files in one folder, and the numbers that describe them. Updates take the examples in order."""

    folder: Path
    model: str  # A folder.
    dtype: str  # Of the base weights and the products. Adapters are float32.
    vocabulary: int
    layer_weights: int  # In the adapted matrices.
    head_weights: int
    adapter_weights: int
    matmul_rate: float  # The machine's, in FLOP/s.
    objective: str = "sft"
    batch_size: int = 1
    updates: int = 1
    max_length: int = 1024
    tokens: int = 0  # In all the examples. A pair's prompt counts for both answers.
    labels: int = 0

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def data(self) -> Path:
        return self.folder / "data.jsonl"

    def save(self) -> "Work":
        fields = dataclasses.asdict(self)
        del fields["folder"]
        (self.folder / "work.json").write_text(json.dumps(fields))
        return self

    def with_records(self, records: Sequence[dict[str, Any]], *, tokens: int, labels: int) -> "Work":
        write_records(self.data, records)
        return dataclasses.replace(self, tokens=tokens, labels=labels).save()

    def losses(self, values: Sequence[float]) -> dict[str, list[float]]:
        """`values` under the key of AGREE that suits the dtype."""
        return {"loss" if self.dtype == "float32" else "bf16 loss": [float(value) for value in values]}

    def trained(self, *, seconds: float, compiling: float, whole: float, losses: Sequence[float]) -> dict[str, Any]:
        """The figures of a training run. `whole` is from the start of the process, compiling included."""
        passes = 3 if self.objective == "dpo" else 2
        speed = self.throughput(tokens=self.tokens, labels=self.labels, seconds=seconds, passes=passes)
        return speed | {"compile s": compiling, "start to finish s": whole} | self.losses(losses)

    def throughput(self, *, tokens: int, labels: int, seconds: float, passes: int = 2) -> dict[str, float]:
        """Real tokens a second, and the matrix products they stand for as a share of the machine's rate.

        A pass over the frozen weights (forward, backward or reference) costs 2 FLOP a weight. Attention and
        recomputation are not counted. A shared prefix counts for every example, so the share can pass 100%.
        """
        frozen = tokens * self.layer_weights + labels * self.head_weights
        flop = 2 * passes * frozen + (2 if passes == 1 else 6) * tokens * self.adapter_weights
        return {"tokens/s": tokens / seconds, "matmul %": 100 * flop / seconds / self.matmul_rate}


def load(job: Job, name: str = "") -> Work:
    folder = job.inputs / name
    return Work(folder, **json.loads((folder / "work.json").read_text()))


def create(job: Job, name: str = "", *, model: str | None = None, trained: bool = False, **fields: Any) -> Work:
    """Fetch or generate the model, and write a starting adapter, which with `trained` has an effect."""
    import jax

    folder = job.inputs / name
    folder.mkdir(exist_ok=True)
    source = _model_folder(model or model_name(job), job.inputs)
    config = json.loads((source / "config.json").read_text())
    matrices = _layer_matrices(source)
    head = config["hidden_size"] if fields.get("objective") == "reward" else None
    _write_adapter(folder / "adapter", matrices, trained=trained, head=head)
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return Work(
        folder,
        model=str(source),
        dtype=dtype,
        vocabulary=config["vocab_size"],
        layer_weights=sum(map(math.prod, matrices.values())),
        head_weights=0 if head else config["vocab_size"] * config["hidden_size"],
        adapter_weights=RANK * sum(map(sum, matrices.values())),
        matmul_rate=jax_rate(job),
        **fields,
    ).save()


def describe(job: Job, work: Work) -> dict[str, Any]:
    sizes = {"updates": f"{work.updates} of {work.batch_size} examples", "tokens": work.tokens, "labels": work.labels}
    return {
        "model": model_name(job),
        "dtype": work.dtype,
        "adapter": f"rank {RANK} on all linear layers",
        "matmul GFLOP/s": round(work.matmul_rate / 1e9),
    } | (sizes if work.tokens else {})


def model_name(job: Job) -> str:
    return job.model or ("random-tiny" if job.quick else DEFAULT_MODEL)


def random_tokens(work: Work, rows: int, length: int) -> np.ndarray:
    """[rows, length] token ids, the same at every call. No two rows start alike, so there is no prefix to share."""
    tokens = np.random.default_rng(0).integers(3, work.vocabulary, (rows, length))
    tokens[:, 0] = 3 + np.arange(rows)
    return tokens


def with_random_tokens(work: Work, length: int) -> Work:
    """Give `work` examples of one length in which every token but the first is a label."""
    rows = random_tokens(work, work.updates * work.batch_size, length)
    records = [{"input_ids": row} for row in rows.tolist()]
    return work.with_records(records, tokens=rows.size, labels=rows.size - len(rows))


def with_uneven_tokens(work: Work, median: int) -> Work:
    """Give `work` examples of log-normal length, up to six times `median`. The first third of each is a prompt."""
    count = work.updates * work.batch_size
    lengths = np.clip(median * np.random.default_rng(0).lognormal(0, 0.6, count), 4, 6 * median).astype(int)
    rows = [row[:length].tolist() for row, length in zip(random_tokens(work, count, 6 * median), lengths, strict=True)]
    records = [{"input_ids": row, "labels": [-100] * (len(row) // 3) + row[len(row) // 3 :]} for row in rows]
    return work.with_records(records, tokens=int(lengths.sum()), labels=int((lengths - lengths // 3).sum()))


def read_records(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def _model_folder(name: str, inputs: Path) -> Path:
    if name in generated.SHAPES:
        if not (inputs / name).exists():
            generated.write_model(name, inputs / name)
        return inputs / name
    if Path(name).is_dir():
        return Path(name).resolve()
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "model*.safetensors*", "*token*.json", "*.jinja"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def _layer_matrices(model: Path) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of every linear layer but the head, by module path."""
    from safetensors import safe_open

    shapes = {}
    for path in sorted(model.glob("model*.safetensors")):
        with safe_open(path, framework="numpy") as reader:
            keys = [key for key in reader.keys() if key.endswith("_proj.weight")]  # noqa: SIM118
            shapes |= {key.removesuffix(".weight"): tuple(reader.get_slice(key).get_shape()) for key in keys}
    return shapes


def _write_adapter(folder: Path, matrices: dict[str, tuple[int, int]], *, trained: bool, head: int | None) -> None:
    """Write PEFT's files, which both sides load. `head` is the width of a reward head, if one is wanted."""
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    tensors = {}
    for path, (outputs, inputs) in matrices.items():
        tensors[f"{path}.lora_A.weight"] = rng.uniform(-1, 1, (RANK, inputs)) / math.sqrt(inputs)
        tensors[f"{path}.lora_B.weight"] = rng.normal(0, 0.005 if trained else 0, (outputs, RANK))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA, "lora_dropout": 0.0}
    config["target_modules"] = sorted({path.rpartition(".")[2] for path in matrices})
    if head:
        tensors["score.weight"] = rng.normal(0, 0.02, (1, head))
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    folder.mkdir()
    tensors = {f"base_model.model.{key}": value.astype(np.float32) for key, value in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config))
