# Trains LoRA adapters on Qwen3 32B, whose blocks are held in 4 bits: data=chats.jsonl
extends: qwen3_lora
model:
  arch: qwen3_32b
  quantize: nf4
checkpoint:
  finetune_from_model: Qwen/Qwen3-32B
