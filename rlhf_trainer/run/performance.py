"""The metrics of time, throughput and memory."""

import time
from functools import cache

import torch

from rlhf_trainer.checkpoint.host_memory import peak_bytes
from rlhf_trainer.kernels.many_rows import multiply
from rlhf_trainer.run.wiring import Run
from rlhf_trainer.steps.base import StepResult
from rlhf_trainer.types import Metrics

# Dense bfloat16, from the data sheets, by a part of the name that the driver gives. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}
_CUDA_MATRIX_SIZE = 4096  # large enough to keep a card busy


def performance_metrics(run: Run, result: StepResult, seconds: float) -> Metrics:
    """Collective."""
    mesh, samples, execution = run.mesh, result.samples, run.models.actor.execution
    dtype = execution.dtype
    own = (run.supervisor.seconds | {"step": seconds}, run.models.take_flops(), _peak_bytes(mesh.device))
    times, flops, peaks = zip(*mesh.world.gather_objects(own), strict=True)
    # A rank that is early waits in the next stage, so the slowest rank's time is a stage's cost.
    stages = {stage: max(each.get(stage, 0.0) for each in times) for stage in times[0]}
    responses = len(samples.responses.values)
    tokens = responses + int(samples.prompt_lengths.sum())
    metrics = {f"timing_s/{stage}": value for stage, value in stages.items()}
    for stage, value in stages.items() if tokens else ():
        metrics[f"timing_per_token_ms/{stage}"] = 1000 * value / (responses if stage == "gen" else tokens)
    device_seconds = stages["step"] * mesh.world.size
    if peak := peak_rate(mesh.device, dtype):
        metrics["perf/mfu_peak"] = sum(flops) / device_seconds / peak
    return metrics | {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": stages["step"],
        "perf/throughput": result.metrics.get("rollout/drawn_tokens", tokens) / device_seconds,
        "perf/mfu": sum(flops) / device_seconds / matmul_rate(mesh.device, dtype, execution.fast.many_rows),
        "perf/max_memory_gb": max(peaks) / 1e9,
    }


def peak_rate(device: torch.device, dtype: torch.dtype) -> float | None:
    """FLOP/s by the data sheet, where that is known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype == torch.bfloat16 else ""
    return next((1e12 * rate for part, rate in _PEAK_TFLOPS.items() if part in name and "MIG" not in name), None)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, many_rows: bool = False) -> float:
    """The FLOP/s of a square matrix product as the run computes it, measured once: the best of a few."""
    size = _CUDA_MATRIX_SIZE if device.type == "cuda" else 768 if dtype == torch.float32 else 128
    matrix = torch.linspace(-1, 1, size * size, device=device).sin().view(size, size).to(dtype)
    best = float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (multiply(matrix, matrix.T) if many_rows else matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _peak_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_bytes()
