"""`transformers` on one device, with its fastest settings. Each call is a process of its own, and prints JSON.

python -m benchmarks.card_peers MODEL FORM DEVICE [tiny]
"""

import json
import sys
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FORMS = ("eager", "compiled", "Liger")
LORA_RANK = 16
# Memory allowing, each is timed, and the best counts.
_MICRO_BATCH_SIZES = (4, 8, 16)


class Shape(NamedTuple):
    layers: int
    dim: int
    ffn_dim: int
    heads: int
    kv_heads: int
    vocab: int
    length: int
    samples: int
    """In an update."""


SHAPES = {
    "gpt2_xl": Shape(48, 1600, 6400, 25, 25, 50257, 1024, 64),
    "qwen2_5_7b_lora": Shape(28, 3584, 18944, 28, 4, 152064, 1024, 16),
}


def shape_of(model: str, is_tiny: bool) -> Shape:
    return Shape(1, 56, 64, 7, 7 if model == "gpt2_xl" else 1, 128, 16, 4) if is_tiny else SHAPES[model]


class _Gpt2WithLiger(nn.Module):
    """Liger has no patch for GPT-2, so its norm and its fused head are put in by hand."""

    def __init__(self, model: Any) -> None:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerLayerNorm

        super().__init__()
        self.model, self.loss = model, LigerFusedLinearCrossEntropyLoss()
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.LayerNorm):
                model.set_submodule(name, LigerLayerNorm(model.config.n_embd, module.eps, bias=True))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        hidden = self.model.transformer(input_ids).last_hidden_state[:, :-1].flatten(0, 1)
        return {"loss": self.loss(self.model.lm_head.weight, hidden.bfloat16(), labels[:, 1:].flatten())}


def _gpt2(shape: Shape, form: str) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    config: dict[str, Any] = dict.fromkeys(
        ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0
    )
    config |= {"n_layer": shape.layers, "n_embd": shape.dim, "n_inner": shape.ffn_dim, "n_head": shape.heads}
    config |= {"vocab_size": shape.vocab, "activation_function": "gelu_pytorch_tanh", "use_cache": False}
    model = GPT2LMHeadModel(GPT2Config(**config))
    return _Gpt2WithLiger(model) if form == "Liger" else model


def _qwen_with_lora(shape: Shape, form: str) -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Qwen2Config

    if form == "Liger":
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2()
    config: dict[str, Any] = {"num_hidden_layers": shape.layers, "hidden_size": shape.dim, "vocab_size": shape.vocab}
    config |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "use_cache": False}
    model = AutoModelForCausalLM.from_config(
        Qwen2Config(**config, intermediate_size=shape.ffn_dim), dtype=torch.bfloat16
    )
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    # By default peft keeps adapters in fp32, and converts every activation for them.
    adapted: nn.Module = get_peft_model(model, lora, autocast_adapter_dtype=False)
    return adapted


def measure(name: str, form: str, device: torch.device, shape: Shape) -> dict[str, Any]:
    with device:
        model = (_gpt2 if name == "gpt2_xl" else _qwen_with_lora)(shape, form).train()
        ids = torch.randint(shape.vocab, (shape.samples, shape.length))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, is_card = torch.optim.AdamW(trained, 1e-5, fused=True), device.type == "cuda"
    if form == "compiled":  # Block by block, which compiles one for all and takes a fraction of the time.
        for blocks in (each for each in model.modules() if isinstance(each, nn.ModuleList)):
            for block in blocks:
                block.compile(dynamic=False)
        inner: Any = getattr(model, "get_base_model", lambda: model)()
        inner.loss_function = torch.compile(inner.loss_function, dynamic=False)

    def seconds_per_update(size: int) -> float:
        start = time.perf_counter()
        for micro_batch in ids.split(size):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(input_ids=micro_batch, labels=micro_batch)["loss"]
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the card.
        return time.perf_counter() - start

    results = []
    for size in (size for size in _MICRO_BATCH_SIZES if size <= shape.samples):
        try:
            seconds_per_update(size)
            if is_card:
                torch.cuda.reset_peak_memory_stats(device)
            seconds = min(seconds_per_update(size) for _ in range(2))
        except torch.OutOfMemoryError:
            break
        peak = torch.cuda.max_memory_allocated(device) if is_card else None
        results.append({"tokens_per_second": ids.numel() / seconds, "peak_bytes": peak, "micro_batch_size": size})
    return max(results, key=lambda result: result["tokens_per_second"] or 0, default={"absent": "out of memory"})


if __name__ == "__main__":
    name, form, device, *rest = sys.argv[1:]
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    try:
        print(json.dumps(measure(name, form, torch.device(device), shape_of(name, "tiny" in rest))))
    except ModuleNotFoundError as error:
        print(json.dumps({"absent": f"{error.name} is not installed"}))
