extends: debug
algorithm: grpo
reward:
  sources:
    - {function: ../configs/toy/rewards.py:counting}
    - {builtin: length}
advantage:
  estimator: separate_rewards.py:apart
  kwargs: {weights: {counting: 1.0, length: 0.2}}
  whiten: true
kl: {reward_coef: 0}  # the estimator reads the sources, so a penalty in the reward would not reach it
