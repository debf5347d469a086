"""A model with the units of a large one and a few thousandths of its size, and a plan that splits it alike."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from mpipe.model import Share
from mpipe.model.decoder.architecture import Architecture
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Plan, Stage, apportion_to_all

TOKENS = 2
_HEAD_SIZE = 2


@dataclass(frozen=True)
class SmallWorkload(Workload):
    shrinkage: float = 1.0
    """The large model has so many elements for each of this one's."""
    large_bucket: int = 1

    @property
    def bucket_elements(self) -> int:
        return math.ceil(self.large_bucket / self.shrinkage)


def shrunken(large: Workload) -> SmallWorkload:
    """Divides both sides of every matrix alike, so that each unit keeps its share of the parameters."""
    model = large.model
    assert isinstance(model, Architecture), "Only the built-in decoder can be paced."
    factor = model.head_dim / _HEAD_SIZE
    dim, ffn, vocab = (round(size / factor) for size in (model.dim, model.ffn_dim, model.vocab_size))
    small = replace(model, dim=dim, ffn_dim=ffn, vocab_size=vocab, head_size=_HEAD_SIZE)
    small = replace(small, lora=model.lora and replace(model.lora, rank=1))
    small = replace(small, max_positions=model.max_positions and max(round(model.max_positions / factor), TOKENS))
    shrinkage = model.count_parameters(trained_only=True) / small.count_parameters(trained_only=True)
    formats = (large.memory_efficient, large.fp32_gradients, large.optimizer)
    return SmallWorkload(
        small, TOKENS, large.samples, *formats, shrinkage=shrinkage, large_bucket=large.bucket_elements
    )


def with_shares_of(whole: Share, plan: Plan) -> Plan:
    def scaled(stage: Stage) -> Stage:
        by_axis = []
        for everything, parts in zip(whole, zip(*(shard.share for shard in stage.shards))):
            ordered = sorted(parts, key=lambda part: part.start)
            counts = apportion_to_all(len(everything), list(map(len, ordered)))
            edges = [sum(counts[:index]) for index in range(len(counts) + 1)]
            by_axis.append([range(*list(pairwise(edges))[ordered.index(part)]) for part in parts])
        shards = (replace(shard, share=Share(*own)) for shard, own in zip(stage.shards, zip(*by_axis)))
        return replace(stage, shards=tuple(shards))

    return Plan(tuple(replace(replica, stages=tuple(map(scaled, replica.stages))) for replica in plan.replicas))
