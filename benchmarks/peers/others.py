"""The peers, each with its fastest settings. Both ranks call a function to get their part of it."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.peers.layers import build, mean_loss, unit_count
from benchmarks.peers.setting import LR, SAMPLES, Setting, Update, adamw


def transformers_alone(setting: Setting, size: int) -> Update:
    from transformers import GPT2LMHeadModel

    if setting.rank:
        return lambda: 0.0
    loaded: Any = GPT2LMHeadModel.from_pretrained(setting.folder / "model", attn_implementation="sdpa")
    model = loaded.train()
    for parameter in model.parameters():  # Out of the mapped file, and onto the device's meter.
        parameter.data = parameter.data.to(setting.device, copy=True)
    optimizer = adamw(model.parameters())

    def update() -> float:
        total = torch.zeros((), device=setting.device)
        for inputs, targets in zip(*(tensor.split(size) for tensor in setting.batch)):
            with setting.autocast():
                loss = mean_loss(model(inputs).logits, targets) * len(inputs) / SAMPLES
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return update


def torch_pipeline(setting: Setting, cuts: Sequence[int], first: int, size: int) -> Update:
    """1F1B for one cut, and ZBV for three. Rank `first` has the embedding."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble

    spans, group = list(pairwise([0, *cuts, unit_count(setting.shape)])), setting.groups[first]
    place = setting.rank ^ first
    own = [place] if len(cuts) == 1 else [place, 3 - place]
    units = build(setting, [index for stage in own for index in range(*spans[stage])])
    edges = [0, len(range(*spans[own[0]])), len(units)]
    modules = [_Autocast(setting, *units[start:stop]) for (start, stop), _ in zip(pairwise(edges), own)]
    stages = [
        PipelineStage(module, stage, len(spans), setting.device, group=group) for module, stage in zip(modules, own)
    ]

    def share_of_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return mean_loss(logits.float(), targets) * size / SAMPLES

    # torch scales gradients stage by stage, so a matrix that two stages of a rank share would be scaled twice.
    schedule: Any = (
        Schedule1F1B(stages[0], SAMPLES // size, share_of_loss, scale_grads=False)
        if len(cuts) == 1
        else ScheduleZBVZeroBubble(list(stages), SAMPLES // size, share_of_loss, scale_grads=False)
    )
    optimizer = adamw(nn.ModuleList(units).parameters())
    end: Any = units[-place]
    # torch leaves the two copies of a tied matrix to drift apart.
    tied = (end.logits if place else end.wte).weight if setting.shape.tied and len(cuts) == 1 else None

    def update() -> float:
        losses: list[torch.Tensor] = []
        given = {"target": setting.batch[1], "losses": losses} if len(spans) - 1 in own else {}
        schedule.step(*setting.batch[: 0 in own], return_outputs=False, **given)
        if tied is not None:
            dist.all_reduce(tied.grad, group=group)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses)

    return update


def ddp(setting: Setting, first_share: int, size: int) -> Update:
    whole = nn.Sequential(*build(setting, range(unit_count(setting.shape))))
    model = nn.parallel.DistributedDataParallel(whole, process_group=setting.groups[0], gradient_as_bucket_view=True)
    return _data_parallel(
        setting, model, first_share, size, lambda is_last: nullcontext() if is_last else model.no_sync()
    )


def fsdp2(setting: Setting, first_share: int, size: int) -> Update:
    """Weights are gathered, and gradients reduced, once an update."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model: Any = nn.Sequential(*build(setting, range(unit_count(setting.shape))))
    narrow = torch.bfloat16 if setting.shape.precision == "bf16" else None
    mesh, policy = (
        DeviceMesh.from_group(setting.groups[0], setting.device.type),
        MixedPrecisionPolicy(narrow, torch.float32),
    )
    for module in [*model[1:-1], model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)

    def prepare(is_last: bool) -> Any:
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        return nullcontext()

    return _data_parallel(setting, model, first_share, size, prepare)


def fairscale_pipe(setting: Setting, cut: int, size: int) -> Update:
    """It is one process, so rank 0 borrows the other's cores or card."""
    from fairscale.nn import Pipe

    if setting.rank:
        return lambda: 0.0
    units = nn.Sequential(*(_Autocast(setting, unit) for unit in build(setting, range(unit_count(setting.shape)))))
    model = Pipe(
        units, [cut, len(units) - cut], devices=list(setting.devices), chunks=SAMPLES // size, checkpoint="never"
    )
    optimizer, threads, own = adamw(model.parameters()), torch.get_num_threads(), os.sched_getaffinity(0)

    def update() -> float:
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        torch.set_num_threads(2 * threads)
        logits = model(setting.batch[0])
        loss = mean_loss(logits.float(), setting.batch[1].to(logits.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        os.sched_setaffinity(0, own)
        torch.set_num_threads(threads)
        return loss.item()

    return update


def deepspeed_pipeline(setting: Setting, cut: int, size: int) -> Update:
    import deepspeed

    class CutByHand(deepspeed.PipelineModule):
        def _partition_layers(self, method: str) -> None:
            self.parts = [0, cut, unit_count(setting.shape)]
            self._set_bounds(*self.parts[setting.rank : setting.rank + 2])

    deepspeed.init_distributed()
    units = [_Autocast(setting, unit) for unit in build(setting, range(unit_count(setting.shape)))]
    module = CutByHand(units, num_stages=2, loss_fn=mean_loss)
    config = {
        "train_batch_size": SAMPLES,
        "train_micro_batch_size_per_gpu": size,
        "steps_per_print": 10**9,
        "gradient_clipping": 0.0,
    }
    optimizer = torch.optim.AdamW(module.parameters(), LR, weight_decay=0.0, fused=True)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    return lambda: engine.train_batch(zip(*(tensor.split(size) for tensor in setting.batch))).item() * setting.rank


class _Autocast(nn.Sequential):
    def __init__(self, setting: Setting, *units: nn.Module) -> None:
        super().__init__(*units)
        self._autocast = setting.autocast

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with self._autocast():
            return super().forward(x)


def _data_parallel(setting: Setting, model: nn.Module, first_share: int, size: int, around: Any) -> Update:
    own = slice(first_share, None) if setting.rank else slice(first_share)
    micro_batches = list(zip(*(tensor[own].tensor_split(-(-len(tensor[own]) // size)) for tensor in setting.batch)))
    optimizer = adamw(model.parameters())

    def update() -> float:
        total = torch.zeros((), device=setting.device)
        for number, (inputs, targets) in enumerate(micro_batches, 1):
            with around(number == len(micro_batches)):
                with setting.autocast():
                    loss = mean_loss(model(inputs), targets) * len(inputs) / SAMPLES
                (2 * loss).backward()  # They average over the ranks.
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return update
