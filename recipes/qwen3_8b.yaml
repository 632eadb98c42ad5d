# Qwen3-8B with the hyperparameters of "Judging in Latent Space". Values marked `ours` are not the paper's.
#   latentgrm train qwen3_8b --dry-run --num-processes 8
#   accelerate launch --multi_gpu --num_processes 8 -m latentgrm train qwen3_8b
output_dir: runs/qwen3_8b
seed: 42
model: Qwen/Qwen3-8B
dtype: bfloat16
lora: {r: 64, lora_alpha: 128, lora_dropout: 0.1}  # Stage 1's. Using it for other stages is ours.

data:
  train: OpenRubrics/OpenRubrics
  revision: 0b579f8aeeff55388f276e9438942ab0a512f0ec
  validation_fraction: 0.03  # Ours: the paper holds nothing out.
  test_fraction: 0.03  # Ours.

judge:
  top_k: 10
  noise_scale: 1.0
  max_steps: 256

chunking: {rate: 8, method: semantic}

trainer:  # Stage 1's settings. Wherever another stage inherits one, that choice is ours.
  bf16: true
  num_train_epochs: 3
  learning_rate: 3.0e-5
  global_batch_size: 64
  warmup_steps: 0.05
  lr_scheduler_type: linear
  weight_decay: 0.01
  per_device_train_batch_size: 2  # Ours. It changes memory and speed, not the global batch.

stage2:
  num_train_epochs: 9
  learning_rate: 1.0e-5
  global_batch_size: 256
  warmup_steps: 70  # The shape is ours: the paper warms up logarithmically, and ends at a tenth of the rate.
  early_readouts: 0  # Remove this line to train the read-outs that adaptive thinking uses.
  eval_strategy: epoch  # Ours: the best epoch is kept.

# The baselines. Ours: they train as Stage 1 does.
verdict_only: {}
explicit: {}

interpreter:
  num_train_epochs: 2
  learning_rate: 1.0e-5
  global_batch_size: 32
interpreter_lora: {r: 32, lora_alpha: 64, lora_dropout: 0.05}  # The alpha is ours.
