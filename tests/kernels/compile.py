"""Builds the kernels for an H100, which needs no GPU but does need a process without Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rlhf_trainer.kernels import attention, decoding, gates, head, norms, sampling, thresholds

SHARED_MEMORY = 99 * 1024  # the least that a card since Ampere gives a block


def build(kernel, floats, constants, warps=4):
    constants = dict(constants)
    options = {"num_warps": constants.pop("num_warps", warps), "num_stages": constants.pop("num_stages", 3)}
    special = dict.fromkeys(["labels", "table", "positions"], "*i64") | {"tiles": "*i32"}
    special |= dict.fromkeys(["log_norm", "delta", "results", "d_weight"], "*fp32")
    special |= dict.fromkeys(["scale", "softcap", "eps", "offset", "amount", "share"], "fp32")
    strides = [name for name in kernel.arg_names if name.endswith("_stride")]
    special |= dict.fromkeys(["rows", "width", "start", "window", "count", "done", *strides], "i32")
    special |= {"keys": "*i32"} if kernel is sampling.candidates_kernel else {}
    special |= dict.fromkeys(constants, "constexpr")
    types = {name: special.get(name, floats) for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind.startswith("*")}
    aligned |= {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in strides}
    source = ASTSource(kernel, types, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert built.asm["cubin"] and built.metadata.shared <= SHARED_MEMORY, built.metadata.shared
    print(kernel.__name__)


if __name__ == "__main__":
    # A launch turns an integer argument that is 1 into a constant.
    build(head.statistics_kernel, "*fp32", {"BLOCK": head.BLOCK, "rows": 1}, 8)
    build(head.gradient_kernel, "*fp32", {"BLOCK": head.BLOCK}, 8)
    build(sampling.candidates_kernel, "*fp32", {"BLOCK": sampling.BLOCK}, 16)
    build(sampling.candidates_kernel, "*fp32", {"BLOCK": sampling.BLOCK, "keys": None, "floor": None, "rows": 1}, 16)
    build(decoding.attention_kernel, "*bf16", decoding.kernel_shape(16, 8, 128, 16, torch.bfloat16), 4)
    plain = {"window": 1, "softcap": None, "sinks": None, "log_norm": None}
    build(decoding.attention_kernel, "*fp32", decoding.kernel_shape(5, 5, 8, 16, torch.float32) | plain, 4)
    build(decoding.combine_kernel, "*bf16", {"PARTS": 4, "DIM": 128, "BLOCK_DIM": 128})
    for dim, options in ((128, dict.fromkeys(["window", "softcap"])), (256, {})):
        shape = attention.kernel_shape(16, 8, dim) | options
        forward, by_query, by_key = (shape | tiling._asdict() for tiling in attention.tilings(dim, torch.bfloat16))
        build(attention.queries_kernel, "*bf16", forward | dict.fromkeys(["d_out", "d_query", "delta"]))
        build(attention.queries_kernel, "*bf16", by_query | {"sinks": None})
        build(attention.keys_kernel, "*bf16", by_key)
    for kernel in (norms.forward_kernel, norms.backward_kernel):
        build(kernel, "*bf16", norms.kernel_shape(16, 128))
    build(gates.gate_kernel, "*bf16", {"GELU": True, "BLOCK": gates.BLOCK})
    build(thresholds.search_kernel, "*fp32", {"out": None, "PARTS": 16, "BLOCK": thresholds.BLOCK})
