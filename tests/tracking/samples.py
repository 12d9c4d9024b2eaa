"""Made-up logs for the tests of this folder."""

import json
import math

from rlhf_trainer.config.schema import Config
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.tracking.folder import RunFolder, json_line, write_whole
from rlhf_trainer.tracking.log import RunLog
from rlhf_trainer.tracking.rollout_files import RolloutWriter

MARKUP = (
    "[red]x[/nothing] :smile: </span></title><script>document.title='run'</script><img src=x onerror=alert(1)> {{7*7}}"
)
HOSTILE = MARKUP + "\x1b[2J\x9b\r\x00\x07\u202e\u2066\u2028\ud800 中文"
SPELT = MARKUP + r"\x1b[2J\x9b\r\x00\x07\u202e\u2066\u2028\ud800 中文"


def make_config(folder="unused", **keys):
    return Config.model_validate({"model": {"name": "m"}, "output_dir": str(folder)} | keys)


def healthy(step):
    """Metrics shaped like the quickstart's, with noise."""
    done, noise = min(step / 30, 1), math.sin(7 * step)
    return {
        "critic/score/mean": 0.5 + 0.4 * done + 0.05 * noise,
        "critic/score/min": 0.001 + 0.9 * done**4,
        "critic/score/max": 0.999,
        "critic/vf_explained_var": 0.0 if step < 12 else 0.1 * noise + 0.05,
        "kl/sequence": 8 * done * (1 + 0.4 * noise),
        "actor/entropy": 4.3 - 1.3 * done + 0.2 * noise,
        "response_length/mean": 14 + 5 * done + noise,
        "response_length/clip_ratio": 0.4 + 0.2 * noise,
        "reward/length_correlation": 0.2 + 0.4 * noise,
        "training/rollout_probs_diff_mean": 1e-6,
        "timing_s/gen": 3.0,
        "timing_s/update_actor": 6.0,
        "timing_s/step": 10.0,
    }


def sample_line(text="fine", **keys):
    return {
        "group": 0,
        "prompt": f"prompt {text}",
        "response": f"{text} seen end",
        "prompt_ids": [5, 6],
        "response_ids": [7, 8, 9],
        "tokens": [text, " seen", " end"],
        "finish_reason": "stop",
        "score": 0.75,
        "action_mask": [True, False, True],
        "sampler_logprobs": [-1.0001, None, -0.5],
        "old_logprobs": [-1.0, None, -0.5],
        "ref_logprobs": [-1.25, None, -0.125],
        "token_rewards": [-0.0125, None, 0.7688],
        "values": [0.3, None, 0.4],
        "advantages": [2.0, None, -1.0],
        "returns": [0.6, None, 0.7],
    } | keys


def pair_line(text="fine"):
    numbers = {"chosen_logratio": 0.5, "rejected_logratio": -0.2, "margin": 0.7}
    return {"prompt": f"prompt {text}", "chosen": f"good {text}", "rejected": f"bad {text}"} | numbers


def eval_line(title, group, sample, step):
    text = f"{title} {group}.{sample} at {step}"
    line = {key: value for key, value in sample_line().items() if key not in ("advantages", "old_logprobs")}
    texts = {"prompt": f"question {title} {group}", "response": text, "tokens": [text, "", ""]}
    return {"title": title} | line | texts | {"group": group, "rewards": {"format": 1.0, "answer": -0.25}}


def evaluated(step, titles):
    """An evaluation's metrics. Each set scores 1 more than the one before it."""
    rates = {"pass@1": 0.2, "pass@1_stderr": 0.04, "pass@4": 0.3, "pass@16": 0.5, "pass@16_stderr": 0.03}
    same = rates | {"score/stderr": 0.05, "reward/format/mean": 1.0, "response_length/mean": 9.0, "unscored": 0}
    return {
        f"{scope}/{name}": value
        for place, scope in enumerate(["eval", *(f"eval/{title}" for title in titles)])
        for name, value in (same | {"score/mean": place + 0.1 + step / 10}).items()
    }


def save_evaluation(folder, step, lines):
    path = RunFolder(folder).rollout_file(step, held_out=True)
    write_whole(path, map(json_line, lines))
    return path


def log_step(log, config, step, metrics, lines, last=False):
    writer = RolloutWriter(RunFolder(config.output_dir), config.logging.rollouts_every, Axis())
    log.step(step, metrics, writer.write_part(step, lambda: enumerate(lines()), last=last), last=last)


def log_steps(folder, steps, *, total=None, resumed=None, debug=False, metrics=healthy, lines=None, **keys):
    total = total or steps[-1]
    config = make_config(folder, **keys)
    with RunLog(config, total_steps=total, resumed_step=resumed, debug=debug) as log:
        for step in steps:
            log_step(
                log, config, step, metrics(step), lambda: [sample_line()] if lines is None else lines, step == total
            )
        if steps[-1] == total:
            log.finish()
    return folder


def read_lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text(encoding="utf-8").splitlines()]
