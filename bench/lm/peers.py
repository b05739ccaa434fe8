"""transformers, PEFT and TRL on the benchmarks' work.

Four settings recur. `compile` is "layers" (torch.compile on each layer) or "model". `keep_memory` and
`huge_pages` tune glibc's allocator through the environment. `onednn` chooses the library for float32 products.
"""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from bench.harness import Contestant, Job
from bench.lm import work as shared
from bench.lm.work import Work

PEFT = ("torch", "transformers", "peft")
# glibc keeps freed memory instead of handing it back, which saves page faults and raises the peak.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# The opposite: every large block goes back at once, which is slower and lowers the peak.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
# glibc asks for huge pages, where Linux gives them only on request.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def contestant(
    name: str, run: Callable, /, *, case: str = "", default: bool = True, repeats: int | None = None, **settings: Any
) -> Contestant:
    env = {None: {}, True: KEEP_MEMORY, False: RETURN_MEMORY}[settings.pop("keep_memory", None)]
    env = env | (HUGE_PAGES if settings.pop("huge_pages", False) else {})
    needs = (*PEFT, "trl") if name.startswith("trl") else PEFT
    return Contestant(name, run, settings, needs=needs, env=env, case=case, default=default, repeats=repeats)


def candidates(prefix: str, run: Callable, fastest: Mapping[str, Any], **changes: Mapping) -> list[Contestant]:
    """Settings to try on other hardware, each one change away from the fastest found. They run only with --only."""
    changes |= {
        "uncompiled": {"compile": None},
        "compile-layers": {"compile": "layers"},
        "compile-model": {"compile": "model"},
        "eager": {"attention": "eager"},
        "sdpa": {"attention": "sdpa"},
        "onednn": {"onednn": True},
        "mkl": {"onednn": False},
        "huge-pages": {"huge_pages": True},
        "stock-allocator": {"keep_memory": None},
    }
    base = {"compile": None, "attention": "sdpa", "onednn": False, "keep_memory": None, **fastest}
    return [
        contestant(f"{prefix}-try-{name}", run, default=False, **{**fastest, **change})
        for name, change in changes.items()
        if any(base.get(key) != value for key, value in change.items())
    ]


def micro_batches(*sizes: int) -> dict[str, dict[str, int]]:
    return {f"batch{size}": {"micro_batch": size} for size in sizes}


def set_up(*, onednn: bool) -> str:
    """Choose the library for float32 products on the CPU, and return the device to use.

    torch uses MKL by default, which can be slow on AMD processors. Allowing bf16 sends the products to oneDNN instead,
    which still computes them in float32 on most processors. Where it does round them, the work would no longer be the
    same, so the default is put back.
    """
    import torch

    sys.modules.setdefault("bitsandbytes", None)  # No peer uses it, and PEFT would spend seconds on importing it.
    if torch.cuda.is_available():
        return "cuda"
    if onednn:
        matmul = torch.backends.mkldnn.matmul
        default, matmul.fp32_precision = matmul.fp32_precision, "bf16"
        left, right = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
        if (left @ right - left.double() @ right.double()).abs().max() > 1e-3:
            print("oneDNN rounds float32 products on this processor, so it is not used.")
            matmul.fp32_precision = default
    return "cpu"


def wait(tensor: Any) -> Any:
    import torch

    if tensor.is_cuda:
        torch.cuda.synchronize()
    return tensor


def load_base(work: Work, device: str, attention: str = "sdpa") -> Any:
    import torch
    import transformers

    if (device == "cuda") != (work.dtype == "bfloat16"):
        raise RuntimeError("Only one of JAX and torch sees a GPU. Install the CUDA builds of both, or of neither.")
    options = {"dtype": getattr(torch, work.dtype), "device_map": device, "attn_implementation": attention}
    if work.objective == "reward":
        return transformers.AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(work.model, **options)


def load_adapted(work: Work, device: str, *, attention: str = "sdpa", trainable: bool = False) -> Any:
    import peft

    base = load_base(work, device, attention)
    return peft.PeftModel.from_pretrained(base, str(work.adapter), is_trainable=trainable)


def compile_model(model: Any, scope: str | None, *, dynamic: bool) -> None:
    """The layers share one compilation, which takes a small part of the time that the whole model's does."""
    import torch._dynamo

    # Past the default of 8 variants (with and without a mask, gradients or the adapter), a layer would run uncompiled.
    torch._dynamo.config.recompile_limit = 64
    if scope == "model":
        model.compile(dynamic=dynamic)
    elif scope == "layers":
        for module in model.modules():
            if type(module).__name__.endswith(("DecoderLayer", "EncoderLayer")):
                module.compile(dynamic=dynamic)


class Clock:
    """A clock that stands still while torch compiles, so that a late recompilation does not count as training."""

    def __init__(self) -> None:
        import torch._dynamo

        self.compiling = self._since = 0.0
        torch._dynamo.on_compile_start(self._stop)
        torch._dynamo.on_compile_end(self._resume)

    def now(self) -> float:
        return time.perf_counter() - self.compiling

    def _stop(self, _: object) -> None:
        self._since = time.perf_counter()

    def _resume(self, _: object) -> None:
        self.compiling += time.perf_counter() - self._since


