"""All that the planner knows of the devices and the job."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mpipe.config.settings import Optimizer, Precision
from mpipe.hardware.kernels import Kernels
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import Model, TensorSpec, count_parameters, model_tensors
from mpipe.optim.footprint import state_shapes
from mpipe.planner.cost.sorts import CostKey, width_of
from mpipe.planner.plan import Shard

ITEM_BYTES: dict[Precision, int] = {"fp32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Workload:
    architecture: Model
    tokens_per_sample: int
    samples: int
    """In one update. With a user's layers a batch is never cut, so it counts as a sample, and its samples as tokens."""
    memory_efficient: bool = False
    fp32_gradients: bool = False
    optimizer: Optimizer = field(default_factory=Optimizer)
    keeps_keys: bool = False
    """Attention keeps its keys and values, as in generating text."""

    @property
    def decoder(self) -> Architecture:
        assert isinstance(self.architecture, Architecture)
        return self.architecture

    @property
    def counted(self) -> str:
        return "samples" if isinstance(self.architecture, SequentialModel) else "tokens"

    @property
    def learns(self) -> bool:
        return isinstance(self.architecture, SequentialModel) or self.architecture.train_layers != 0

    @cached_property
    def usual_matrix(self) -> int:
        """Its elements."""
        return (
            self.largest_tensor
            if isinstance(self.architecture, SequentialModel)
            else self.decoder.dim * self.decoder.ffn_dim
        )

    def hidden_elements(self, micro_batch_size: int) -> int:
        return micro_batch_size * self.tokens_per_sample * self.decoder.dim

    @property
    def rotary_table_bytes(self) -> int:
        has_table = isinstance(self.architecture, Architecture) and self.architecture.rotary
        return 4 * self.tokens_per_sample * self.decoder.head_dim if has_table else 0

    def weight_precision(self, precision: Precision) -> Precision:
        """A user's layers keep fp32 weights, and compute under autocast."""
        return "fp32" if isinstance(self.architecture, SequentialModel) else precision

    def weight_bytes(self, spec: TensorSpec, rows: int, precision: Precision) -> int:
        return rows * spec.row_size * (spec.buffer_item_bytes or ITEM_BYTES[self.weight_precision(precision)])

    def gradient_precision(self, precision: Precision) -> Precision:
        is_narrow = self.memory_efficient and not (self.fp32_gradients and precision == "bf16")
        return precision if is_narrow else "fp32"

    def master_precision(self, precision: Precision) -> Precision:
        """Of the most exact copy of the weights, which is what a checkpoint stores."""
        return precision if self.memory_efficient else "fp32"

    def optimizer_tensors(self, spec: TensorSpec, rows: int, precision: Precision) -> list[int]:
        """The bytes of each tensor of state for so many rows, and of a master copy where there is one."""
        has_master = spec.trained and self.master_precision(precision) != self.weight_precision(precision)
        sizes = [math.prod(shape) for shape in state_shapes(self.optimizer, spec, rows).values()]
        return [4 * size for size in sizes + [rows * spec.row_size] * has_master]

    def state_bytes(self, precision: Precision) -> tuple[int, int, int]:
        """The weights, gradients and optimizer state of one copy of the model."""
        specs = model_tensors(self.architecture).values()
        return (
            sum(self.weight_bytes(spec, spec.shape[0], precision) for spec in specs),
            ITEM_BYTES[self.gradient_precision(precision)] * count_parameters(self.architecture, trained_only=True),
            sum(sum(self.optimizer_tensors(spec, spec.shape[0], precision)) for spec in specs),
        )

    def checkpoint_bytes(self, precision: Precision) -> int:
        """A master copy is stored in place of its 16-bit weights."""
        weights, _, optimizer = self.state_bytes(precision)
        replaced = count_parameters(self.architecture, trained_only=True) * (
            self.master_precision(precision) != self.weight_precision(precision)
        )
        return weights + optimizer - ITEM_BYTES[precision] * replaced

    @property
    def keeps_matrices_whole(self) -> bool:
        """Adafactor's statistics span a matrix, so one rank must update all of it."""
        return self.optimizer.name == "adafactor" and self.learns

    @cached_property
    def largest_tensor(self) -> int:
        return max(math.prod(spec.shape) for spec in model_tensors(self.architecture).values())

    def chunk_elements(self, preferred: int) -> int:
        """Scratch buffers shrink with the model, so that they never dominate a small budget."""
        return min(preferred, self.usual_matrix)

    @property
    def bucket_elements(self) -> int:
        """Shared gradients and weights travel this many at a time."""
        return self.chunk_elements(2**22)

    @property
    def host_chunk_elements(self) -> int:
        """What stays in a CPU's cache."""
        return self.chunk_elements(2**18)

    @property
    def staging_elements(self) -> int:
        """Gradients go to the host's optimizer, and weights come back, this many at a time."""
        return self.largest_tensor if self.keeps_matrices_whole else self.bucket_elements


