"""The batches that the settings make of conversations: for training, for validation and for evaluation."""

from itertools import pairwise

import numpy as np

from mpipe.config.settings import Dataset, Settings, TrainOn
from mpipe.data.batching.feed import EvaluationFeed, TrainingFeed
from mpipe.data.batching.mix import Mix
from mpipe.data.batching.order import Shuffle
from mpipe.data.batching.permutation import permuted
from mpipe.data.batching.samples import TokenBatch
from mpipe.data.chat.samples import ConversationSamples
from mpipe.data.store.streams import Corpus
from mpipe.errors import UserError
from mpipe.utils.seeds import derive_seed


def train_on_of(corpus: Corpus, settings: Settings) -> TrainOn:
    """Returns the setting, or else the one that the data was prepared with."""
    assert corpus.chat is not None
    if (train_on := settings.task.train_on or corpus.chat.train_on) not in corpus.chat.masks:
        raise UserError(
            f"The data was prepared with train_on={corpus.chat.train_on}, and its chat template hides the replies "
            f"of train_on={train_on}. Leave train_on out, or give the conversations themselves to see the cause."
        )
    return train_on


def samples_of(corpus: Corpus, use: str, settings: Settings, positions: int) -> ConversationSamples:
    """Refuses a subset that has nothing to learn from or to score, unless it is for validation."""
    stream, limit = corpus.subsets[use].shards[0], min(settings.task.tokens_per_sample, positions)
    samples = ConversationSamples(stream, train_on_of(corpus, settings), limit)
    if not len(samples) and use != "valid":
        remedy = (
            "Raise tokens_per_sample" if samples.too_long else "Give conversations with replies, or set train_on=all"
        )
        raise UserError(f"No conversation is left in {settings.task.data}: {samples.tally}. {remedy}.")
    return samples


class _TokenLimitedShuffle(Shuffle):
    """Cuts one random order into batches of at most `max_tokens`, and has each epoch shuffle those."""

    def __init__(self, samples: ConversationSamples, limits: Dataset, seed: int) -> None:
        super().__init__(samples, seed)
        self._order = np.array(permuted(range(len(samples)), len(samples), derive_seed(seed, "batches")))
        before, self._edges = np.concatenate([[0], samples.lengths[self._order].cumsum()]), [0]
        while (start := self._edges[-1]) < len(samples):
            stop = int(np.searchsorted(before, before[start] + limits.max_tokens, "right")) - 1
            self._edges.append(max(min(stop, start + (limits.batch_size or stop)), start + 1))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def most_samples(self, count: int) -> int:
        return sum(sorted(stop - start for start, stop in pairwise(self._edges))[-count:])

    def _indices(self, drawn: list[int]) -> list[int]:
        return [int(index) for batch in drawn for index in self._order[self._edges[batch] : self._edges[batch + 1]]]


class ConversationFeed(TrainingFeed):
    def __init__(self, corpus: Corpus, settings: Settings, positions: int) -> None:
        self._settings, dataset, seed = settings, settings.dataset, settings.common.seed
        train = samples_of(corpus, "train", settings, positions)
        order = _TokenLimitedShuffle(train, dataset, seed) if dataset.max_tokens else Shuffle(train, seed)
        self._shards, self.validation = [order], None
        self.notes = [f"Conversations for training: {train.tally}."]
        if corpus.valid:
            valid = samples_of(corpus, "valid", settings, positions)
            self.notes.append(f"Conversations for validation: {valid.tally}.")
            self.validation = TokenBatch(valid, range(len(valid))) if len(valid) else None
            train.longest = valid.longest = self.longest  # The plan has room for either in any micro-batch.
        batches = settings.most_batches_per_update
        usual = round(min(self._stride(batches) / len(order), 1) * len(train))
        most_tokens = batches * dataset.max_tokens if dataset.max_tokens else 2**63
        self.mix = Mix.of(train.lengths, train.counted, self.longest, usual, self.most_samples, most_tokens)

    def _stride(self, batches: int) -> int:
        dataset = self._settings.dataset
        return batches if dataset.max_tokens else batches * (dataset.batch_size or 0)


class ConversationEvaluation(EvaluationFeed):
    def __init__(self, corpus: Corpus, settings: Settings, positions: int) -> None:
        self.without_context = samples = samples_of(corpus, "eval", settings, positions)
        self.notes, count = [f"Conversations to score: {samples.tally}."], len(samples)
        self.batch, self.longest, self.most_samples = TokenBatch(samples, range(count)), samples.longest, count
        self.mix = Mix.of(samples.lengths, samples.counted, samples.longest, count, count, 2**63)
