"""Multimodal models are trained on text, and leave whole."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.models.test_models import edited, loaded
from tests.support import plain
from tests.support.models import CHAT_TEMPLATE, WRAPPERS, tiny_tokenizer

IDS = torch.tensor([[256, *b"a lazy old dog"]])


@pytest.mark.parametrize("arch", WRAPPERS)
def test_the_export_serves_where_the_original_did_and_its_critic_is_read_again(lab, tmp_path, arch):
    source = shutil.copytree(lab.model(arch), tmp_path / "model")
    (source / "preprocessor_config.json").write_text('{"patch_size": 4}')
    edited(source, source, auto_map={"AutoConfig": "configuration_old.OldConfig"})
    if arch == "gemma3":  # as published, and not as a new model saves them
        tensors = load_file(source / "model.safetensors").items()
        published = {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in tensors}
        save_file(published, source / "model.safetensors")
    final = lab.run({"model.name": str(source), "critic.lr": 0.1, "steps": 1}).folder / "final"
    before, after = (load_file(folder / "model.safetensors") for folder in (source, final))
    assert before.keys() == after.keys()
    assert {"vis" in name or "projector" in name for name in before if before[name].equal(after[name])} == {True}
    assert all(before[name].equal(after[name]) for name in before if "vis" in name)
    assert (
        len({json.loads((folder / "config.json").read_text())["architectures"][0] for folder in (source, final)}) == 1
    )
    assert (final / "preprocessor_config.json").read_text() == '{"patch_size": 4}'
    assert "auto_map" not in json.loads((final / "config.json").read_text())

    again = {"model.name": str(final), "critic.name": str(final / "critic"), "steps": 1}
    line = lab.run(again | {"reward.sources": [{"model": str(final / "critic")}]}).rollout(1)[0]
    (values,) = plain.token_values(plain.scalar_model(final / "critic"), [line])
    assert line["values"] == pytest.approx(values.tolist(), abs=1e-4) and any(line["values"])


def test_adapters_stay_out_of_the_vision_tower(lab):
    final = lab.run({"algorithm": "sft", "model.name": lab.model("gemma3"), "model.lora": {"rank": 2}}).folder / "final"
    applied = peft.PeftModel.from_pretrained(plain.language_model(lab.model("gemma3")), final / "adapter")
    assert not any("vision" in name for name, _ in applied.named_parameters() if "lora" in name)
    torch.testing.assert_close(applied(IDS).logits, plain.language_model(final)(IDS).logits, rtol=1e-4, atol=1e-4)


def test_an_adapter_of_the_text_model_alone_is_merged(tiny_model, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_5")), lora)
    adapted.lm_head.modules_to_save.default.weight.data += 1
    adapted.save_pretrained(tmp_path)
    network, merged = loaded(tmp_path), adapted.merge_and_unload()
    torch.testing.assert_close(network.body.state_dict(), merged.model.state_dict())
    torch.testing.assert_close(network.head.weight, merged.lm_head.weight)


def test_a_template_that_only_the_processor_has_is_used_and_exported(lab, tmp_path):
    source = shutil.copytree(lab.model("mistral3"), tmp_path / "model")
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    run = lab.run({"algorithm": "reinforce_pp", "model.name": str(source), "data.chat": True, "steps": 1})
    assert run.rollout(1)[0]["prompt_ids"][-1] == tiny_tokenizer().convert_tokens_to_ids("<assistant>")
    assert (run.folder / "final" / "chat_template.jinja").read_text() == CHAT_TEMPLATE
