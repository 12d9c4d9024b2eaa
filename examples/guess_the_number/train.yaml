# A game from TextArena. Run: pip install textarena && rlhf-trainer train examples/guess_the_number/train.yaml
algorithm: grpo
steps: 20
output_dir: runs/guess_the_number

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

data:
  train: games.jsonl  # a seed decides the hidden number, so the samples of a group play the same game
  prompt_template: "Let us play {game}. Reply with one number and nothing else.\n\n"  # the game's rules follow
  chat: true

rollout:
  environment: arena.py:Game
  prompts_per_step: 4
  max_turns: 11  # an episode that is cut off before the game ends earns 0
  max_turn_tokens: 24
  max_new_tokens: 640
  stop: ["\n"]

optimizer: {lr: 1.0e-5}
