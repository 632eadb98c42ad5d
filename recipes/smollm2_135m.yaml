# A small pretrained chat model through every stage on OpenRubrics, under LoRA. It runs on a CPU if you
# give it a few records: `--data.train FILE --data.validation FILE`.
output_dir: runs/smollm2_135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, lora_alpha: 32, lora_dropout: 0.0}

data:
  train: OpenRubrics/OpenRubrics
  revision: 0b579f8aeeff55388f276e9438942ab0a512f0ec

judge:
  noise_scale: 0.3
  max_steps: 192

trainer:
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 1.0e-3
  activation_checkpointing: false
  num_train_epochs: 1

stage1:
  anchor_weight: 1.0
  eval_strategy: "no"
anchor: {}

stage2:
  num_train_epochs: 3
  eval_strategy: epoch

interpreter:
  eval_strategy: "no"
