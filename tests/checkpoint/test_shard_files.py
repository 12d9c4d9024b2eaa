"""Boxes against plain indexing, and a learner's state from one layout to another."""

import itertools
import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from rlhf_trainer.checkpoint import shard_files
from rlhf_trainer.checkpoint.learners import LearnerFiles
from rlhf_trainer.checkpoint.shard_files import ShardReader
from rlhf_trainer.checkpoint.tensor_files import TensorFile, read_box
from rlhf_trainer.config.schema import Config
from rlhf_trainer.errors import UsageError
from rlhf_trainer.learner.backend import STATE_KINDS
from rlhf_trainer.parallel.mesh import open_mesh
from rlhf_trainer.parallel.shards import Shard
from tests.support.learners import load_learner
from tests.support.models import tiny_tokenizer

WHOLE = torch.arange(120.0).view(4, 6, 5)
SHARD = Shard((4, 6, 5), (((1, 4),), ((0, 2), (4, 5)), ((0, 1), (3, 5))))
HELD = WHOLE[1:4][:, [0, 1, 4]][:, :, [0, 3, 4]]


def test_a_shard_has_spans_on_any_dimensions():
    assert SHARD.local_shape == HELD.shape and torch.equal(SHARD.cut(WHOLE), HELD)
    assert torch.equal(SHARD.narrow(1, 1, 3).cut(WHOLE), HELD[:, 1:3])
    assert [torch.equal(box.cut(WHOLE), HELD[index]) for box, index in SHARD.boxes()] == [True] * 4


def test_every_flat_run_is_a_few_shards():
    for start, stop in itertools.combinations(range(HELD.numel() + 1), 2):
        shards = SHARD.flat_run(start, stop)
        assert len(shards) <= 5
        assert torch.equal(torch.cat([shard.cut(WHOLE).flatten() for shard in shards]), HELD.flatten()[start:stop])


def test_a_file_is_written_in_blocks_and_any_box_of_it_is_read(tmp_path):
    tensors = {"odd": torch.ones(3, dtype=torch.bool), "whole": WHOLE, "scalar": torch.tensor(7), "none": torch.ones(0)}
    file, path = TensorFile(tensors), tmp_path / "file.safetensors"
    file.write(
        path, [*(item for item in tensors.items() if item[0] != "whole"), *(("whole", b) for b in WHOLE.split(3))]
    )
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    for index in itertools.product(*([slice(0, size), slice(1, 3)] for size in WHOLE.shape)):
        assert torch.equal(read_box(path, file.offsets["whole"], WHOLE.shape, index), WHOLE[index])


def numbered(kind, name, shard):
    """A state in which a value from another place, parameter or kind would show."""
    first = 100_000 * STATE_KINDS.index(kind) + sum(name.encode())
    return shard.cut(first + torch.arange(float(math.prod(shard.shape))).view(shard.shape))


def save_and_restore(model, layout, folder, earlier):
    """Saves into `folder`, and restores from `earlier` and then from there. Returns what each restore read."""
    config = Config.model_validate({"model": {"name": model, "dtype": "float32"}, "parallel": layout})
    with open_mesh(config.parallel.tp, 240) as mesh:
        learner = load_learner(config, mesh, 16)
        learner.backend.restore(numbered)
        files = LearnerFiles({"actor": learner}, tiny_tokenizer(), STATE_KINDS)
        if mesh.is_main:
            files.write_shared(folder)
        mesh.world.barrier()
        files.write_own(folder, lambda: None)
        mesh.world.barrier()
        reads = []
        for source in (earlier, folder):
            learner.backend.restore(lambda kind, name, shard: torch.zeros(shard.local_shape))
            with mock.patch.object(shard_files, "read_box", wraps=read_box) as spy:
                learner.backend.restore(ShardReader(source / "actor", 2).read)
            for piece in learner.backend.state():
                assert all(torch.equal(t, numbered(k, piece.name, piece.shard)) for k, t in piece.tensors.items())
            for name, weight in learner.backend.weights().items():
                assert torch.equal(weight, numbered("weight", name, learner.network.shards[name])), name
            values = sum(math.prod(s.stop - s.start for s in call.args[3]) for call in spy.call_args_list)
            reads.append(({call.args[0].name for call in spy.call_args_list}, values))
        learner.backend.close()
        return reads, 3 * sum(math.prod(shard.shape) for shard in learner.network.shards.values())


def zero(stage, tp=1):
    return {"backend": "deepspeed", "zero_stage": stage, "tp": tp}


def test_each_value_is_saved_once_and_read_about_once_on_any_layout(ranks, tiny_model, tmp_path):
    model = tiny_model("gpt2", max_position_embeddings=8)  # its fused projection has three spans on each rank
    layouts = [(4, {"tp": 2}), (3, zero(3)), (4, zero(2, tp=2)), (3, zero(0)), (2, zero(1)), (3, {})]
    for number, (size, layout) in enumerate(layouts):
        folder, earlier = tmp_path / str(number), tmp_path / str(max(number - 1, 0))
        results = ranks.run(size, save_and_restore, model, layout, folder, earlier)
        state, tp = results[0][1], layout.get("tp", 1)
        assert sum(t.numel() for file in folder.glob("actor/*.safetensors") for t in load_file(file).values()) == state
        for restore in (0, 1):  # tensor-parallel peers each read the norms, which they all hold
            assert state <= sum(reads[restore][1] for reads, _ in results) <= state * (1.05 if tp > 1 else 1)
        if tp == 1:
            assert [reads[1][0] for reads, _ in results] == [{f"rank{rank:05d}.safetensors"} for rank in range(size)]

    with pytest.raises(UsageError, match=r"no weight/body\.ln_f\.weight of shape \[41\].*another model"):
        ShardReader(folder / "actor", 2).read("weight", "body.ln_f.weight", Shard.whole([41]))
