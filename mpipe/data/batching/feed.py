"""The samples that the settings make of a corpus: for training, for validation and for evaluation."""

import math
from dataclasses import dataclass

from mpipe.config.settings import Settings
from mpipe.data.batching.block_samples import BlockSamples, FromStartToken, WithContext
from mpipe.data.batching.blocks import BlockOptions, EvenBlocks, ItemBlocks
from mpipe.data.batching.mix import Mix
from mpipe.data.batching.order import BatchShuffle, Position, Shuffle
from mpipe.data.batching.samples import IGNORED, Samples, SampleSet, TokenBatch
from mpipe.data.store.streams import Corpus, Stream
from mpipe.data.tokenize.dictionary import BOS
from mpipe.errors import UserError


@dataclass(frozen=True)
class _Cut:
    samples: SampleSet
    blocks: ItemBlocks | None
    """None where samples are consecutive runs of tokens, and none can be too long."""
    limit: int

    @property
    def loss(self) -> str | None:
        if not self.blocks or not self.blocks.dropped:
            return None
        count, longest = self.blocks.dropped, self.blocks.longest_dropped
        return f"{count:,} of {count + len(self.blocks):,} samples over {self.limit:,} tokens (up to {longest:,})"


class TrainingFeed:
    """`positions` is the length of the longest sample that the model takes."""

    mix: Mix | None = None

    def __init__(self, corpus: Corpus, settings: Settings, positions: int) -> None:
        self._settings, dataset, size = settings, settings.dataset, settings.task.tokens_per_sample
        limit, seed = min(positions, dataset.max_tokens or positions), settings.common.seed
        self.notes: list[str] = []
        self._shards: list[Shuffle] = []
        for stream in corpus.train.shards:
            cut = _cut(stream, corpus, settings, size, limit, BOS)
            self._shards.append(
                BatchShuffle(cut.samples, cut.blocks, dataset, seed) if cut.blocks else Shuffle(cut.samples, seed)
            )
            self.notes += [f"Warning: training leaves out {cut.loss} of {stream}."] if cut.loss else []
        if cut.blocks:
            self.notes.append(self._describe_average(cut.blocks, self._shards[-1]))
        self.validation: TokenBatch | None = None
        if corpus.valid:
            stream = corpus.valid.shards[0]
            cut = _cut(stream, corpus, settings, size, positions, BOS)
            if cut.loss and not dataset.skip_invalid_size_inputs_valid_test:
                raise UserError(
                    f"{stream} has {cut.loss}. Add --skip-invalid-size-inputs-valid-test to validate without them, "
                    "or raise tokens_per_sample."
                )
            self.notes += [f"Warning: validation leaves out {cut.loss}."] if cut.loss else []
            self.validation = TokenBatch(cut.samples, range(len(cut.samples)))

    @property
    def longest(self) -> int:
        longest = max(shard.samples.longest for shard in self._shards)
        return max(longest, self.validation.samples.longest if self.validation else 0)

    @property
    def most_samples(self) -> int:
        """In one update."""
        return max(shard.most_samples(self._stride(self._settings.most_batches_per_update)) for shard in self._shards)

    def take(self, position: Position) -> tuple[TokenBatch, Position]:
        """Returns the update that starts at `position`, and the position after it."""
        count = self._stride(self._settings.batches_per_update(position.epoch))
        return self._shard(position.epoch).take(position, count)

    def updates_left(self, position: Position, last_epoch: int) -> int:
        if position.epoch > last_epoch:
            return 0
        # From `steady` on `update_freq` stays the same, so each round of the shards takes equally long.
        steady = min(max(position.epoch + 1, len(self._settings.optimization.update_freq)), last_epoch + 1)
        left = self._updates(position.epoch, position.offset)
        left += sum(map(self._updates, range(position.epoch + 1, steady)))
        for epoch in range(steady, steady + len(self._shards)):
            left += self._updates(epoch) * len(range(epoch, last_epoch + 1, len(self._shards)))
        return left

    def _describe_average(self, blocks: ItemBlocks, batches: Shuffle) -> str:
        updates = math.ceil(len(batches) / self._settings.batches_per_update(1))
        tokens = sum(length * count for length, count in zip(blocks.lengths, blocks.counts))
        return (
            f"Samples vary in length. An update averages {len(blocks) / updates:,.0f} of them and "
            f"{tokens / updates:,.0f} tokens. The plan allows for the most samples, each of the greatest length."
        )

    def _updates(self, epoch: int, offset: int = 0) -> int:
        return math.ceil((len(self._shard(epoch)) - offset) / self._stride(self._settings.batches_per_update(epoch)))

    def _shard(self, epoch: int) -> Shuffle:
        return self._shards[(epoch - 1) % len(self._shards)]

    def _stride(self, batches: int) -> int:
        """Returns the size of so many batches, in what a position counts."""
        return batches if isinstance(self._shards[0], BatchShuffle) else batches * self._settings.samples_per_batch


class EvaluationFeed:
    """Every sample of one subset, as `fairseq-eval-lm` scores them."""

    mix: Mix | None = None

    def __init__(self, corpus: Corpus, settings: Settings, positions: int) -> None:
        stream, total = corpus.subsets["eval"].shards[0], settings.task.tokens_per_sample
        window = settings.eval_lm.context_window
        if window >= total:
            raise UserError(f"context_window={window} leaves nothing to score of tokens_per_sample={total}. Lower it.")
        cut = _cut(stream, corpus, settings, total - window, positions, IGNORED)
        self.notes = [f"Warning: the score leaves out {cut.loss}."] if cut.loss else []
        self.without_context = cut.samples
        samples = WithContext(cut.samples, window, total) if window else cut.samples
        self.batch = TokenBatch(samples, range(len(samples)))
        self.longest, self.most_samples = samples.longest, len(samples)


def _cut(stream: Stream, corpus: Corpus, settings: Settings, size: int, limit: int, bos_target: int) -> _Cut:
    mode, adds_bos = settings.task.sample_break_mode, settings.task.add_bos_token
    if adds_bos and not corpus.is_fairseq:
        raise UserError("add_bos_token needs data with a fairseq dictionary, in which id 0 is <s>. Leave it out.")
    first_target = bos_target if adds_bos else None
    if mode == "none":
        if not corpus.is_fairseq:
            return _Cut(Samples(stream, size), None, limit)
        return _Cut(BlockSamples(stream, EvenBlocks(stream, size), True, first_target), None, limit)
    end_id = None if stream.is_indexed else corpus.end_id
    if end_id is None and not stream.is_indexed:
        raise UserError(
            f"sample_break_mode={mode} needs to know where the items of {stream} end. "
            "Name a tokenizer that has an end-of-text token, or use sample_break_mode=none."
        )
    blocks = ItemBlocks(
        stream, BlockOptions(mode, 0 if mode == "eos" else size, limit, end_id, int(not corpus.is_fairseq))
    )
    if not blocks:
        raise UserError(
            f"Under sample_break_mode={mode}, {stream} has no sample of {limit:,} tokens or fewer. "
            "Raise tokens_per_sample and max_tokens, or use sample_break_mode=none."
        )
    samples = BlockSamples(stream, blocks, corpus.is_fairseq, first_target)
    return _Cut(samples if corpus.start_id is None else FromStartToken(samples, corpus.start_id), blocks, limit)
