# Real pairs, untagged rubrics and free-form traces through every stage, on a CPU. `prepare.py` makes the data.
# An untrained backbone cannot learn to judge from so few pairs: for that, add
# `--from_scratch null --model NAME`, and lower the learning rate.
output_dir: runs/llmbar
seed: 0
from_scratch: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, max_position_embeddings: 4096}
lora: null

data:
  train: runs/llmbar_data/train.jsonl
  validation: runs/llmbar_data/validation.jsonl
  test: runs/llmbar_data/test.jsonl

judge:
  noise_scale: 0.3
  max_steps: 80
  max_prompt_tokens: 3584
  rubric_source: GPT-4, in LLMBar's Metrics evaluator

trainer:
  num_train_epochs: 1
  per_device_train_batch_size: 4
  learning_rate: 3.0e-3
  activation_checkpointing: false

stage1:
  anchor_weight: 1.0
  eval_strategy: "no"
anchor: {}

stage2:
  num_train_epochs: 3
  eval_strategy: epoch

interpreter: {}
