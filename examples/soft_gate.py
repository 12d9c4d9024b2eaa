"""A soft gate in place of the clip. Run: rlhf-trainer train examples/soft_gate.yaml

This is the loss of Gao et al. 2025, "Soft Adaptive Policy Optimization".
"""

import torch


def soft_gate(logp, old_logp, advantages, log_metric, tau_positive, tau_negative):
    """At a ratio of 1 it has PPO's gradient, which fades as the ratio moves away: the faster, the larger tau is."""
    ratio = (logp - old_logp).clamp(-20, 20).exp()
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    gate = torch.sigmoid(tau * (ratio - 1))
    log_metric("gate_slope", 4 * gate * (1 - gate))
    return -advantages * gate * 4 / tau
