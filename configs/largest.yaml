# SmolLM2-135M-Instruct learns to pick the largest of four numbers, with GRPO and a verifiable reward.
# Each row begins the answer with "The largest is", so the model gives a number from the start. It has to learn which.
# The set `six` has longer lists than any in training. largest/make.py wrote the rows.
algorithm: grpo
steps: 20
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: largest/train.jsonl
  eval: [largest/four.jsonl, largest/six.jsonl]
  system_prompt: Be brief.
rollout:
  prompts_per_step: 12
  samples_per_prompt: 8
  max_new_tokens: 4
  stop: ["."]
reward:
  sources:
    - {builtin: gsm8k, name: correct}
    - {builtin: regex, pattern: '^ \d\d$', name: format, weight: 0}  # only measured
kl: {loss_coef: 0}
optimizer: {lr: 3.0e-5, schedule: linear, warmup_steps: 3}
eval: {temperature: 0, pass_source: correct}
checkpoint: {every: 0}
