"""Continues a prompt, a token at a time, on whatever split an engine has."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mpipe.config.settings import Generation
from mpipe.data.tokenize.encoders import Encoder
from mpipe.distributed.world import World
from mpipe.errors import SharedError
from mpipe.hardware.meter import on_host
from mpipe.model import KeyValueCache
from mpipe.runtime.engine import Engine


def draw(logits: Tensor, options: Generation, generator: torch.Generator) -> int:
    """Applies temperature, then top-k, then top-p among what is left."""
    if not options.temperature:
        return int(logits.argmax())
    ordered, tokens = logits.double().sort(descending=True, stable=True)
    chances = ((ordered[: options.top_k or None] - ordered[0]) / options.temperature).softmax(0)
    chances[chances.cumsum(0) - chances >= options.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])


def continuation(
    engine: Engine, world: World, prompt: Sequence[int], options: Generation, seed: int, context: int, cached: bool
) -> Iterator[int]:
    """Yields new tokens, the same on every rank. It ends early if a rank is asked to stop.

    The model sees the last `context` tokens. Once earlier ones drop out, every position changes, so each
    further token takes a pass over the whole window, as it does without a cache.
    """
    generator, ids = torch.Generator().manual_seed(seed), list(prompt)
    cache = KeyValueCache(context) if cached else None
    for _ in range(options.max_new_tokens):
        if len(ids) > context:
            cache = None
        fresh = ids[cache.position :] if cache else ids[-context:]
        logits = engine.next_logits(fresh, cache)
        if logits is None:
            return
        with on_host():
            if not logits.max().isfinite():
                raise SharedError("The model's logits are not finite. If it computes in fp16, set precision=fp32.")
            # One rank draws, since another machine might round the probabilities differently.
            token = draw(logits, options, generator) if world.rank == 0 else 0
        ids.append(int(world.gather_numbers([token])[0][0]))
        yield ids[-1]


def pieces_of_text(
    encoder: Encoder, prompt: Sequence[int], tokens: Iterator[int], stop_ids: Sequence[int]
) -> Iterator[str]:
    """Yields what the tokens add to the prompt's text, as they come. Half a character waits for the rest of it."""
    ids = list(prompt)
    text = shown = encoder.decode(ids)
    for token in tokens:
        if token in stop_ids:
            break
        ids.append(token)
        text = encoder.decode(ids)
        if not text.endswith("\ufffd"):
            yield text[len(shown) :]
            shown = text
    yield text[len(shown) :]
