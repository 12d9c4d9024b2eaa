"""Which differences between two configs make them different experiments."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf_trainer.config.loader import public_dict
from rlhf_trainer.config.schema import Config
from rlhf_trainer.config.secrets import is_withheld

MAY_DIFFER = frozenset(
    {
        "steps", "epochs", "output_dir", "parallel", "logging", "checkpoint", "eval",
        "update.microbatch_tokens", "rollout.kv_cache_tokens", "model.activation_checkpointing",
        "rollout.servers", "rollout.server_timeout_s", "rollout.server_wait_s", "rollout.weights_dir",
        "reward.on_error", "reward.timeout_s", "reward.workers", "reward.sources.N.concurrency",
        "reward.sources.N.retries", "reward.sources.N.batch_size", "reward.sources.N.in_process",
    }
)  # fmt: skip

PATH_KEYS = re.compile(
    r"(model|reference|teacher|critic)\.name|model\.chat_template|data\.\w+\.\d+\.path|rollout\.(environment|tools\.\d+)"
    r"|reward\.sources\.\d+\.(function|model)|advantage\.estimator|loss\.policy|rollout\.tool_parser"
)


@dataclass(frozen=True)
class Launch:
    """A config, and the folder that its relative paths start from."""

    config: Config
    working_dir: str

    def locate(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.working_dir, path))


def changed_settings(before: Launch, now: Launch) -> list[str]:
    """One `key: old → new` for each change to the experiment."""
    return [
        f"{key}: {json.dumps(old, ensure_ascii=False)} → {json.dumps(new, ensure_ascii=False)}"
        for key, old, new in _differences("", public_dict(before.config), public_dict(now.config))
        if not (key == "optimizer.decay_steps" and new is None)  # it was pinned at the first launch
        and not (key == "model.dtype" and new == "float32")  # the same mathematics, with less rounding
        and not (is_withheld(old) and new is not None)  # so there is nothing to compare with
        and not (PATH_KEYS.fullmatch(key) and old and new and _same_file(before, old, now, new))
    ]


def _differences(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if re.sub(r"\.\d+\.", ".N.", key) in MAY_DIFFER or old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}" if key else name, old.get(name), new.get(name))
    else:
        yield key, old, new


def _same_file(before: Launch, old: str, now: Launch, new: str) -> bool:
    """Whether two spellings name one file, or a file that has moved along with its project."""
    old, new = before.locate(old), now.locate(new)

    def alike_from(old_base: str, new_base: str) -> bool:
        return os.path.relpath(old, before.locate(old_base)) == os.path.relpath(new, now.locate(new_base))

    return (
        os.path.realpath(old) == os.path.realpath(new)
        or alike_from(before.config.output_dir, now.config.output_dir)
        or (alike_from(".", ".") and not os.path.exists(os.path.dirname(old)))
    )
