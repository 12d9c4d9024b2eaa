"""The abilities of every causal LM in the installed transformers, as the table in docs/models.md.

python -m benchmarks.abilities [--write docs/models.md] [MODEL_TYPE …]

Each type's default config gets the proof that a run starts with. A second check then looks for what that proof might
miss: a miniature with other weights is saved, loaded from its files, and made to generate and score long samples on
the paths that it was granted. The exit code is 1 if any of those differs from transformers' own forward.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlhf_trainer.errors import UsageError
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Stops
from rlhf_trainer.learner.learner import Scorer
from rlhf_trainer.learner.settings import Execution
from rlhf_trainer.models.miniature import VOCABULARY, random_model, shrink
from rlhf_trainer.models.proof import prove
from rlhf_trainer.models.spec import ModelSpec, check_layout
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.types import Request, Sample

COLUMNS = {
    "packing": "Packed",
    "batched_decoding": "Batched decoding",
    "tensor_parallelism": "`tp`",
    "sequence_parallelism": "`sequence`",
    "loading_by_layer": "Loads by layer",
}
# Settings that some default configs leave to the checkpoint.
LEFT_OPEN = {"head_dim": None, "num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
TOLERANCE = 1e-3  # of a log-prob


@torch.no_grad()
def second_check(config, abilities):
    """The largest error in a log-prob, of the sampler or of the trainer."""
    model = random_model(shrink(config), seed=1)
    with tempfile.TemporaryDirectory() as folder:
        for module in model.modules():  # a vision tower
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.is_meta:
                    module._parameters[name] = torch.nn.Parameter(torch.zeros(parameter.shape, dtype=torch.bfloat16))
        model.save_pretrained(folder)
        spec = ModelSpec(folder, model.config, abilities=abilities)
        scorer = Scorer.load_frozen(spec, Execution(Mesh(), torch.float32, 256))
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in (70, 67, 2)]
    requests = [Request(number, prompts[number % 4 * 3 // 4], 6 + number, seed=number) for number in range(4)]
    done = []
    with Engine(scorer, Stops((), (), str), 1024).open(Sampling(), 4, 80) as engine:
        for request in requests:
            engine.submit(request)
        while engine.busy:
            done += engine.advance()
    done.sort(key=lambda completion: completion.id)
    samples = [
        Sample(len(r.prompt_ids), r.prompt_ids, c.ids, [True] * len(c.ids)) for r, c in zip(requests, done, strict=True)
    ]
    expected = []
    for sample in samples:
        ids = torch.tensor(sample.prompt_ids + sample.response_ids)
        logprobs = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        expected.append(logprobs[len(sample.prompt_ids) - 1 :, 0])
    drawn = torch.tensor([logprob for completion in done for logprob in completion.logprobs])
    return (torch.stack([drawn, scorer.score(SampleBatch.of(samples))]) - torch.cat(expected)).abs().max().item()


def examine(model_type):
    """(the type, its verdict, its abilities, the proof's seconds, a remark)"""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.for_model(model_type)
        text = config.get_text_config()
    except Exception as error:
        return model_type, "untried", None, 0.0, f"it has no default config ({type(error).__name__})"
    for name, value in LEFT_OPEN.items():
        if vars(text).get(name, 0) is None:
            setattr(text, name, value or text.hidden_size // text.num_attention_heads)
    if vars(text).get("num_key_value_heads", 0) is None:
        text.num_key_value_heads = text.num_attention_heads
    if hasattr(config, "is_decoder") and not config.is_encoder_decoder:
        config.is_decoder = True  # as a checkpoint for generation has it
    start = time.perf_counter()
    abilities = prove(config)
    seconds, remark = time.perf_counter() - start, "; ".join(abilities.describe()[1:])
    try:
        check_layout(ModelSpec(model_type, config, abilities=abilities), 1)
    except UsageError as error:
        return model_type, "refused", None, seconds, str(error)
    if abilities.fused_head is None:
        return model_type, "untried", None, seconds, remark
    try:
        error = second_check(config, abilities)
    except Exception as failure:
        return model_type, "fails", None, seconds, f"{type(failure).__name__}: {failure}"[:300]
    return model_type, "runs" if error <= TOLERANCE else "wrong", abilities, seconds, f"error {error:.0e}; {remark}"


def table(results):
    rows = {}
    for name, verdict, abilities, *_ in results:
        if verdict == "runs":
            rows.setdefault(tuple(getattr(abilities, column) for column in COLUMNS), []).append(name)
    fast = sum(len(names) for row, names in rows.items() if all(row[:3]))
    lines = [
        f"Of the {len(results)} causal LMs in transformers {transformers.__version__}, {fast} are packed, batched and "
        "tensor-parallel.",
        "",
        f"| {' | '.join(COLUMNS.values())} | Model types |",
        "|---" * (len(COLUMNS) + 1) + "|",
    ]
    for row, names in sorted(rows.items(), reverse=True):
        lines.append(f"| {' | '.join('yes' if on else 'no' for on in row)} | {', '.join(names)} |")
    others = {
        "refused": "Refused by name",
        "untried": "No miniature of the default config runs, so these get none of the above",
        "fails": "These stop with an error in the second check",
        "wrong": "These give wrong log-probs in the second check",
    }
    for verdict, title in others.items():
        if names := [name for name, found, *_ in results if found == verdict]:
            lines += ["", f"{title}: {', '.join(names)}."]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="the page whose table is to be replaced")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    results = []
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for name, verdict, abilities, seconds, remark in pool.imap(examine, arguments.types):
            print(f"{name}: {verdict}, proof {seconds:.1f} s; {remark}", flush=True)
            results.append((name, verdict, abilities))
    print(text := table(results))
    if page := arguments.write:
        page.write_text(
            re.sub(r"(?s)(?<=<!-- abilities -->\n).*(?=<!-- end -->)", lambda _: f"{text}\n", page.read_text())
        )
    sys.exit(any(verdict == "wrong" for _, verdict, _ in results))


if __name__ == "__main__":
    main()
