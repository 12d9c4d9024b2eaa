"""Loading a tokenizer."""

from pathlib import Path
from typing import Any, TypeAlias

from rlhf_trainer.encoding import decode
from rlhf_trainer.errors import UsageError

Tokenizer: TypeAlias = Any  # a transformers tokenizer; that library takes seconds to import


def load_tokenizer(name: str, *, chat_template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    """The tokenizer of a hub model or a folder. `chat_template` names a Jinja file that replaces its template."""
    template = None if chat_template is None else _read_template(chat_template)
    if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".") or Path(name).exists()):
        raise UsageError(f"There is no model folder at {name}. Give a folder with config.json, or a hub name.")

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        reason = " ".join(str(error).split("\n\n")[0].split())
        remedy = (
            "If you trust its code, set model.trust_remote_code=true."
            if "trust_remote_code" in str(error)
            else "Give a hub name that you can read, or a folder with config.json and the tokenizer's files."
        )
        raise UsageError(f"Cannot load the tokenizer of {name}: {reason.rstrip('.')}. {remedy}") from error
    # From config.json alone, transformers builds a tokenizer that encodes every text as nothing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UsageError(f"{name} has no tokenizer files. Put them there with tokenizer.save_pretrained().")
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _read_template(path: str) -> str:
    try:
        template = decode(Path(path).read_bytes(), f"model.chat_template: {path}")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"model.chat_template: cannot read {path} ({reason}). Name a Jinja file.") from error
    if not template.strip():
        raise UsageError(f"model.chat_template: {path} is empty. Name a Jinja file, or leave the key out.")
    return template


def add_tokens(tokenizer: Tokenizer, added: list[str], eos: str | None) -> None:
    """For `model.added_tokens` and `model.eos_token`."""
    if added:
        tokenizer.add_tokens(added, special_tokens=True)
    if eos is not None:
        if eos not in tokenizer.get_vocab():
            raise UsageError(f"model.eos_token: the tokenizer has no token {eos!r}. List it in model.added_tokens too.")
        tokenizer.add_special_tokens({"eos_token": eos})
