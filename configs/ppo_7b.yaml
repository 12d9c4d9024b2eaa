# PPO for Qwen2.5-7B-Instruct on GSM8K, on 8 GPUs of 80 GB, all data-parallel.
# This recipe has not been run at its full size, so its settings are a starting point.
#
#   rlhf-trainer check ppo_7b --devices 8
#   torchrun --nproc-per-node 8 -m rlhf_trainer train ppo_7b

algorithm: ppo
epochs: 10

model:
  name: Qwen/Qwen2.5-7B-Instruct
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

rollout: {prompts_per_step: 512, max_new_tokens: 1024}
kl: {reward_coef: 0.001}
advantage: {lam: 1.0}
update: {minibatches: 4}
optimizer: {lr: 1e-6}
critic: {lr: 1e-5, pretrain_steps: 5}
checkpoint: {every: 20}
eval: {every: 10, temperature: 0}
