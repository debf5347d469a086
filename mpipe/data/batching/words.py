"""Counts the words that samples predict, for a perplexity that does not depend on the tokenizer."""

from mpipe.data.batching.samples import IGNORED, SampleSet
from mpipe.data.tokenize.encoders import Encoder

_TOKENS_AT_ONCE = 2**14
_OVERLAP = 16


def count_words(samples: SampleSet, encoder: Encoder) -> int:
    """Counts the runs of characters between spaces, and the line ends, as WikiText does."""

    def words(ids: list[int]) -> int:
        text = encoder.decode(ids)
        return len(text.split()) + text.count("\n")

    total, ids = 0, list[int]()
    for index in range(len(samples)):
        ids += [token for token in samples.targets(index).tolist() if token != IGNORED]
        if len(ids) >= _TOKENS_AT_ONCE:
            # The last tokens are counted again with the next, in case a word goes on there.
            total += words(ids) - words(ids[-_OVERLAP:])
            ids = ids[-_OVERLAP:]
    return total + words(ids)
