"""`model.freeze`, `model.added_tokens` and `model.eos_token`."""

import json

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from rlhf_trainer import UsageError
from tests.support import plain
from tests.support.models import EOS, VOCABULARY

SFT = {"algorithm": "sft", "steps": 1}


@pytest.mark.parametrize("layout", [{"dp": 2, "tp": 2}, {"dp": 2, "backend": "deepspeed", "zero_stage": 3}])
def test_frozen_parameters_stay_and_the_rest_learn_as_before(lab, layout):
    settings = SFT | {"model.name": lab.model("qwen3_moe")}
    run = lab.run(settings | {"model.freeze": ["*.mlp.gate.*", "model.embed_tokens.*", "lm_head.weight"]}, **layout)
    (first, final), (_, unfrozen) = run.weights()["actor"], lab.run(settings).weights()["actor"]
    frozen = {name for name in first if first[name].equal(final[name])}
    assert frozen == {
        *(f"model.layers.{n}.mlp.gate.weight" for n in (0, 1)),
        "model.embed_tokens.weight",
        "lm_head.weight",
    }
    for name in first.keys() - frozen:
        torch.testing.assert_close(final[name], unfrozen[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.freeze": ["mlp"]}, r"no parameter matches 'mlp'.*model\.layers\.\*\.mlp\.up_proj\.weight"),
        ({"model.freeze": ["*"]}, "nothing to train"),
        ({"model.eos_token": "<end>"}, r"no token '<end>'.*model\.added_tokens"),
        ({"model.added_tokens": ["<end>"], "model.lora": {}}, r"model\.added_tokens.*model\.lora"),
    ],
)
def test_what_cannot_work_is_refused(lab, settings, message):
    with pytest.raises(UsageError, match=message):
        lab.run(SFT | settings)


@pytest.mark.parametrize("arch", ["llama", "qwen3"], ids=["tied", "untied"])
def test_added_tokens_train_like_rows_that_start_at_the_mean(lab, tmp_path, arch):
    added = ["<think>", "<end>"]
    model, tokenizer = plain.language_model(lab.model(arch)), AutoTokenizer.from_pretrained(lab.model(arch))
    tokenizer.add_special_tokens({"extra_special_tokens": added[:1]})
    tokenizer.add_special_tokens({"eos_token": added[1]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[VOCABULARY:] = layer.weight.data[:VOCABULARY].mean(0)
    for part in (model.float(), tokenizer):
        part.save_pretrained(tmp_path / "by_hand")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "<think>Yo"}) + "\n")

    settings = SFT | {"data.train": str(tmp_path / "rows.jsonl"), "steps": 2}
    by_hand = lab.run(settings | {"model.name": str(tmp_path / "by_hand")})
    settings |= {"model.name": lab.model(arch), "model.added_tokens": added, "model.eos_token": "<end>"}
    final = lab.run(settings, dp=2, tp=2).folder / "final"
    ours, theirs = (plain.language_model(folder).state_dict() for folder in (final, by_hand.folder / "final"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert AutoTokenizer.from_pretrained(final).encode("<think><end>")[1:] == [VOCABULARY, VOCABULARY + 1]
    assert {EOS, VOCABULARY + 1} <= set(GenerationConfig.from_pretrained(final).eos_token_id)


def test_the_critic_and_the_reference_grow_too_and_the_new_end_stops_a_response(lab):
    settings = {"model.added_tokens": ["<think>"], "model.eos_token": "ÿ", "rollout.prompts_per_step": 40}
    run = lab.run(settings | {"rollout.max_new_tokens": 40})
    responses = [line["response_ids"] for step in (1, 2) for line in run.rollout(step)]
    assert any(VOCABULARY in ids for ids in responses) and any(ids[-1] == ord("ÿ") for ids in responses)
    assert not any(ord("ÿ") in ids[:-1] for ids in responses)
