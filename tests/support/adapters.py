"""Adapters that peft itself makes and loads."""

import warnings

import torch

from tests.support.families import load_reference


def make_adapter(folder, base, rows=None, saving=None, **options):
    """Saves an adapter in which everything that learns has moved. Returns the folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(3)
    model = load_reference(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | options))
        for parameter in adapted.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * parameter.requires_grad)
        adapted.save_pretrained(folder, **saving or {})
    return folder


def load_adapter(folder, base, rows=None, **options):
    """Fails if peft misses a tensor, or has no use for one."""
    from peft import PeftModel

    model = load_reference(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(model, folder, **options)
        report = adapted.load_adapter(folder, "default", **options)
    unused = [key for key in report.unexpected_keys if ".modules_to_save." not in key]  # peft saves those twice.
    assert not (report.missing_keys or unused), report
    return adapted.eval()
