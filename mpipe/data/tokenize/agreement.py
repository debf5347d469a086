"""Checks that the data's ids mean what the model takes them to mean."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mpipe.data.store.streams import Corpus
from mpipe.data.tokenize.encoders import Encoder
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.errors import Say, UserError, first_line

_NANOGPT_VOCABULARY = "meta.pkl"
_SHOWN_TOKENS = 24


def with_tokenizer(corpus: Corpus, tokenizer: Tokenizer | None, data: str, say: Say) -> Corpus:
    """Returns the data under the run's `tokenizer`, which must know every token of the data's own by the same id."""
    if tokenizer is None:
        return corpus
    ours = tokenizer.encoder()
    if corpus.tokenizer is None:
        return replace(corpus, tokenizer=tokenizer, vocab_size=ours.vocab_size, end_id=ours.end_id)
    theirs = corpus.tokenizer.encoder()
    if tokenizer.is_hugging_face and not _moved_tokens(theirs, ours):
        if not corpus.tokenizer.is_hugging_face:
            # Only the export of a model that was trained on such data takes a line break for the end token.
            if not corpus.is_fairseq and theirs.end_id not in ours.encode_each(["a\nb"])[0]:
                raise UserError(
                    f"The data {data} was prepared with a bare SentencePiece model, which puts </s> for each line "
                    "break and no start token. Give the text itself, or prepare it again with the model's folder."
                )
            return corpus
        _warn_of_other_special_tokens(corpus, ours, data, say)
        return replace(corpus, tokenizer=tokenizer, vocab_size=ours.vocab_size)
    if ours.vocabulary == theirs.vocabulary:
        return corpus
    if not (tokenizer.is_dictionary and corpus.is_fairseq):
        hint = "" if _moved_tokens(ours, theirs) else f" To add its new tokens to the model, set tokenizer={data}."
        raise UserError(
            f"The data {data} was prepared with another tokenizer than this run's. "
            f"Give the text itself, or prepare it again with the model's tokenizer.{hint}"
        )
    index = min(index for _, index in ours.vocabulary.items() ^ theirs.vocabulary.items())
    here, there = (_token(each, index) for each in (theirs, ours))
    raise UserError(
        f"The dict.txt of {data} does not match the model's: line {index - 3} has {here} in the data's and {there} in "
        "the model's. Run fairseq-preprocess again with --srcdict set to the model's dict.txt, or give the text itself."
    )


def check_bare_ids(corpus: Corpus, tokenizer: Tokenizer, data: str, say: Say) -> None:
    """Checks token files that bring no tokenizer. Where nothing tells whose ids they are, the user is shown some."""
    encoder, first = tokenizer.encoder(), next(iter(corpus.subsets.values()))
    if (path := first.files[0].ids.path.with_name(_NANOGPT_VOCABULARY)).is_file():
        for index, token in _nanogpt_tokens(path).items():
            if index >= encoder.vocab_size or token not in (encoder.decode([index]), _spelling(encoder, index)):
                raise UserError(
                    f"The ids in {data} are from another vocabulary than this run's tokenizer: id {index} is {token!r} "
                    f"in its {path.name}, and {_token(encoder, index)} in the tokenizer. Give the text itself."
                )
    start = encoder.decode(first.shards[0][:_SHOWN_TOKENS].tolist())
    say(f"{data} does not say which tokenizer made it. This run's tokenizer reads its start as {start!r}.")


def check_extends(tokenizer: Tokenizer, own: Tokenizer, name: str, model: str) -> None:
    """Checks that a model's new tokenizer only adds tokens, or renames those that were set aside for it."""
    ours, theirs = tokenizer.encoder(), own.encoder()
    if moved := sorted(_moved_tokens(theirs, ours) - theirs.added_ids):
        raise UserError(
            f"tokenizer={name} is another vocabulary than that of {model}: id {moved[0]} is {_token(ours, moved[0])} "
            f"in it, and {_token(theirs, moved[0])} in the model's. Leave tokenizer out, or add "
            "finetune_from_model=null. To retrain the model on it anyway, put it in a copy of the model's folder."
        )


def check_dictionary_size(tokenizer: Tokenizer, rows: int, may_be_padded: bool, model: str) -> None:
    """Checks a dictionary's size, which is all that a fairseq checkpoint records of it."""
    size = tokenizer.encoder().vocab_size
    if size > rows or (size < rows and not may_be_padded):
        raise UserError(
            f"The dict.txt has {size:,} symbols, the 4 special ones included, but {model} has a vocabulary of "
            f"{rows:,}. Use the dict.txt that the model was trained with."
        )


def _moved_tokens(old: Encoder, new: Encoder) -> set[int]:
    """Returns the ids that mean something else to `new`, or nothing. An export may respell the end of a line."""
    moved = {index for token, index in old.vocabulary.items() if new.vocabulary.get(token) != index}
    is_respelt = (old.ends_every_line or new.ends_every_line) and old.end_id == new.end_id
    return {index for index in moved if not (is_respelt and index == old.end_id)}


def _warn_of_other_special_tokens(corpus: Corpus, ours: Encoder, data: str, say: Say) -> None:
    if corpus.chat:  # Its template has put all the special tokens there.
        return
    first = next(iter(corpus.subsets.values())).shards[0][: len(ours.start_ids)].tolist()
    remedy = "Give the text itself, or prepare it again with the model's tokenizer."
    if ours.end_id is not None and corpus.end_id != ours.end_id:
        used = "a blank line" if corpus.end_id is None else _token(ours, corpus.end_id)
        say(f"Warning: documents in {data} end with {used}, and the model's with {_token(ours, ours.end_id)}. {remedy}")
    if "train" in corpus.subsets and first != ours.start_ids:
        say(f"Warning: {data} does not start with {_token(ours, ours.start_ids[0])}, as the model expects. {remedy}")


def _spelling(encoder: Encoder, index: int) -> str | None:
    return next((token for token, own in encoder.vocabulary.items() if own == index), None)


def _token(encoder: Encoder, index: int) -> str:
    return "nothing" if (token := _spelling(encoder, index)) is None else repr(token)


class _PlainData(pickle.Unpickler):
    """Loads dictionaries, lists, strings and numbers, and never a class or a function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")


def _nanogpt_tokens(path: Path) -> dict[int, str]:
    try:
        with path.open("rb") as file:
            tokens = _PlainData(file).load().get("itos", {})
        pairs = tokens.items() if isinstance(tokens, dict) else enumerate(tokens)
        return {int(index): token for index, token in pairs}
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{path} may list another vocabulary than the tokenizer's, and cannot be read ({first_line(error)}). "
            "If the ids are the tokenizer's, move it away."
        ) from None
