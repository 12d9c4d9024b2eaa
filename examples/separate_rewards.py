"""Normalising each reward apart. Run: rlhf-trainer train examples/separate_rewards.yaml

In a sum, the source with the widest spread decides every group. Liu et al. 2026, "GDPO", standardise each one first.
"""

import torch


def apart(scores, groups, weights, log_metric):
    """`scores` has a tensor for each source, with NaN where that source gave a sample no value."""
    advantages = torch.zeros(len(groups))
    for name, weight in weights.items():
        for group in groups.unique():
            rated = (groups == group) & scores[name].isfinite()
            if rated.any():
                values = scores[name][rated]
                advantages[rated] += weight * (values - values.mean()) / (values.std(correction=0) + 1e-4)
                log_metric(f"{name}/spread", values.std(correction=0))
    return advantages
