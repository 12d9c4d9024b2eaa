"""Tiny random models, shaped to expose sharding mistakes: almost no size here is divisible by 2 or 3 ranks."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

SPECIAL_TOKENS = ["<bos>", "<eos>", "<pad>", "<system>", "<user>", "<assistant>", "<tool>"]
BOS, EOS, PAD = 256, 257, 258
VOCABULARY = 256 + len(SPECIAL_TOKENS)  # 263, a prime

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<system>{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _llama_like(hidden, heads, kv_heads, *, tied, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"intermediate_size": 53, "tie_word_embeddings": tied, "attention_dropout": 0.3} | more


_CONFIGS = {
    "llama": _llama_like(40, 10, 5, tied=True, attention_bias=True, mlp_bias=True),
    "mistral": _llama_like(32, 4, 2, tied=False, head_dim=8, sliding_window=5),
    "qwen2": _llama_like(40, 5, 1, tied=True),
    "qwen3": _llama_like(36, 6, 3, tied=False, head_dim=8),
    "gpt2": {"n_embd": 40, "n_head": 5, "n_inner": 53, "attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3},
    "gpt_neox": {
        "hidden_size": 40,
        "num_attention_heads": 5,
        "intermediate_size": 53,
        "rotary_pct": 0.5,
        "attention_dropout": 0.3,
        "hidden_dropout": 0.3,
    },
    "gemma2": _llama_like(
        32,
        4,
        2,
        tied=True,
        head_dim=8,
        query_pre_attn_scalar=6,
        sliding_window=5,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=2.0,
    ),
}
_SMALL = _llama_like(36, 6, 3, tied=False, head_dim=8)
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _SMALL | _WINDOWS | {"tie_word_embeddings": True, "query_pre_attn_scalar": 6}
_TOP_2 = {"num_experts_per_tok": 2}
_SHARED_EXPERTS = _TOP_2 | {"n_routed_experts": 6, "n_shared_experts": 1, "moe_intermediate_size": 13}
_SHARED_EXPERTS |= {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_HYBRID = _SMALL | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_HYBRID |= {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75, "factor": 4.0}
_LONGROPE |= {"short_factor": [1.0, 1.2, 1.4], "long_factor": [2.0, 3.0, 5.0]}


def longrope(short_context):
    limit = {"original_max_position_embeddings": short_context}
    return limit | {"rope_parameters": _LONGROPE | limit}


_CONFIGS |= {
    "gemma3_text": _GEMMA3,
    "phi3": _llama_like(48, 6, 3, tied=False, sliding_window=5, **longrope(2)),
    "olmo2": _llama_like(48, 6, 3, tied=False),
    "olmo3": _llama_like(40, 5, 1, tied=False, **_WINDOWS),
    "granite": _llama_like(
        48,
        6,
        3,
        tied=True,
        embedding_multiplier=2.0,
        logits_scaling=1.5,
        residual_multiplier=0.7,
        attention_multiplier=0.5,
    ),
    "smollm3": _llama_like(48, 6, 3, tied=True, no_rope_layers=[1, 0]),
    "glm4": _SMALL | {"attention_bias": True},
    "ministral": _SMALL | _WINDOWS,
    "qwen3_moe": _SMALL | _TOP_2 | {"num_experts": 5, "moe_intermediate_size": 13, "norm_topk_prob": True},
    "granitemoe": _llama_like(
        48, 6, 3, tied=True, num_local_experts=5, logits_scaling=1.5, attention_multiplier=0.5, **_TOP_2
    ),
    "mixtral": _SMALL | _TOP_2 | {"num_local_experts": 5, "hidden_size": 32, "intermediate_size": 16},
    "gpt_oss": _SMALL | _WINDOWS | _TOP_2 | {"num_local_experts": 5, "swiglu_limit": 1.0},
    "glm4_moe": _SMALL | _SHARED_EXPERTS | {"use_qk_norm": True},
    "deepseek_v3": _llama_like(
        36,
        5,
        5,
        tied=False,
        q_lora_rank=11,
        kv_lora_rank=7,
        qk_rope_head_dim=4,
        qk_nope_head_dim=6,
        v_head_dim=5,
        **_SHARED_EXPERTS,
    ),
    "qwen3_next": _HYBRID
    | _TOP_2
    | {"num_experts": 5, "moe_intermediate_size": 13, "shared_expert_intermediate_size": 9},
    "qwen3_5_text": _HYBRID,
    "bloom": {"hidden_size": 40, "n_head": 5},
    "mamba": {"hidden_size": 16, "state_size": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_WRAPPERS = {  # the language model, the vision tower, and the rest
    "gemma3": ("gemma3_text", _TOWER, {"mm_tokens_per_image": 4}),
    "mistral3": ("mistral", _TOWER | {"model_type": "pixtral", "head_dim": 8}, {"tie_word_embeddings": False}),
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 36},
        {},
    ),
}
DENSE = ["gemma2", "gemma3_text", "phi3", "olmo2", "olmo3", "granite", "smollm3", "glm4", "ministral"]
MIXTURES = ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss", "glm4_moe", "deepseek_v3"]
HYBRIDS = ["qwen3_next", "qwen3_5_text"]
WRAPPERS = list(_WRAPPERS)
ARCHITECTURES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox"]  # the plainest ones
OTHER_ARCHITECTURE = "bloom"  # it runs on transformers' own attention


def tiny_tokenizer():
    """Ids 0 to 255 are the bytes of the text, then come SPECIAL_TOKENS. It adds a BOS."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", pair="<bos> $A $B", special_tokens=[("<bos>", BOS)]
    )
    # Without an unknown token, Qwen2's tokenizer class would add one beyond the model's vocabulary.
    roles = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **roles)


def sentencepiece_tokenizer(*, legacy=False):
    """As Llama 2's: a space goes before the text, and if `legacy` also after each special token. It has some merges."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", len(pieces))])
    roles = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **roles)


def save_tiny_model(folder, arch="llama", *, seed=0, head="lm", stop_tokens=0, **config):
    """Write a two-layer model and its tokenizer, and return the folder's name.

    `head="score"` makes a sequence classifier, with one output unless `num_labels` or `id2label` is given.
    `stop_tokens=n` makes ids 128 to 127 + n stop tokens too; with 40, responses average some seven tokens.
    """
    shared = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 512}
    shared |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    if head == "score" and "id2label" not in config:
        shared["num_labels"] = 1
    kind = {"lm": AutoModelForCausalLM, "score": AutoModelForSequenceClassification}[head]
    settings = shared | _CONFIGS.get(arch, {}) | config
    if arch in _WRAPPERS:
        text, tower, rest = _WRAPPERS[arch]
        settings = rest | {"text_config": _CONFIGS[text] | settings | {"model_type": text}, "vision_config": tower}
        kind = AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = kind.from_config(AutoConfig.for_model(arch, **deepcopy(settings)))
    _randomize(model, seed)
    if stop_tokens:
        model.generation_config.eos_token_id = [EOS, *range(128, 128 + stop_tokens)]
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _randomize(model, seed):
    """Fresh models have zero biases, unit norms and flat attention, all of which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(0.15 * noise)
        elif name.endswith(("bias", "A_log")):
            parameter.copy_(0.1 * noise)
        else:
            parameter.add_(0.2 * noise)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
