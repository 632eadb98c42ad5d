# German to English on WMT24++, at the paper's settings for sampling, voting and DPO.
# accelerate launch -m latentgrm self-improve translation
output_dir: runs/self_improve_translation
model: Qwen/Qwen2.5-1.5B-Instruct
extract: boxed

data:
  train: google/wmt24pp:en-de_DE
  columns: prompt=target,reference=source
  test_fraction: 0.2
  template: "Translate this German text into English. Put the translation inside \\boxed{}.\n\n{prompt}"

sampling: {n: 64, temperature: 0.7, top_p: 0.9, max_tokens: 512, backend: vllm}

voting:
  encoder: princeton-nlp/unsup-simcse-bert-base-uncased
  min_cluster_size: 5
  min_samples: 3
  rejected_from: cluster

dpo:
  beta: 0.4
  learning_rate: 1.0e-6
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  num_train_epochs: 4
  per_device_train_batch_size: 4
