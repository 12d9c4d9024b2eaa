"""Every tensor of a model's files is used or named, and none is made up."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf_trainer import UsageError
from rlhf_trainer.learner.learner import Scorer
from rlhf_trainer.learner.settings import Execution
from rlhf_trainer.models import reading
from rlhf_trainer.models.architecture import empty_model, language_model_class
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.proof import find_abilities
from rlhf_trainer.models.reading import read_spec
from rlhf_trainer.models.weights import InitialWeights
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.types import Sample
from tests.models.test_models import edited
from tests.rewards.test_models import sample, scored
from tests.support.models import ARCHITECTURES, DENSE, EOS, HYBRIDS, MIXTURES, VOCABULARY, WRAPPERS, tiny_tokenizer

IDS = [256, *b"a lazy dog", EOS]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(params=["by layer", "whole"])
def arch(request, monkeypatch):
    if request.param == "by layer":
        return "llama"
    monkeypatch.setattr(reading, "find_abilities", lambda *c: replace(find_abilities(*c), loading_by_layer=False))
    return "gemma2"


def rewritten(source, target, changes, file="model.safetensors", **config):
    """A copy with other tensors, of which None removes one."""
    edited(source, target, **config)
    tensors = {key: t for key, t in (load_file(target / "model.safetensors") | changes).items() if t is not None}
    (target / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(tensors, target / file)
    return target


def load(folder, head="lm"):
    notes = []
    spec = read_spec(str(folder), "model.name", head)
    return Scorer.load_frozen(spec, Execution(Mesh(), torch.float32, 64, note=notes.append)), notes


def assert_same_model(scorer, model):
    ours = scorer.score(SampleBatch.of([Sample(0, IDS[:1], IDS[1:], [True] * len(IDS[1:]))]))
    logprobs = model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(ours, logprobs[range(len(ours)), IDS[1:]], rtol=0, atol=1e-4)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("stored", ["another head", "the same twice", "the head alone"])
def test_the_files_decide_whether_a_head_is_tied(tiny_model, tmp_path, arch, stored):
    model = plain(tiny_model(arch))
    head, apart = model.lm_head.weight.detach().clone(), stored == "another head"
    head[-1] += apart
    model.lm_head.weight = torch.nn.Parameter(head)
    changes = {"lm_head.weight": head} | ({"model.embed_tokens.weight": None} if stored == "the head alone" else {})
    scorer, notes = load(folder := rewritten(tiny_model(arch), tmp_path / "model", changes))
    assert torch.equal(load(folder, "score")[0].network.body.embed_tokens.weight, model.model.embed_tokens.weight)
    assert_same_model(scorer, model)
    assert torch.equal(scorer.network.head.weight, head)
    assert (scorer.network.head.weight is not scorer.network.body.embed_tokens.weight) == apart == bool(notes)


def test_a_head_under_a_stale_tie_is_exported(lab, tmp_path, capsys):
    folder = edited(lab.model("mistral"), tmp_path / "model", tie_word_embeddings=True)
    final = lab.run({"algorithm": "sft", "steps": 1, "model.name": str(folder), "model.lora.rank": 2}).folder / "final"
    assert "tie_word_embeddings" in "".join(capsys.readouterr())
    assert json.loads((final / "config.json").read_text())["tie_word_embeddings"] is False
    assert torch.equal(plain(final).lm_head.weight, plain(lab.model("mistral")).lm_head.weight)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(("tensor", "message"), [(None, f"no tensor {UP}"), (torch.ones(2, 2), f"{UP} has the shape")])
def test_no_tensor_is_made_up(tiny_model, tmp_path, arch, file, tensor, message):
    with pytest.raises(UsageError, match=message):
        load(rewritten(tiny_model(arch), tmp_path / "model", {UP: tensor}, file))


def test_an_untied_head_is_needed_by_a_policy_and_not_by_a_critic(tiny_model, tmp_path, arch):
    folder = edited(tiny_model(arch), tmp_path / "model", tie_word_embeddings=False)
    with pytest.raises(UsageError, match=r"no tensor lm_head\.weight"):
        load(folder)
    critic, notes = load(folder, "score")
    assert not notes and not critic.network.head.weight.any()


def test_a_tensor_that_is_left_over_is_named(tiny_model, tmp_path, arch):
    extra = {"v_head.summary.weight": torch.ones(1, 4), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    _, (note,) = load(rewritten(tiny_model(arch), tmp_path / "model", extra))
    assert note.endswith("are not used: v_head.summary.weight.")


def test_layers_that_hold_more_than_the_config_says_are_refused(tiny_model, tmp_path):
    with pytest.raises(UsageError, match=r"k_proj\.bias.*has no place"):
        load(edited(tiny_model(), tmp_path / "model", attention_bias=False))


def test_layers_that_the_config_cuts_off_are_named(tiny_model, tmp_path):
    _, (note,) = load(edited(tiny_model(), tmp_path / "model", num_hidden_layers=1))
    assert "not used: model.layers.1." in note


def test_the_masks_of_old_checkpoints_are_no_cause_for_a_note(tiny_model, tmp_path):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4), "transformer.h.0.attn.masked_bias": torch.tensor(1.0)}
    assert load(rewritten(tiny_model("gpt2"), tmp_path / "model", masks))[1] == []


@pytest.fixture
def adapter(lab, tmp_path):
    """The folder, without a tokenizer, and the adapted model."""
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_rslora=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(plain(lab.model()), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


def test_an_adapters_folder_is_its_base_with_the_adapter_merged(lab, adapter):
    folder, model = adapter
    assert_same_model(load(folder)[0], model)
    final = lab.run({"model.name": str(folder), "optimizer.lr": 0.0, "steps": 1}).folder / "final"
    assert_same_model(load(final)[0], model)
    assert plain(final).generation_config.eos_token_id == model.generation_config.eos_token_id


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["v_proj", "q_proj"]}, "does not fit.*no tensor .*q_proj"),
        ({"layers_to_transform": [0]}, r"does not fit.*no place for .*layers\.1"),
        ({"base_model_name_or_path": "/gone/away"}, "is an adapter.*base_model_name_or_path, /gone/away"),
        ({"task_type": "SEQ_CLS"}, "adapter for SEQ_CLS"),
    ],
)
@pytest.mark.filterwarnings("ignore:Found")
def test_an_adapter_that_cannot_be_applied_is_refused_as_one(adapter, changes, message):
    with pytest.raises(UsageError, match=message):
        load(edited(None, adapter[0], "adapter_config.json", **changes))


@pytest.mark.parametrize(
    ("arch", "head", "config", "tp"),
    [
        ("llama", "score", {"architectures": ["RewardModel"], "value_head_prefix": "score"}, 1),
        ("llama", "value_head", {"architectures": ["LLMForSequenceRegression"], "normalize_reward": True}, 1),
        ("gemma2", "own", {"architectures": ["RewardModel"], "value_head_prefix": "own"}, 2),
    ],
)
def test_openrlhfs_reward_models_score_at_the_last_token(tiny_model, ranks, tmp_path, arch, head, config, tp):
    source = tiny_model(arch, head="score")
    model = AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager")
    changes = {"score.weight": None} | {f"{head}.weight": model.score.weight.detach()}
    labels = {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}}
    folder = rewritten(source, tmp_path / "judge", changes, pad_token_id=EOS, **labels, **config)
    arguments = [sample("ok")], {"model": str(folder)}, tp
    expected = model(torch.tensor([[256, *b"Q:ok", EOS]])).logits.item()
    for scores, _ in [scored(*arguments)] if tp == 1 else ranks.run(tp, scored, *arguments):
        assert scores == pytest.approx([expected], abs=1e-5)
    assert torch.equal(load(folder, "score")[0].network.head.weight, model.score.weight)


class Moody:
    def reset(self):
        pass

    def step(self, message):
        return "<mood>", 1.0, False


def test_a_token_past_the_embedding_is_refused_only_where_it_is_used(lab, tmp_path):
    folder, tokenizer = shutil.copytree(lab.model(), tmp_path / "model"), tiny_tokenizer()
    tokenizer.add_tokens(["<mood>"])
    tokenizer.save_pretrained(folder)
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "completion": "<mood>"}')
    settings = {"model.name": str(folder), "steps": 1}
    with pytest.raises(UsageError, match=f"data.train, with '<mood>'.*only {VOCABULARY} rows"):
        lab.run(settings | {"algorithm": "sft", "data.train": str(rows)})
    with pytest.raises(UsageError, match=f"an observation holds the token with id {VOCABULARY}"):
        lab.run(settings | {"rollout.environment": f"{__name__}:Moody", "rollout.max_new_tokens": 40})


def test_a_random_model_keeps_the_buffers_that_its_code_gives_it(tiny_model):
    network = Network(replace(read_spec(tiny_model("deepseek_v3"), "model.name"), random_init=True))
    ((name, shard),) = network.stored_buffers().items()
    network.get_buffer(name).fill_(2.0)
    assert InitialWeights(network)(name, shard).tolist() == [2.0] * 6


@pytest.mark.parametrize("arch", [*ARCHITECTURES, *DENSE, *MIXTURES, *HYBRIDS, *WRAPPERS])
def test_an_empty_model_has_the_shapes_and_buffers_of_a_whole_one(tiny_model, arch):
    config = AutoConfig.from_pretrained(tiny_model(arch))
    empty, whole = empty_model(config, False), language_model_class(config).from_config(config, dtype=torch.float32)
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert {n: x.shape for n, x in empty.state_dict().items()} == {n: x.shape for n, x in whole.state_dict().items()}
    torch.testing.assert_close(dict(empty.named_buffers()), dict(whole.named_buffers()), rtol=0, atol=0)
