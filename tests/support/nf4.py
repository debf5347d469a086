"""Models that bitsandbytes itself quantises, through `transformers`."""

import warnings

import torch

from tests.support import any_model


def load(folder, **options):
    """Quantises the model as it loads if there are options, which are those of `BitsAndBytesConfig`."""
    from transformers import BitsAndBytesConfig

    usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    quantization = {"quantization_config": BitsAndBytesConfig(**usual | options)} if options else {}
    with warnings.catch_warnings(action="ignore"):
        model = any_model.load(folder, device_map="cpu", **quantization)
    # In evaluation mode, a CPU with AVX-512 would repack the weights for a kernel of its own that computes in bf16.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def save(folder, original, **options):
    load(original, **{"bnb_4bit_use_double_quant": True} | options).save_pretrained(folder)
    return folder


def dequantized(model):
    """Returns every parameter as the model before quantisation had it."""
    from bitsandbytes.functional import dequantize_4bit
    from transformers import Conv1D

    found = {}
    for name, parameter in model.named_parameters():
        if (state := getattr(parameter, "quant_state", None)) is None:
            found[name] = parameter.detach()
        else:
            values = dequantize_4bit(parameter.data, state)
            found[name] = values.T if model.get_submodule(name.removesuffix(".weight")).source_cls is Conv1D else values
    return found
