"""Made-up profiles, for testing the planner without devices."""

import random
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from mpipe.measure.probes import micro_batch_sizes, widths
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.sequential.description import Layer, ParameterSpec, SequentialModel
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import Deferral, DeviceProfile, Disk, HostCosts, Link, Probe, Profile, UnitCost
from mpipe.planner.cost.workload import Workload

KINDS = {"embed": "vocab", "attn": "kv_heads", "mlp": "ffn", "head": "vocab"}


def random_costs(seed, devices, layers, samples, group_size=1, room=(0.9, 3.0), host=None, train_layers=None):
    """Budgets add up to about `room` times the model's state, so that memory often decides the plan.

    `host` is the same for the RAM that they may offload to.
    """
    draw = random.Random(seed)
    architecture = Architecture(
        layers, 16, 64, 4, vocab_size=draw.choice([32, 256]), tied=draw.random() < 0.5, train_layers=train_layers
    )
    workload = Workload(architecture, 32, samples)
    hidden = 4 * workload.tokens_per_sample * architecture.dim
    sizes = {kind: (draw.uniform(2, 14), draw.uniform(1, 5), draw.uniform(2, 9)) for kind in KINDS}
    total = 16 * architecture.count_parameters() * draw.uniform(*room) + 30 * hidden * devices
    weights = [draw.uniform(1, 3) for _ in range(devices)]
    profiles = []
    for weight in weights:
        slowness, costs = draw.uniform(1, 3) * draw.choice([1, 1, 1, 30]), {}
        for kind in KINDS:
            seconds, overhead = slowness * draw.uniform(0.5, 2) * (0.1 if kind == "embed" else 1), draw.uniform(0, 1)
            whole, (held, forward, backward) = len(architecture.whole.along(KINDS[kind])), sizes[kind]
            for size in micro_batch_sizes(workload):
                for width in widths(architecture.plain, kind, group_size):
                    part = size * width / whole
                    peaks = [round(hidden * (size + part * n)) for n in (held, held + forward, held + backward)]
                    costs[Probe(kind, size, width)] = UnitCost(
                        overhead + seconds * part, overhead + 2 * seconds * part, *peaks
                    )
        for probe, cost in list(costs.items()) if train_layers else ():
            if probe.key != "head":
                frozen = probe._replace(key="embed" if probe.key == "embed" else f"frozen_{probe.key}")
                costs[frozen] = UnitCost(cost.forward_seconds, 0.0, 0, *[cost.forward_peak_bytes] * 2)
        budget = int(total * weight / sum(weights))
        profiles.append(DeviceProfile("cpu", "made up", "fp32", budget, costs, draw.uniform(0, 3e-4)))
    links = {pair: Link(draw.uniform(0, 0.2), hidden * draw.uniform(2, 40)) for pair in combinations(range(devices), 2)}
    if not host:
        return Costs(Profile(profiles, links), workload)
    profiles = [replace(each, host=HostCosts(draw.uniform(1e3, 4e4), 6e-4, 5e-4)) for each in profiles]
    ram = 16 * architecture.count_parameters() * draw.uniform(*host) + 4 * workload.model.largest_tensor * devices
    return Costs(Profile(profiles, links, host_memory={0: int(ram)}), workload)


def long_costs(seed, devices, layers, samples, **options):
    """The same made-up devices, for a workload whose samples count as long. Its MLPs can run in chunks."""
    costs = random_costs(seed, devices, layers, samples, **{"host": (5, 5)} | options)
    workload = _Long(costs.model, costs.workload.tokens_per_sample, samples)
    hidden, devices = 4 * workload.tokens_per_sample * costs.model.dim, []
    for device in costs.profile.devices:
        chunked = {
            probe._replace(chunk=workload.mlp_chunk): UnitCost(own[0], own[0] + own[1], hidden, 3 * hidden, 5 * hidden)
            for probe, own in device.costs.items()
            if probe.key == "mlp" and probe.micro_batch_size == 1
        }
        devices.append(replace(device, costs=device.costs | chunked))
    return Costs(replace(costs.profile, devices=devices), workload)


class _Long(Workload):
    is_long = True


def with_disk(costs, room):
    return Costs(replace(costs.profile, disks={0: Disk(Path("disk"), room, 4e3, 2e3)}), costs.workload)


def steady_device(slowness):
    """Its units all take the same time, and larger micro-batches pay a little."""
    widths = {"embed": 8192, "attn": 4, "mlp": 1024, "head": 8192}
    each = {size: slowness * (0.002 + 0.007 * size) for size in (1, 2, 4, 8)}
    costs = {
        Probe(sort, size, width): UnitCost(seconds / 3, 2 * seconds / 3, 10, 20, 20)
        for sort, width in widths.items()
        for size, seconds in each.items()
    }
    return DeviceProfile("cpu", "CPU", "fp32", 2**33, costs)


def steady_costs(slownesses):
    profile = Profile(list(map(steady_device, slownesses)), {(0, 1): Link(1e-4, 5e9)})
    return Costs(profile, Workload(Architecture(8, 256, 1024, 4, 8192), 128, 32))


def with_deferrals(costs):
    devices = [
        replace(
            device,
            deferrals={
                probe: Deferral(0.5, cost.held_bytes, cost.backward_peak_bytes, 0)
                for probe, cost in device.costs.items()
            },
        )
        for device in costs.profile.devices
    ]
    return Costs(replace(costs.profile, devices=devices), costs.workload)


def random_layer_costs(seed, room):
    rng, layers, costs, inputs = random.Random(seed), [], {}, 1000
    shared = ParameterSpec("layer.0.shared", (50, 100), True)
    for index in range(rng.randint(3, 7)):
        own = [ParameterSpec(f"layer.{index}.weight", (rng.randint(1, 200), 100), rng.random() < 0.9)] * (
            rng.random() < 0.8
        )
        outputs, held = rng.randint(100, 30_000), inputs + rng.randint(0, 90_000)
        layers.append(Layer("Some", (*[shared] * (index in (0, 2)), *own), inputs, outputs, rng.random() < 0.2))
        costs[Probe(f"layer.{index}", 1, 1)] = UnitCost(rng.random(), 2 * rng.random(), held, held + outputs, 2 * held)
        inputs = outputs
    devices = []
    for _ in range(rng.randint(1, 3)):
        slowness = rng.uniform(1, 3)
        own = {probe: UnitCost(*(slowness * part for part in cost[:2]), *cost[2:]) for probe, cost in costs.items()}
        devices.append(
            DeviceProfile("cpu", "CPU", "fp32", int(rng.uniform(*room)), own, 1e-6, host=HostCosts(1e6, 3e-6, 2e-6))
        )
    links = dict.fromkeys(combinations(range(len(devices)), 2), Link(1e-3, 1e6))
    profile = Profile(devices, links, host_memory={0: rng.randint(10**6, 3 * 10**6)})
    return Costs(profile, Workload(SequentialModel(tuple(layers)), 4, rng.choice([1, 4, 9])))
