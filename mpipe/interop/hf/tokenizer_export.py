"""Writes a tokenizer as the files that `AutoTokenizer` loads, and checks that they give the ids of training."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tokenizers

from mpipe.data.tokenize import hugging_face
from mpipe.data.tokenize.encoders import Encoder
from mpipe.data.tokenize.tokenizer import HUGGING_FACE_FILE, RECORD_FILE, Tokenizer
from mpipe.errors import Say
from mpipe.interop.hf.line_tokenizers import from_dictionary, from_sentencepiece, with_line_break_piece
from mpipe.model.transformers.skeleton import quietly

_SAMPLE = "One line, and  another.\n\n  Indented: naïve café, 3.14 & 漢字!\t \nThe end"
_SAMPLE_PIECES = 500
_LOADING_OPTIONS = ("auto_map", "is_local", "local_files_only")
_PLAIN_CLASS = "PreTrainedTokenizerFast"
"""Every release takes this to mean `tokenizer.json` as it is."""


def convert(tokenizer: Tokenizer) -> Tokenizer | None:
    """Returns it with all the files of a Hugging Face tokenizer. None unless those encode a sample as it does."""
    if tokenizer.companions:
        return tokenizer
    encoder = tokenizer.encoder()
    if tokenizer.is_hugging_face:
        backend = tokenizers.Tokenizer.from_str(tokenizer.content.decode("utf-8-sig"))
        return _wrapped(backend, bos=next(iter(encoder.start_ids), None), eos=encoder.end_id)
    is_dictionary = tokenizer.is_dictionary
    converted = from_dictionary(encoder.vocabulary) if is_dictionary else from_sentencepiece(tokenizer.content)
    if converted is None or not encoder.knows_words:
        return None
    if converted.encode(text := _sample(encoder)).ids != encoder.encode_each([text])[0]:
        return None
    wrapped = _wrapped(converted, **encoder.named_ids)
    if is_dictionary:
        return wrapped
    # llama.cpp reads the model's pieces and these two settings, and nothing of how tokenizer.json splits text.
    model, adds_space = with_line_break_piece(tokenizer.content)
    files = dict(wrapped.companions) | {hugging_face.MODEL_FILE: model}
    settings = json.loads(files[hugging_face.SETTINGS_FILE]) | {"add_prefix_space": adds_space, "add_bos_token": False}
    files[hugging_face.SETTINGS_FILE] = json.dumps(settings).encode()
    return replace(wrapped, companions=tuple(files.items()))


def write_tokenizer(folder: Path, tokenizer: Tokenizer, say: Say) -> dict[str, int]:
    """Writes a tokenizer, and returns the ids of its special tokens, by their keys in `config.json`.

    That file must be there already, since the model's type can decide which class `AutoTokenizer` loads.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer.save(folder)
    (folder / RECORD_FILE).unlink()
    path, encoder = folder / hugging_face.SETTINGS_FILE, tokenizer.encoder()
    settings, text = json.loads(path.read_bytes()), _sample(encoder)
    settings = {key: value for key, value in settings.items() if key not in _LOADING_OPTIONS}
    own = str(settings.get("tokenizer_class")).replace("TokenizersBackend", _PLAIN_CLASS)
    for name in dict.fromkeys((own, _PLAIN_CLASS)):
        path.write_text(json.dumps(settings | {"tokenizer_class": name}, indent=2), encoding="utf-8")
        with suppress(Exception), quietly():  # A class that does not suit the files raises any kind.
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if loaded(text).input_ids == [*encoder.start_ids, *encoder.encode_each([text])[0], *encoder.closing_ids]:
                break
    else:
        loaded = PreTrainedTokenizerFast.from_pretrained(folder)
        say(
            "Warning: for this type of model AutoTokenizer rebuilds the tokenizer, and gives other ids than training "
            f"did. Load it with {_PLAIN_CLASS}.from_pretrained."
        )
    ids = {key: getattr(loaded, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {key: index for key, index in ids.items() if index is not None}


def _wrapped(backend: tokenizers.Tokenizer, **ids: int | None) -> Tokenizer:
    from transformers import TokenizersBackend

    roles = {f"{role}_token": backend.id_to_token(index) for role, index in ids.items() if index is not None}
    options = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    wrapped = TokenizersBackend(tokenizer_object=backend, **roles, **options)
    return Tokenizer(HUGGING_FACE_FILE, *hugging_face.saved(wrapped))


def _sample(encoder: Encoder) -> str:
    """Returns some text, and words from all over the vocabulary."""
    pieces = sorted(encoder.vocabulary, key=encoder.vocabulary.__getitem__)
    words = " ".join(piece.strip("▁") for piece in pieces[:: len(pieces) // _SAMPLE_PIECES + 1] if "<" not in piece)
    return f"{_SAMPLE} {words}\n"