def time_training(job: Job, work: Work, warm_up: Callable[[], None], train: Callable[[], list[float]]) -> dict:
    """Time `train`, which returns its losses. The warm-up is the benchmark's idea, so no figure includes it."""
    clock = Clock()
    before = clock.now()
    warm_up()
    job.steady()
    ready = {"start-up s": job.steady_since - job.started}
    start = clock.now()
    losses = train()
    seconds, whole = clock.now() - start, time.time() - job.started - (start - before)
    return work.trained(seconds=seconds, compiling=clock.compiling, whole=whole, losses=losses) | ready


def peft_loop(
    job: Job,
    *,
    name: str = "",
    micro_batch: int | None = None,
    slots: int | None = None,
    onednn: bool = False,
    compile: str | None = None,
    attention: str = "sdpa",
) -> dict[str, Any]:
    """A bare training loop, with no trainer's overhead. `micro_batch` and `slots` bound a micro-batch."""
    import torch

    work = shared.load(job, name)
    device = set_up(onednn=onednn)
    model = load_adapted(work, device, attention=attention, trainable=True).train()
    records, size = shared.read_records(work.data), work.batch_size
    groups = [_by_length(records[n : n + size], micro_batch or size, slots) for n in range(0, len(records), size)]
    updates = [[torch.tensor(_padded(group), device=device) for group in update] for update in groups]
    compile_model(model, compile, dynamic=len({batch.shape for update in updates for batch in update}) > 1)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=shared.LEARNING_RATE, weight_decay=0, fused=True)

    def backward(batch: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=work.dtype == "bfloat16"):
            loss = model(batch[0], labels=batch[1], num_items_in_batch=labels, use_cache=False).loss
        loss.backward()
        return loss.detach()

    counts = [sum((batch[1, :, 1:] >= 0).sum() for batch in update) for update in updates]

    def warm_up() -> None:
        wait(backward(updates[0][0], counts[0]))
        optimizer.zero_grad()

    def train() -> list[float]:
        losses = []
        for update, labels in zip(updates, counts, strict=True):
            losses.append(sum(backward(batch, labels) for batch in update))
            torch.nn.utils.clip_grad_norm_(weights, shared.MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).tolist()

    return time_training(job, work, warm_up, train)


def _by_length(records: list[dict[str, Any]], most: int, slots: int | None) -> list[list[dict[str, Any]]]:
    """Micro-batches of examples whose lengths are alike, which pads the least."""
    groups: list[list[dict[str, Any]]] = []
    for record in sorted(records, key=lambda record: -len(record["input_ids"])):
        if (
            not groups
            or len(groups[-1]) == most
            or (slots and (len(groups[-1]) + 1) * len(groups[-1][0]["input_ids"]) > slots)
        ):
            groups.append([])
        groups[-1].append(record)
    return groups


def _padded(group: list[dict[str, Any]]) -> list[list[list[int]]]:
    """Token ids and labels. Padding on the right needs no mask, which keeps the fastest attention kernel."""
    length = -(-len(group[0]["input_ids"]) // 8) * 8
    return [
        [record.get(name, record["input_ids"]) + [filler] * (length - len(record["input_ids"])) for record in group]
        for name, filler in (("input_ids", 0), ("labels", -100))
    ]


def trl(job: Job, *, name: str = "", **settings: Any) -> dict[str, Any]:
    from accelerate.utils import send_to_device

    work = shared.load(job, name)
    trainer = trl_trainer(job, work, **settings)

    def warm_up() -> None:
        examples = trainer.train_dataset.take(min(2, trainer.args.per_device_train_batch_size))
        batch = send_to_device(trainer.data_collator(list(examples)), trainer.args.device)
        with trainer.accelerator.autocast():
            loss = trainer.compute_loss(trainer.model.train(), batch)
        loss.backward()
        wait(loss)
        trainer.model.zero_grad()

    figures = time_training(job, work, warm_up, lambda: trl_train(trainer))
    return figures | {"tokens": [sum(map(_real_tokens, trainer.train_dataset))]}


def trl_trainer(
    job: Job,
    work: Work,
    *,
    micro_batch: int | None = None,
    onednn: bool = False,
    compile: str | None = None,
    attention: str = "sdpa",
    **options: Any,
) -> Any:
    """`options` go to TRL's config. What the comparison does not fix keeps TRL's default."""
    import datasets
    import peft
    import transformers
    import trl

    device = set_up(onednn=onednn)
    kind = {"sft": "SFT", "dpo": "DPO", "reward": "Reward"}[work.objective]
    micro_batch = min(micro_batch or work.batch_size, work.batch_size)
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(job.scratch / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.batch_size // micro_batch,
        max_steps=work.updates,
        train_sampling_strategy="sequential",
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=shared.MAX_GRAD_NORM,
        bf16=work.dtype == "bfloat16",
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"max_length": work.max_length} | ({"beta": shared.DPO_BETA} if kind == "DPO" else {}) | options,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=load_base(work, device, attention),
        args=config,
        train_dataset=datasets.Dataset.from_list(shared.read_records(work.data)),
        processing_class=transformers.AutoTokenizer.from_pretrained(work.model),
        peft_config=peft.LoraConfig.from_pretrained(str(work.adapter)),
    )
    peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights(str(work.adapter), device=device))
    compile_model(trainer.model, compile, dynamic=True)
    return trainer


def trl_train(trainer: Any) -> list[float]:
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def _real_tokens(example: Mapping[str, list[int]]) -> int:
    """As TRL tokenised the example. A pair's prompt counts for both answers."""
    if "input_ids" in example:
        return len(example["input_ids"])
    return 2 * len(example.get("prompt_ids", ())) + len(example["chosen_ids"]) + len(example["rejected_ids"])
