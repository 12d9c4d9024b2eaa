import pytest
import torch

from rlhf_trainer.models import attention
from rlhf_trainer.packing import Segment

SEGMENTS = [Segment(0, 11), Segment(11, 9, 0, 11), Segment(20, 2, 0, 11), Segment(22, 13), Segment(35, 8, 22, 13)]


@pytest.mark.parametrize("window", [None, 1, 6, 15, 40])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_long_segments_attend_in_bands_as_under_one_mask(monkeypatch, window, softcap):
    values = torch.randn(43, 12, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    *inputs, upstream = values.requires_grad_().split([4, 2, 2, 4], dim=1)
    results = []
    for band in (4, 100):
        monkeypatch.setattr(attention, "_BAND", band)
        output = attention.PackedAttention(SEGMENTS, values.device)(0, *inputs, 0.3, window, softcap)
        results.append([output, *torch.autograd.grad(output, inputs, upstream)])
    torch.testing.assert_close(*results)
