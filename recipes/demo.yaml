# A tiny Qwen3, trained from scratch through every stage on the generated task. No download, no GPU.
output_dir: runs/demo
seed: 0
from_scratch: {}
lora: null
muon: true  # AdamW needs several times as many steps to learn to compare two words.

data:
  generated: 10000
  test_fraction: 0.1
  validation_fraction: 0.112

judge:
  template: "{instruction}\nRubric:\n{rubric}\nResponse A:\n{response_a}\nResponse B:\n{response_b}"
  noise_scale: 0.3
  max_steps: 32
  max_prompt_tokens: 512
  rubric_source: latentgrm sample-data

trainer:
  global_batch_size: 8
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 64
  learning_rate: 4.0e-3
  activation_checkpointing: false
  logging_steps: 0.1
  save_steps: 0.25

verdict_only:  # As many examples as Stage 2 gets.
  max_steps: 2000
  global_batch_size: 16
  learning_rate: 3.0e-3
explicit:
  max_steps: 700

# A backbone trained from scratch knows nothing yet, so Stage 1 starts from the explicit judge. That one is
# so confident that the encoder's softmax would saturate: the anchor loss keeps it from collapsing.
start_from_explicit: true
stage1:
  max_steps: 100
  learning_rate: 1.0e-3
  anchor_weight: 1.0
  eval_strategy: "no"
anchor:
  max_steps: 200
  learning_rate: 3.0e-3

stage2:
  max_steps: 2000
  global_batch_size: 16
  learning_rate: 3.0e-3
  kl_weight: 4.0  # Few of a thought's tokens depend on the pair, and they must outweigh the read-outs' noise.

interpreter:
  max_steps: 2000
  learning_rate: 3.0e-3
  eval_strategy: "no"
