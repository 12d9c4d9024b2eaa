# distilgpt2 learns to finish the first sentence of a review positively, as judged by a sentiment classifier.
# The classifier also likes an empty reply, so a second source pays for each of the first ten tokens.
# The prompts are model-written openers crossed with subjects; the held-out ones share neither with the training ones.
algorithm: ppo
steps: 26
model:
  name: distilbert/distilgpt2
data:
  train: reviews/train.jsonl
  eval: reviews/eval.jsonl
rollout:
  prompts_per_step: 12
  samples_per_prompt: 4
  max_new_tokens: 18
  stop: [".", "!", "\n"]
reward:
  sources:
    - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
      name: positive
      offset: -0.5  # so that a pass, which is a score of 1, needs both sources
    - {function: "reviews/rewards.py:keeps_writing", kwargs: {tokens: 10}}
  missing_eos_penalty: 0.3
kl: {reward_coef: 0.02}
advantage: {critic_lam: 1.0}
update: {minibatches: 2}
optimizer: {lr: 9.0e-5, schedule: linear, warmup_steps: 2}
critic: {shared: true, lr: 7.0e-4, coef: 5, clip: 1.0}
eval: {samples_per_prompt: 3}
checkpoint: {every: 0}
