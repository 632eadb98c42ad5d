# A pretrained backbone under LoRA, on constraints over real sentences, for one GPU. `prepare.py` makes the data.
# `make gpu-check` runs it as it is, and with the paper's Stage 1, with and without the anchor.
output_dir: runs/sentences
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 64, lora_alpha: 128, lora_dropout: 0.0}

data:
  train: runs/sentence_data/train.jsonl
  validation: runs/sentence_data/validation.jsonl
  test: runs/sentence_data/test.jsonl

judge:
  template: "{instruction}\nRubric:\n{rubric}\nResponse A:\n{response_a}\nResponse B:\n{response_b}"
  noise_scale: 0.3
  max_steps: 80
  max_prompt_tokens: 1024
  rubric_source: recipes/sentences/prepare.py

targets: direct
chunking: {method: blockwise, rate: 10}

trainer:
  max_steps: 5000
  global_batch_size: 32
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 32
  learning_rate: 5.0e-4
  surprise_weight: 4.0
  activation_checkpointing: false
  eval_steps: 0.125

stage2:
  kl_weight: 4.0
  noisy_targets: false

verdict_only: {}
explicit: {}
