"""Compares a shrunken copy of a model, split into units, with the same copy whole. What differs is refused.

Each unit gets the input that the whole model had at that point, so rounding does not build up from block to block.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpipe.errors import first_line
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.meter import on_host
from mpipe.hardware.specs import DeviceSpec
from mpipe.model import KeyValueCache, MicroBatch
from mpipe.model.transformers.attention import attend
from mpipe.model.transformers.blueprint import Blueprint
from mpipe.model.transformers.experts import run_experts
from mpipe.model.transformers.router_loss import RouterLoss
from mpipe.model.transformers.shell import copy_module
from mpipe.model.transformers.shrinking import most_heads_ratio, shrunken
from mpipe.model.transformers.skeleton import (
    OWN_KERNELS,
    Document,
    Unsplittable,
    build_skeleton,
    compute_constants,
    parse_config,
    quietly,
    replace_tensor,
    stored_tensors,
    text_decoder,
)
from mpipe.model.transformers.units import HeadUnit, Tables, TransformersUnit, build_unit, model_inputs, sequences
from mpipe.model.transformers.wiring import Recording, Wiring, record, without_numbers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SEQUENCES = ([5, 9, 4, 12, 7, 6, 14, 8, 11, 10, 13], [8, 13, 6, 5, 15, 9, 7])
_TOLERANCE = 1e-4
_MOST_PARAMETERS = 2**31


@cache
def checked_wiring(config: str) -> Wiring:
    """Takes a config as JSON. Raises `Unsplittable` unless its units compute what the whole model does."""
    from transformers import AttentionInterface
    from transformers.integrations.moe import ExpertsInterface

    AttentionInterface.register(OWN_KERNELS, attend)
    ExpertsInterface.register(OWN_KERNELS, run_experts)
    document = json.loads(config)
    with on_host(), quietly(), torch.random.fork_rng(devices=[]), torch.no_grad():
        with _refusing("transformers cannot build it"):
            parts = _parts(build_skeleton(document, "eager", "eager"))
        return _Trial.of(document, parts).fastest_wiring(document)


@cache
def blueprint_of(config: str, wiring: Wiring) -> Blueprint:
    """The config may differ from the one that was checked in its vocabulary, its tying and its dropout."""
    with _refusing("its config is not valid"):
        parse_config(document := json.loads(config))
    with _refusing("the code around its blocks cannot run without them"):
        blueprint = _blueprint(document, wiring)
        blueprint.describe_units()
    return blueprint


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    try:
        yield
    except Unsplittable:
        raise
    except Exception as error:  # A model's own code raises every kind.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError("The host ran out of memory while checking a shrunken copy of a model.") from error
        raise Unsplittable(f"{reason} ({type(error).__name__}: {first_line(error)})") from error


def _blueprint(document: Document, wiring: Wiring) -> Blueprint:
    skeleton = build_skeleton(document, wiring.attention, OWN_KERNELS)
    compute_constants(skeleton)
    router_loss = RouterLoss.of(skeleton) if _keep_router_logits_in(skeleton) else None
    return Blueprint(skeleton, wiring, router_loss)


def _parts(model: "PreTrainedModel") -> set[str]:
    """Returns the names of its tensors, without the numbers of layers and experts."""
    return set(map(without_numbers, model.state_dict()))


def _keep_router_logits_in(model: "PreTrainedModel") -> bool:
    """Stops the model from collecting them itself, and returns whether its config asked for that."""
    configs = [each for each in (model.config, model.config.get_text_config()) if hasattr(each, "output_router_logits")]
    asked = any(each.output_router_logits for each in configs)
    for each in configs:
        each.output_router_logits = False
    return asked


@dataclass(frozen=True)
class _Trial:
    document: Document
    whole: "PreTrainedModel"
    wiring: Wiring
    recordings: list[Recording]
    wants_router_loss: bool

    @staticmethod
    def of(document: Document, parts: set[str]) -> "_Trial":
        """Runs the smallest copy that works, and has the same parts. Some exist only where two sizes differ."""
        failure = Unsplittable("no copy of it is small enough to check")
        for small in shrunken(document):
            try:
                with _refusing("a shrunken copy of it does not run, so mpipe cannot check it"):
                    skeleton = build_skeleton(small, "eager", "eager")
                    if text_decoder(skeleton).num_parameters() > _MOST_PARAMETERS:
                        break
                    if _parts(skeleton) != parts:
                        continue
                    wants_router_loss, whole = _keep_router_logits_in(skeleton), _with_weights(skeleton)
                    (wiring, long), (_, short) = (record(whole, torch.tensor(ids)) for ids in _SEQUENCES)
                    return _Trial(small, whole, wiring, [long, short], wants_router_loss)
            except Unsplittable as error:
                if error.__cause__ is None:  # No other size would change that.
                    raise
                failure = error
        raise failure

    def fastest_wiring(self, real: Document) -> Wiring:
        self._check_causal()
        decoder = text_decoder(self.whole)
        if any(getattr(decoder, f"_supports_{each}", False) for each in ("attention_backend", "flash_attn")):
            with suppress(Unsplittable), _refusing(""):
                units = self._checked_units(wiring := replace(self.wiring, attention=OWN_KERNELS))
                with suppress(Unsplittable), _refusing(""):
                    self._compare(units, is_packed=True)
                    width = math.ceil(self._cached_width(units) * most_heads_ratio(real, self.document))
                    return replace(wiring, can_pack=True, cached_width=width)
                return wiring
        with suppress(Unsplittable):
            self._checked_units(self.wiring)
            return self.wiring
        self._checked_units(wiring := replace(self.wiring, attention="eager"))
        return wiring

    def _check_causal(self) -> None:
        long = self.recordings[0]
        changed = torch.cat([long.ids[:-3], long.ids[:3]])[None]
        if not _agree(self.whole(input_ids=changed, use_cache=False).logits[0, :-3], long.logits[0, :-3]):
            raise Unsplittable("its tokens see later ones, so it is not a causal model as it is configured")

    def _checked_units(self, wiring: Wiring) -> list[TransformersUnit]:
        with _refusing("its blocks cannot run apart"):
            blueprint, weights = _blueprint(self.document, wiring), stored_tensors(self.whole)
            units = [build_unit(spec, blueprint, Kernels()) for spec in blueprint.describe_units()]
            tables = Tables.of(blueprint, torch.device("cpu"))
            for unit in units:
                unit.tables = tables
                for spec in unit.spec.tensors:
                    unit.bind(spec, weights[blueprint.path_of(spec)])
            self._compare(units, is_packed=False)
            return units

    def _compare(self, units: list[TransformersUnit], is_packed: bool) -> None:
        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts)[None] if is_packed else nn.utils.rnn.pad_sequence(parts, True, 3)

        def check(found: Tensor, expected: list[Tensor], unit: str) -> None:
            if not all(_agree(part[:, : each.shape[1]], each) for part, each in zip(sequences(found, batch), expected)):
                raise Unsplittable(f"{unit} depends on more than the hidden states before it, so it cannot run apart")

        ids, lengths = joined([each.ids for each in self.recordings]), tuple(map(len, _SEQUENCES))
        batch = MicroBatch(ids.clone, 0, 0, tuple(ids.shape), ids.clone, lengths=lengths, is_packed=is_packed)
        stream, body, head = ids, units[:-1], cast(HeadUnit, units[-1])
        for index, unit in enumerate(body):
            expected = [each.streams[index][0].flatten(1) for each in self.recordings]
            check(stream := unit.run(stream, batch, _device(), False), expected, unit.name)
            stream = torch.cat([joined(expected), stream[..., expected[0].shape[1] :]], 2)
        logits = head.logits(head.head_input(stream, model_inputs(batch)).flatten(0, 1)).unflatten(0, ids.shape)
        check(logits, [each.logits[0] for each in self.recordings], head.name)
        if self.wants_router_loss:
            found = head.router_loss(stream, batch) if stream.shape[2] > expected[0].shape[1] else 0.0
            if not math.isclose(found, sum(map(self._router_loss, self.recordings)), rel_tol=1e-3, abs_tol=5e-5):
                raise Unsplittable("mpipe cannot split its router loss. Set router_aux_loss_coef=0")

    def _router_loss(self, recording: Recording) -> float:
        ids = recording.ids[None]
        without, including = (self.whole(input_ids=ids, labels=ids, output_router_logits=on) for on in (False, True))
        return float(including.loss - without.loss) * len(recording.ids)

    def _cached_width(self, units: list[TransformersUnit]) -> int:
        """Decodes a sequence in three parts, and returns the most that a block has kept per token."""
        long, widest = self.recordings[0], 0
        for index, unit in enumerate(units[:-1]):
            cache, expected = KeyValueCache(len(long.ids)), long.streams[index].flatten(2)
            for start, stop in ((0, 6), (6, 7), (7, len(long.ids))):
                ids, before = long.ids[None, start:stop], long.streams[index - 1].flatten(2)[:, start:stop]
                batch = MicroBatch(ids.clone, 0, 0, tuple(ids.shape), decodes=True, cache=cache)
                value = F.pad(before, (0, unit.spec.input.width - before.shape[2])) if index else ids
                if not _agree(
                    unit.run(value, batch, _device(), False)[..., : before.shape[2]], expected[:, start:stop]
                ):
                    raise Unsplittable("it cannot use mpipe's key/value cache")
                cache.advance(stop - start)
            widest = max(widest, cache.elements // cache.length)
        return widest


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


@cache
def _device() -> CpuDevice:
    return CpuDevice(DeviceSpec("trial", "cpu"))


def _with_weights(skeleton: "PreTrainedModel") -> "PreTrainedModel":
    """Returns a copy with random weights. They are overlapping views of a few buffers, so they take little memory."""
    for name, buffer in list(skeleton.named_buffers()):  # Some that are stored are masks, which must stay causal.
        replace_tensor(skeleton, name, torch.zeros_like(buffer, device="cpu"))
    compute_constants(skeleton)
    generator, tensors = torch.Generator().manual_seed(0), stored_tensors(skeleton)
    decoder = {
        id(each)
        for part in (text_decoder(skeleton), skeleton.get_output_embeddings())
        if part
        for each in part.parameters()
    }
    pools: dict[float, Tensor] = {}

    def drawn(index: int, name: str, like: Tensor) -> Tensor:
        if not like.is_meta and like.min() < like.max():
            return like
        if not like.is_floating_point():
            return torch.zeros_like(like, device="cpu")
        if id(like) not in decoder and like.numel() > 2**20:  # Another tower, which text will hardly pass through.
            return torch.full((), 0.01).expand(like.shape)
        if like.dim() < 2:
            values = torch.rand(like.shape, generator=generator) - 0.5
            return values / 4 if name.endswith("bias") else values + 1
        spread, start = 2 ** -round(math.log2(like.shape[-1]) / 2), 17 * index
        if len(pools.get(spread, ())) < start + like.numel():
            pools[spread] = torch.randn(like.numel() + 17 * len(tensors), generator=generator) * spread
        return pools[spread][start : start + like.numel()].view(like.shape)

    values = {name: drawn(index, name, like) for index, (name, like) in enumerate(tensors.items())}
    replacements = {
        id(like): nn.Parameter(values[name]) if isinstance(like, nn.Parameter) else values[name]
        for name, like in tensors.items()
    }
    whole: PreTrainedModel = copy_module(skeleton, skeleton.config, replacements)
    return whole
