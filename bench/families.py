"""Training hybrids and a mixture of experts, each of about 100M active parameters with random weights, beside PEFT."""

import importlib.util

from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import ours, peers
from bench.lm import work as shared
from bench.lm.matmul_rate import jax_rate

_SIZES = {"vocab_size": 32768, "hidden_size": 768, "tie_word_embeddings": True, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
_QUICK = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 4, "intermediate_size": 32}
_DELTA = {"model_type": "qwen3_5_text", "num_hidden_layers": 8, "intermediate_size": 2688}
_DELTA |= {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
_CONVOLUTION = {"model_type": "lfm2", "num_hidden_layers": 9, "intermediate_size": 4096, "full_attn_idxs": [2, 5, 8]}
_EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 12, "moe_intermediate_size": 512}
_EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
# Each case's model, and the modules that are adapted.
CASES = {
    "delta": (_DELTA, "all-linear"),
    "convolution": (_CONVOLUTION, "all-linear"),
    "experts": (_EXPERTS, "all-linear"),
    "frozen-experts": (_EXPERTS, ["q_proj", "k_proj", "v_proj", "o_proj"]),
}


def _write(job: Job, name: str, rate: float) -> int:
    """Have transformers and PEFT write a case's model and adapter. Returns the parameters that a token uses."""
    import jax
    import peft
    import torch
    import transformers

    values, targets = CASES[name]
    config = transformers.AutoConfig.for_model(**_SIZES | values | (_QUICK if job.quick else {}))
    folder, source = job.inputs / name, job.inputs / config.model_type
    torch.manual_seed(0)
    if not source.exists():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    lora = peft.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules=targets, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), lora)
    model.save_pretrained(folder / "adapter")

    share = values.get("num_experts_per_tok", 1) / values.get("num_experts", 1)

    def used(trained: bool) -> int:
        own = ((key, each) for key, each in model.named_parameters() if each.requires_grad == trained)
        return round(sum(each.numel() * (share if ".experts." in key else 1) for key, each in own))

    head = config.vocab_size * config.hidden_size
    sizes = {"layer_weights": used(False) - head, "head_weights": head, "adapter_weights": used(True)}
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    updates = job.updates or (3 if job.quick else 20)
    work = shared.Work(
        folder, str(source), dtype, config.vocab_size, **sizes, matmul_rate=rate, batch_size=8, updates=updates
    )
    shared.with_uneven_tokens(work, 12 if job.quick else 160)
    return used(False)


def prepare(job: Job) -> dict:
    if not importlib.util.find_spec("peft"):
        raise Skip("transformers and PEFT write the models, and are not installed")
    rate = jax_rate(job)
    active = {f"{name} active parameters": f"{_write(job, name, rate) / 1e6:.0f}M" for name in CASES}
    work = shared.load(job, "delta")
    return shared.describe(job, work) | {"model": "random", "data": "random tokens, log-normal lengths"} | active


def _contestants(case: str) -> list[Contestant]:
    def peer(name: str, **settings: object) -> Contestant:
        return peers.contestant(
            f"{case}-peft-{name}", peers.peft_loop, case=case, name=case, keep_memory=True, **settings
        )

    # With experts, a larger micro-batch makes better use of each one, and PEFT adds up their adapters less often.
    sizes = (4, 8) if "experts" in case else (1, 2)
    return [
        Contestant(f"{case}-jaxlora", ours.train_once, {"name": case}, case=case),
        *(peer(f"batch{size}", micro_batch=size, onednn=True) for size in sizes),
        # torch.compile unrolls the delta rule's loops, and had not finished after eight minutes.
        peer("compiled", micro_batch=sizes[0], compile="layers", onednn=True, default=case != "delta"),
        peer("mkl", micro_batch=sizes[0]),
    ]


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    default=False,
    contestants=[each for case in CASES for each in _contestants(case)],
    targets=[
        *(Target(f"{case}-jaxlora", f"{case}-peft-*", at_least=1.5) for case in CASES),
        *(Target(f"{case}-jaxlora", f"{case}-peft-*", "start to finish s", at_most=1) for case in CASES),
    ],
)
