# The recipe `largest` with PPO, whose critic shares the actor's trunk.
extends: largest.yaml
algorithm: ppo
rollout: {prompts_per_step: 16, samples_per_prompt: 4}
reward: {missing_eos_penalty: 0.2}  # without it, PPO drifts to answers that are right but do not end
kl: {reward_coef: 0}
critic: {shared: true, lr: 1.0e-3}
advantage: {lam: 1.0}
update: {minibatches: 1}
