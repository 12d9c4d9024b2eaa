"""Reading models as people store them, refusing those we cannot train, and exporting score heads."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf_trainer import Config, UsageError
from rlhf_trainer.learner.classifier import Classifier
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.reading import read_spec
from rlhf_trainer.models.spec import check_layout
from rlhf_trainer.models.weights import InitialWeights
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.run.wiring import execution_for
from tests.support.plain import read_lines
from tests.support.runs import assert_matches_plain


def classifier(folder):
    config = Config(model={"name": folder})
    return Classifier(read_spec(folder, "reward.sources", "score"), execution_for(config, Mesh(), 1024))


def spec(folder):
    return read_spec(str(folder), "model.name")


def loaded(folder, tp=None):
    network = Network(spec(folder), tp)
    network.fill(network, InitialWeights(network), torch.device("cpu"), torch.float32)
    return network


def edited(source, target, file="config.json", **changes):
    if not target.exists():
        shutil.copytree(source, target)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


@pytest.mark.parametrize("form", ["several files", "no prefix", "pytorch_model.bin"])
def test_every_stored_form_gives_the_same_shards(tiny_model, tmp_path, form):
    source, target = Path(tiny_model("gpt2")), tmp_path / "model"
    if form == "several files":
        AutoModelForCausalLM.from_pretrained(source).save_pretrained(target, max_shard_size="20KB")
    else:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
        tensors = load_file(source / "model.safetensors")
        if form == "no prefix":
            save_file({k.removeprefix("transformer."): v for k, v in tensors.items()}, target / "model.safetensors")
        else:
            torch.save(tensors, target / form)
    torch.testing.assert_close(*(loaded(f, Axis(3, 1)).state_dict() for f in (source, target)), rtol=0, atol=0)


def test_a_rank_holds_only_its_shard_and_ties_hold(tiny_model):
    whole, part = loaded(tiny_model()), loaded(tiny_model(), Axis(5, 2))
    assert part.head.weight is part.body.get_input_embeddings().weight
    held, total = (sum(p.untyped_storage().nbytes() for p in network.parameters()) for network in (part, whole))
    assert held < 0.22 * total


@pytest.mark.parametrize(
    ("arch", "changes", "tp", "message"),
    [
        ("bloom", {}, 2, "bloom model, which trains at parallel.tp=1 only"),
        ("mistral", {}, 5, "4 attention heads"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, 1, "is quantized"),
        ("gpt2", {"add_cross_attention": True}, 1, "cross-attention"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny_model, tmp_path, arch, changes, tp, message):
    with pytest.raises(UsageError, match=message):
        check_layout(spec(edited(tiny_model(arch), tmp_path / "model", **changes)), tp)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_hidden_layers": 3}, "no tensor model.layers.2"), ({"vocab_size": 300}, "has the shape")],
)
def test_weights_that_do_not_fit_the_config_are_refused(tiny_model, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        loaded(edited(tiny_model(), tmp_path / "model", **changes))


@pytest.mark.parametrize(("role", "algorithm"), [("teacher", "distill"), ("critic", "ppo"), ("reference", "ppo")])
def test_another_vocabulary_is_refused(lab, tmp_path, role, algorithm):
    rules = json.loads((Path(lab.model()) / "tokenizer.json").read_text())["model"]
    rules["vocab"] |= {"a": ord("b"), "b": ord("a")}
    other = edited(lab.model(), tmp_path / "other", "tokenizer.json", model=rules)
    with pytest.raises(UsageError, match=r"another vocabulary.*2 tokens differ"):
        lab.run({"algorithm": algorithm, f"{role}.name": str(other)})


def test_a_context_that_is_too_short_is_refused(lab):
    with pytest.raises(UsageError, match=r"context of 512 tokens.*and 510 new ones"):
        lab.run({"rollout.max_new_tokens": 510})


def test_a_trained_reward_model_works_in_transformers_as_a_source_and_as_the_critic(lab, tmp_path):
    start = edited(lab.model(), tmp_path / "pad_is_eos", pad_token_id=257)
    edited(None, start, "tokenizer_config.json", pad_token="<eos>")
    settings = {
        "algorithm": "reward",
        "model.name": str(start),
        "data.batch_size": 8,
        "data.eval": lab.data,
        "steps": 3,
    }
    run = lab.run(settings)
    final = str(run.folder / "final")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    assert model.config.pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id

    def scores(texts):
        return model(**tokenizer([text + "<eos>" for text in texts], padding=True, return_tensors="pt")).logits[:, 0]

    chosen, rejected = (
        scores([row["prompt"] + row[side] for row in read_lines(lab.data)]) for side in ("chosen", "rejected")
    )
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    assert run.metrics[-1]["eval/loss"] == pytest.approx(loss, abs=1e-5) and loss < 0.6

    assert_matches_plain(lab.run({"critic.name": final, "critic.lr": 0.1}))
    lines = lab.run({"reward.sources": [{"model": final}], "steps": 1}, tp=2).rollout(1)
    expected = scores([line["prompt"].removeprefix("<bos>") + line["response"] for line in lines])
    assert [line["score"] for line in lines] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "changes", [{"pad_token_id": 257}, {"pad_token_id": None}, {"architectures": ["OwnRewardModel"]}]
)
@pytest.mark.parametrize("arch", ["llama", "gemma2"])
def test_other_peoples_reward_models_score_as_in_transformers(tiny_model, tmp_path, arch, changes):
    folder = str(edited(tiny_model(arch, head="score"), tmp_path / "model", **changes))
    sequences = [[256, *b"good", 257], [256, *b"not so good", 257]]
    plain = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    expected = torch.cat([plain(torch.tensor([ids])).logits for ids in sequences])
    torch.testing.assert_close(classifier(folder).logits(sequences), expected)


def test_a_reward_model_without_a_head_is_refused(tiny_model):
    with pytest.raises(UsageError, match=r"no weights for score\.weight"):
        classifier(tiny_model())


def test_a_head_without_a_classifier_class_is_saved_and_read_again(lab):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 53}
    settings = {"model.name": lab.model("cohere", **sizes), "critic.lr": 0.1}  # it also scales its logits
    critic = lab.run(settings).folder / "final" / "critic"
    assert load_file(critic / "score.safetensors")["score.weight"].abs().max() > 0
    assert any(lab.run(settings | {"critic.name": str(critic), "steps": 1}).rollout(1)[0]["values"])
    assert classifier(str(critic)).logits([[256, *b"good", 257]]).abs().item() > 0
