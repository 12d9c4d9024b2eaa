"""Training on high-entropy tokens only. Run: rlhf-trainer train examples/high_entropy.yaml

Wang et al. 2025, "Beyond the 80/20 Rule", found that the few tokens at which the policy hesitates carry the learning.
"""


def forking_tokens(rewards, mask, groups, entropy, log_metric, share):
    """GRPO's advantage for the `share` of the step's tokens that have the most entropy, and 0 for the others."""
    totals = rewards.sum(dim=1)
    advantages = totals.clone()
    for group in groups.unique():
        own = totals[groups == group]
        advantages[groups == group] = (own - own.mean()) / (own.std(correction=0) + 1e-4)

    ranked = entropy[mask].sort(descending=True).values
    threshold = ranked[max(int(share * len(ranked)) - 1, 0)]
    log_metric("entropy_threshold", threshold)
    return advantages[:, None] * (entropy >= threshold)
