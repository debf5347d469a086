"""Converts SentencePiece models and fairseq dictionaries to `tokenizers` objects. In both, `</s>` ends each line.

A SentencePiece model's is renamed to the line break itself, which every reader of its pieces then gives the same id.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mpipe.data.tokenize.train_tokenizer import MARK_STAND_IN, SPACE_MARK


def from_dictionary(vocabulary: Mapping[str, int]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(dict(vocabulary), "<unk>"))
    tokenizer.normalizer = normalizers.Replace("\n", " </s> ")
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(name, single_word=True) for name in ("<s>", "<pad>", "</s>", "<unk>")])
    return tokenizer


def from_sentencepiece(content: bytes) -> Tokenizer | None:
    """Returns the equivalent tokenizer, or None for the models that `tokenizers` has no counterpart of."""
    proto = _renamed(content)
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.eos_id < 0:
        return None
    tokenizer = Tokenizer(_model(proto))
    tokenizer.normalizer = _normalizer(rules)
    prefix = "always" if rules.add_dummy_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prefix, split=False)
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:
        steps.append(decoders.Replace(Regex("^ "), ""))
    if proto.denormalizer_spec.precompiled_charsmap:
        steps.append(decoders.Replace(MARK_STAND_IN, SPACE_MARK))
    tokenizer.decoder = decoders.Sequence(steps)
    # Text is split at these before anything else is done to it, so each line is encoded by itself.
    controls = [entry.piece for entry in proto.pieces if entry.type == entry.CONTROL]
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in controls])
    tokenizer.add_tokens([entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED])
    return tokenizer


def with_line_break_piece(content: bytes) -> tuple[bytes, bool]:
    """Returns the model with that name for `</s>`, and whether it puts a space before each line."""
    proto = _renamed(content)
    return proto.SerializeToString(), proto.normalizer_spec.add_dummy_prefix


def _renamed(content: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    if (index := proto.trainer_spec.eos_id) >= 0:
        for entry in proto.pieces:
            if entry.piece == "\n":  # No line has one, so this piece was never used.
                entry.piece = proto.pieces[index].piece
        proto.pieces[index].piece = proto.trainer_spec.eos_piece = "\n"
    return proto


def _model(proto: Any) -> models.Model:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(entry.piece, entry.score) for entry in proto.pieces]
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    ids = {entry.piece: index for index, entry in enumerate(proto.pieces)}
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    # SentencePiece joins any two neighbours that spell a piece, the best piece first.
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(len(piece) - 1, 0, -1))
    merges = [(left, right) for left, right in halves if left in scores and right in scores]
    return models.BPE(ids, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=trainer.byte_fallback)


def _normalizer(rules: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    elif rules.add_dummy_prefix:  # `Metaspace` adds none to a line that already starts with a space.
        steps.append(normalizers.Replace(Regex(r"\A "), "  "))
    return normalizers.Sequence(steps)
