# Every stage in a few minutes on a CPU. It shows the steps: 16 test sentences measure little.
output_dir: runs/self_improve_cpu
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 8, lora_alpha: 16, lora_dropout: 0.0}

data:
  train: shipped:self_improve/french.tsv
  test_fraction: 0.4
  template: "Translate this French sentence into English: {prompt}"

sampling: {n: 8, max_tokens: 24}
voting: {min_cluster_size: 3, min_samples: 2}

dpo:
  learning_rate: 2.0e-4
  num_train_epochs: 1
  per_device_train_batch_size: 2
  activation_checkpointing: false
  save_strategy: "no"
