# Trains LoRA adapters on the text part of Gemma 3 4B, on the replies in your conversations: data=chats.jsonl
# Accept its licence on the Hugging Face hub first. It overflows in fp16: on cards without bf16, add precision=fp32.
extends: qwen3_lora
checkpoint:
  finetune_from_model: google/gemma-3-4b-it
