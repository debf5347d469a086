# Trains LoRA adapters on Llama 3.3 70B, whose blocks are held in 4 bits: data=chats.jsonl
# Its weights need access on the hub. finetune_from_model= also takes a copy that bitsandbytes has saved in NF4.
extends: qwen3_32b_qlora
model:
  arch: llama3_70b
checkpoint:
  finetune_from_model: meta-llama/Llama-3.3-70B-Instruct
