# A tiny Qwen3 from scratch, on restaurant descriptions that people wrote. It trains on two CPU cores.
# `restaurants/prepare.py` makes the data. Add `--explicit null --verdict_only null` for the judge alone.
output_dir: runs/restaurants
seed: 0
from_scratch: {vocab_size: 1536, hidden_size: 64, intermediate_size: 128, head_dim: 16}
lora: null
muon: true

data:
  train: runs/restaurant_data/train.jsonl
  validation: runs/restaurant_data/validation.jsonl
  test: runs/restaurant_data/test.jsonl

judge:
  template: "{instruction}\nRubric:\n{rubric}\nResponse A:\n{response_a}\nResponse B:\n{response_b}"
  noise_scale: 0.3
  max_steps: 40
  max_prompt_tokens: 512
  rubric_source: recipes/restaurants/prepare.py, from the labelled facts

calibration_tolerance: 0.003

targets: direct
chunking: {method: blockwise, rate: 10}

trainer:
  global_batch_size: 16
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 64
  learning_rate: 5.0e-3
  surprise_weight: 4.0
  activation_checkpointing: false
  logging_steps: 0.1
  eval_steps: 0.125

stage2:
  max_steps: 4000
  kl_weight: 4.0
  noisy_targets: false

explicit:
  max_steps: 4000
verdict_only:  # It learns slowly.
  max_steps: 32000
  eval_steps: 2000
