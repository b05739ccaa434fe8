"""What other programs make of an adapter's folder, of a merge and of the sampling options."""

import json

import numpy as np
import pytest

import jaxlora as jl

peft = pytest.importorskip("peft")

import torch  # noqa: E402
import transformers  # noqa: E402

from jaxlora.inference.sampling import filtered, sampling  # noqa: E402
from tests.inference.talker import talker  # noqa: E402
from tests.inference.taught import ANSWERS, END, RECORDS, ask, config, taught  # noqa: E402
from tests.parity.reference import load_reference  # noqa: E402
from tests.tiny import trained_adapter  # noqa: E402


def test_peft_answers_and_stops_from_the_folder_alone():
    t = taught()
    model, tokenizer = (
        peft.AutoPeftModelForCausalLM.from_pretrained(t.adapter),
        transformers.AutoTokenizer.from_pretrained(t.adapter),
    )
    settings = transformers.GenerationConfig.from_pretrained(t.adapter, max_new_tokens=9)
    for question, answer in ANSWERS.items():
        inputs = tokenizer.apply_chat_template(ask(question), add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**inputs, generation_config=settings)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(made) == f"{answer}<|im_end|>" and tokenizer.eos_token_id == END


def test_the_saved_template_has_the_trained_defaults_and_the_bases_eos(tmp_path):
    t, system = taught(), "a\\n{{ b }} %} 'é'\r\n\t"
    template = "\n{{ a }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}{{ eos_token }}"
    ours = jl.load_tokenizer(t.base, chat_template=template, chat_template_kwargs={"a": [None, True, {"b": {"c": 1}}]})
    data = jl.load_data(RECORDS, ours, system=system, labels="all")
    jl.train(t.model, t.start, data, config(steps=1, out=tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    for opening, variables in (([], {}), ([{"role": "system", "content": "own"}], {"a": 2})):
        messages = [*(opening or [{"role": "system", "content": system}]), *ask("1")]
        expected = ours.encode_prompt(messages, chat_template_kwargs=variables)
        assert theirs.apply_chat_template([*opening, *ask("1")], **variables)["input_ids"] == expected


@pytest.mark.parametrize("dora", [False, True])
def test_a_portable_adapter_is_right_for_a_reader_that_knows_only_r_and_alpha(tmp_path, dora):
    t, ids = talker(), torch.arange(20)[None]
    patterns = {"rank_pattern": {"q_proj": 7, r"1\.mlp.up_proj": 1}, "alpha_pattern": {"v_proj": 3}}
    adapter = trained_adapter(t.model, use_rslora=True, use_dora=dora, **patterns)
    jl.save_adapter(adapter, tmp_path / "plain")
    jl.save_adapter(adapter, tmp_path / "portable", portable=True)
    file = tmp_path / "portable" / "adapter_config.json"
    known = ("peft_type", "task_type", "r", "lora_alpha", "target_modules", "use_dora")
    file.write_text(json.dumps({name: json.loads(file.read_text())[name] for name in known}))
    expected, found = (load_reference(t.folder, tmp_path / name)(ids).logits.detach() for name in ("plain", "portable"))
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_the_repetition_penalty_is_that_of_transformers():
    t, prompts = talker(), [[5, 9, 9, 200], [17]]
    model, options = load_reference(t.folder), {"max_new_tokens": 40, "repetition_penalty": 1.5}
    expected = [
        model.generate(torch.tensor([ids]), eos_token_id=None, **options)[0, len(ids) :].tolist() for ids in prompts
    ]
    assert (
        jl.generate(t.model, None, prompts, **options)
        == expected
        != jl.generate(t.model, None, prompts, max_new_tokens=40)
    )


@pytest.mark.parametrize(("top_p", "min_p"), [(None, 0.1), (0.9, 0.02), (0.3, 0.02), (None, 1.0)])
def test_min_p_keeps_the_tokens_that_transformers_keeps(top_p, min_p):
    logits = np.random.default_rng(0).normal(0, 2, (4, 200)).astype(np.float32)
    warpers = [transformers.TemperatureLogitsWarper(0.7), *([transformers.TopPLogitsWarper(top_p)] if top_p else [])]
    expected = transformers.LogitsProcessorList([*warpers, transformers.MinPLogitsWarper(min_p)])(
        None, torch.tensor(logits)
    )
    np.testing.assert_array_equal(np.isfinite(filtered(logits, sampling(0.7, None, top_p, min_p))), expected.isfinite())