class UnitCost(NamedTuple):
    """One micro-batch through one unit. Bytes leave out the unit's own weights and gradients."""

    forward_seconds: float
    backward_seconds: float
    held_bytes: int
    """From the forward pass until the backward pass, the input included."""
    forward_peak_bytes: int
    backward_peak_bytes: int


class Deferral(NamedTuple):
    """What changes in a `UnitCost` if the unit's weight gradients wait."""

    share: float
    """Of the backward pass's time, which goes with them."""
    held_bytes: int
    """From the backward pass until they are computed."""
    backward_peak_bytes: int
    working_bytes: int
    """Temporaries while they are computed."""


class Probe(NamedTuple):
    """What a cost is measured for."""

    sort: CostKey
    micro_batch_size: int
    width: int
    """Heads, FFN columns or vocabulary rows."""
    loss_chunk: int = 0
    """For the head, where a plan sets one."""

    @staticmethod
    def of(shard: Shard, sort: CostKey, size: int) -> "Probe":
        return Probe(sort, size, width_of(shard.share, sort), shard.loss_chunk or 0 if sort == "head" else 0)


class HostCosts(NamedTuple):
    """What offloading costs a device."""

    copy_bytes_per_second: float
    offloaded_step_seconds: float
    """For each parameter whose optimizer state alone is on the host, copies included."""
    streamed_step_seconds: float


UNMEASURED_HOST = HostCosts(1e10, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class DeviceProfile:
    label: str
    name: str
    precision: Precision
    budget_bytes: int
    costs: Mapping[Probe, UnitCost] = field(default_factory=dict)
    """A probe that did not fit is absent."""
    step_seconds_per_parameter: float = 0.0
    chunk_elements: int = 0
    """How many its optimizer would best take at a time."""
    fixed_bytes: int = 0
    """Allocated whatever the plan, such as cuBLAS's workspaces."""
    alignment: int = 1
    machine: int = 0
    is_cpu: bool = False
    process_bytes: int = 0
    """Host RAM that the worker takes before any tensor."""
    host: HostCosts | None = None
    """None if it has nowhere to offload to."""
    jitter: float = 0.0
    """How far one pass usually is from the typical one, as a share of it."""
    deferrals: Mapping[Probe, Deferral] = field(default_factory=dict)
    kernels: Kernels = field(default_factory=Kernels)

    def cost(self, probe: Probe) -> UnitCost | None:
        """Interpolated between the widths that were measured. None if it is beyond them."""
        if probe in self.costs:
            return self.costs[probe]
        known = sorted(other for other in self.costs if other._replace(width=probe.width) == probe)
        above = bisect_left(known, probe)
        if above == len(known):
            return None
        if above == 0:
            return self.costs[known[0]]
        low, high = known[above - 1], known[above]
        position = (probe.width - low.width) / (high.width - low.width)
        forward, backward, *sizes = (a + (b - a) * position for a, b in zip(self.costs[low], self.costs[high]))
        return UnitCost(forward, backward, *map(round, sizes))


class Link(NamedTuple):
    latency_seconds: float
    bytes_per_second: float

    def seconds(self, size: float) -> float:
        return self.latency_seconds + size / self.bytes_per_second


@dataclass(frozen=True, eq=False)
class Profile:
    devices: Sequence[DeviceProfile]
    links: Mapping[tuple[int, int], Link]
    """By pair of ranks, the lower first."""
    estimated: bool = False
    """From the catalogue, not from devices."""
    host_memory: Mapping[int, int] = field(default_factory=dict)
    """By machine, the RAM that the run may use."""

    def link(self, one: int, other: int) -> Link:
        return self.links[min(one, other), max(one, other)]

    @property
    def micro_batch_sizes(self) -> list[int]:
        return sorted({probe.micro_batch_size for device in self.devices for probe in device.costs})
