extends: debug
algorithm: grpo
advantage:
  estimator: high_entropy.py:forking_tokens
  kwargs: {share: 0.5}  # the paper has 0.2, for responses of thousands of tokens
kl: {reward_coef: 0, loss_coef: 0}
