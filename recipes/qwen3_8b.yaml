# Qwen3-8B with the hyperparameters of "Judging in Latent Space".
#   accelerate launch --multi_gpu --num_processes 8 -m latentgrm train recipes/qwen3_8b.yaml
output_dir: runs/qwen3_8b
model: Qwen/Qwen3-8B
lora: {r: 64, lora_alpha: 128, lora_dropout: 0.1}

data:
  train: OpenRubrics/OpenRubrics
  revision: 0b579f8aeeff55388f276e9438942ab0a512f0ec
  validation_fraction: 0.03

judge:
  rubric_source: OpenRubrics/RubricRM-8B-Rubric-v2

stage1:
  num_train_epochs: 3
  learning_rate: 3.0e-5
  global_batch_size: 64

stage2:
  num_train_epochs: 9
  learning_rate: 1.0e-5
  global_batch_size: 256
  warmup_steps: 70
  eval_strategy: epoch
  early_readouts: 0  # As in the paper. Remove this line to train the read-outs that adaptive thinking uses.
