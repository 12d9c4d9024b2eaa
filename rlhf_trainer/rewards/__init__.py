"""From samples to scores: functions, built-ins, HTTP scorers, judges and reward models."""

from rlhf_trainer.rewards.labels import LabelCheck
from rlhf_trainer.rewards.scoring import PendingScores, Rewards

__all__ = ["LabelCheck", "PendingScores", "Rewards"]
