# Trains LoRA adapters on Qwen3 8B, on the replies in your conversations: data=chats.jsonl
# finetune_from_model= takes any other dense Qwen3, such as Qwen/Qwen3-4B.
extends: smollm2_lora
model:
  arch: qwen3_8b
task:
  tokens_per_sample: 2048
dataset:
  batch_size: 16
optimization:
  update_freq: 1
  lr: 1.0e-4
checkpoint:
  finetune_from_model: Qwen/Qwen3-8B
