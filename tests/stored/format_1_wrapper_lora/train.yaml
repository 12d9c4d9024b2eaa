algorithm: ppo
steps: 2
output_dir: run
model: {name: toy, random_init: true, lora: {rank: 2}}
data: {train: toy/prompts.jsonl}
rollout: {prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 3}
reward:
  sources: [{function: "toy/rewards.py:counting"}]
kl: {reward_coef: 0.01}
update: {minibatches: 2}
optimizer: {lr: 2.0e-3}
critic: {lr: 2.0e-3}
