"""Builds the kernels for an H100, which needs no GPU but does need a process without Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rlhf_trainer.kernels import decoding, head, sampling

SHARED_MEMORY = 99 * 1024  # the least that a card since Ampere gives a block


def build(kernel, floats, constants, warps):
    special = {"labels": "*i64", "table": "*i64", "positions": "*i64", "scale": "fp32", "softcap": "fp32"}
    special |= dict.fromkeys(["rows", "width", "start", "table_stride", "window"], "i32")
    special |= {"keys": "*i32"} if kernel is sampling.candidates_kernel else {}
    special |= dict.fromkeys(constants, "constexpr")
    types = {name: special.get(name, floats) for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind.startswith("*")}
    source = ASTSource(kernel, types, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
    assert built.asm["cubin"] and built.metadata.shared <= SHARED_MEMORY, built.metadata.shared
    print(kernel.__name__)


if __name__ == "__main__":
    # A launch turns an integer argument that is 1 into a constant.
    build(head.statistics_kernel, "*fp32", {"BLOCK": head.BLOCK, "rows": 1}, 8)
    build(head.gradient_kernel, "*fp32", {"BLOCK": head.BLOCK}, 8)
    build(sampling.candidates_kernel, "*fp32", {"BLOCK": sampling.BLOCK}, 16)
    build(sampling.candidates_kernel, "*fp32", {"BLOCK": sampling.BLOCK, "keys": None, "floor": None, "rows": 1}, 16)
    build(decoding.attention_kernel, "*bf16", decoding.kernel_shape(16, 8, 128, 16, torch.bfloat16), 4)
    plain = {"window": 1, "softcap": None, "sinks": None}
    build(decoding.attention_kernel, "*fp32", decoding.kernel_shape(5, 5, 8, 16, torch.float32) | plain, 4)
