"""The cluster recipes at their real shapes, as one rank of torch's fake process group, without any values."""

import math
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from rlhf_trainer.config.loader import load_config
from rlhf_trainer.learner import fsdp, learner
from rlhf_trainer.learner.footprint import Device, Footprint, RunSizes
from rlhf_trainer.learner.layouts import Planner
from rlhf_trainer.learner.pipeline import PipelineBackend
from rlhf_trainer.parallel.grid import Grid
from rlhf_trainer.parallel.mesh import Axis, Mesh, open_mesh
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.specs import memory_settings, read_specs
from rlhf_trainer.run.wiring import execution_for, training_for
from tests.support.large_models import RECIPES, save_without_weights

pytestmark = pytest.mark.slow

GPU_BYTES = 80 * 10**9


@pytest.fixture
def config(request, tmp_path):
    recipe = request.node.callspec.params["recipe"]
    return load_config(recipe, [f"model.name={save_without_weights(recipe, tmp_path)}"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_fits_by_the_estimate(config, recipe):
    gpus = RECIPES[recipe][0]
    planner = Planner(memory_settings(config), read_specs(config), gpus, config.data.max_prompt_tokens, GPU_BYTES, 8)
    assert planner.estimate(Grid.of(gpus, **config.parallel.axes)).fits


def _build(config, rank, size):
    """The bytes of the rank's state, and the model's parameters."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    try:
        with pytest.MonkeyPatch.context() as patch, open_mesh(timeout_s=60, **config.parallel.axes) as mesh:
            patch.setattr(Axis, "gather_objects", lambda axis, item: [item] * axis.size)
            patch.setattr(PipelineBackend, "_owns", lambda *_: True)
            patch.setattr(fsdp, "_device_mesh", unset_fake_temporarily()(fsdp._device_mesh))
            execution = execution_for(config, mesh, 1024)
            network, _ = learner.open_network(read_specs(config).actor, execution)
            with FakeTensorMode(allow_non_fake_inputs=True):
                backend = learner.fsdp_backend(execution)(
                    network, lambda _, shard: torch.empty(shard.local_shape), execution, training_for(config)
                )
                held = sum(4 * tensor.numel() for piece in backend.state() for tensor in piece.tensors.values())
            return held, sum(math.prod(shard.shape) for shard in network.shards.values())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_builds_the_state_that_the_estimate_counts(config, recipe, ranks):
    gpus, billions, _ = RECIPES[recipe]
    config = config.model_copy(update={"model": config.model.model_copy(update={"random_init": True})})
    settings, grid = memory_settings(config), Grid.of(gpus, **config.parallel.axes)
    sizes = RunSizes(settings, read_specs(config))
    footprint = Footprint(settings, sizes, Device("cuda", GPU_BYTES, torch.bfloat16), grid)
    for stage in {0, grid.pp - 1}:
        ((held, parameters),) = ranks.run(1, _build, config, stage * gpus // grid.pp, gpus)
        assert round(parameters / 1e9, 1) == billions
        assert held == pytest.approx(footprint.state(footprint.models[0][stage]), rel=0.01)


@pytest.mark.parametrize("recipe", ["grpo_30b_a3b", "grpo_235b_a22b"])
def test_it_reads_the_rows_of_its_data_set(config, recipe):
    rows = [{"problem": "What is $6 \\cdot 7$?", "answer": answer, "solution": ""} for answer in ("42", "")]
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"prompts_per_step": 2})})
    with closing(Inputs(config, Mesh(), dataset=rows)) as inputs:
        seen = inputs.tokenizer.decode(inputs.train[0].ids)
    assert seen.startswith(f"<bos><user>{rows[0]['problem']} ") and seen.endswith(" \\boxed{}.<eos><assistant>")
