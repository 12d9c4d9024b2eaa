"""The streamed export, against what transformers and peft save from a whole model."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf_trainer.checkpoint import export, tensor_files
from rlhf_trainer.config.schema import Config
from rlhf_trainer.learner.memory import Budgets
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run.saving import Saver
from tests.support.learners import load_learner
from tests.support.models import VOCABULARY, tiny_tokenizer

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 24}
EXPERTS = SIZES | {"num_local_experts": 3}


@pytest.fixture(autouse=True)
def small_files_and_blocks(monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 20_000)
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 1_000)


def saver_for(folder, model, algorithm="sft", lora=None, tokenizer=None):
    config = Config.model_validate(
        {"algorithm": algorithm, "output_dir": str(folder), "model": {"name": str(model), "lora": lora}}
    )
    learner = load_learner(config, Mesh(), 16)
    if lora:
        learner.backend.restore(lambda kind, name, shard: 0.1 * torch.randn(shard.local_shape))
    return Saver({"actor": learner}, tokenizer or tiny_tokenizer(), "", Budgets(16, 16), config, Mesh())


def stored(folder):
    return {name: t for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()}


@pytest.mark.parametrize(
    ("arch", "options"),
    [("llama", {}), ("gpt_neox", {}), ("gemma2", {}), ("mixtral", EXPERTS), ("qwen3", {"head": "score"})],
)
def test_an_untrained_model_leaves_as_transformers_saved_it(tiny_model, tmp_path, arch, options):
    model, scores = Path(tiny_model(arch, **options)), "head" in options
    final = saver_for(tmp_path, model, "reward" if scores else "sft").write_final()
    torch.testing.assert_close(stored(final), stored(model), rtol=0, atol=0)
    for name in ["config.json"] if scores else ["config.json", "generation_config.json"]:
        ours, theirs = (json.loads((folder / name).read_text()) for folder in (final, model))
        assert ours | {"_from_model_config": True} == theirs | {"_from_model_config": True}

    index = json.loads((final / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file.name for file in final.glob("*.safetensors") for name in load_file(file)}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored(model).values())
    kind = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
    assert not any(kind.from_pretrained(final, output_loading_info=True)[1].values())


@pytest.mark.parametrize("arch", ["qwen2", "gpt2"])  # the second stores its weights transposed
def test_adapters_are_merged_as_peft_merges_them(tiny_model, tmp_path, arch):
    final = saver_for(tmp_path, tiny_model(arch), lora={"rank": 3, "alpha": 5}).write_final()
    base = AutoModelForCausalLM.from_pretrained(tiny_model(arch))
    merged = PeftModel.from_pretrained(base, final / "adapter").merge_and_unload().state_dict()
    ours, first = stored(final), stored(tiny_model(arch))
    torch.testing.assert_close(ours, {name: merged[name] for name in first}, rtol=0, atol=1e-7)
    assert sum(not torch.equal(ours[name], first[name]) for name in first) >= 8


@pytest.mark.parametrize("block_bytes", [1, 1_000, 10**6])
def test_an_added_pad_token_gets_a_row_of_zeros(tiny_model, tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", block_bytes)
    model, tokenizer = tiny_model("qwen3", head="score"), tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    final = saver_for(tmp_path, model, "reward", tokenizer=tokenizer).write_final()
    ours, first = (stored(folder)["model.embed_tokens.weight"] for folder in (final, model))
    assert torch.equal(ours, torch.cat([first, torch.zeros_like(first[:1])]))
    assert AutoModelForSequenceClassification.from_pretrained(final).config.pad_token_id == VOCABULARY


def test_our_loader_reads_the_shards_and_a_new_final_keeps_none_of_them(tiny_model, tmp_path, monkeypatch):
    final = saver_for(tmp_path, tiny_model()).write_final()
    assert len(list(final.glob("model-*.safetensors"))) > 2
    (final / "README.md").write_text("a model card")
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 10**9)
    saver_for(tmp_path, final).write_final()
    assert [file.name for file in final.glob("model*")] == ["model.safetensors"] and (final / "README.md").exists()
    torch.testing.assert_close(stored(final), stored(tiny_model()), rtol=0, atol=0)
