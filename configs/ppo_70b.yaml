# PPO for Qwen2.5-72B-Instruct on GSM8K, on 8 nodes of 8 GPUs of 80 GB: tp=8 x dp=8.
# This recipe has not been run at its full size, so its settings are a starting point.
# Tensor-parallel peers share a node. All nodes must see the same output_dir. On each node:
#
#   torchrun --nnodes 8 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29400 \
#     -m rlhf_trainer train ppo_70b

algorithm: ppo
epochs: 10

model:
  name: Qwen/Qwen2.5-72B-Instruct
  activation_checkpointing: true

data:
  train: {path: openai/gsm8k, name: main, split: train}
  eval: {path: openai/gsm8k, name: main, split: test}
  prompt_template: '{question} Work it out step by step, then give the final number after "####".'
  chat: true
  label_column: answer
  max_prompt_tokens: 512

reward:
  sources:
    - {builtin: gsm8k, strict: true}

rollout: {prompts_per_step: 1024, max_new_tokens: 1024}
kl: {reward_coef: 0.001}
advantage: {lam: 1.0}
update: {minibatches: 4}
optimizer: {lr: 5e-7, warmup_steps: 10}  # the actor is frozen for the first 5
critic: {lr: 5e-6, pretrain_steps: 5}
parallel: {tp: 8, sequence: true, timeout_s: 3600}
checkpoint: {every: 10}
eval: {every: 10, temperature: 0}
