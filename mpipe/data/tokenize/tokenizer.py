"""Finds and loads SentencePiece models, Hugging Face tokenizers and fairseq dictionaries."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from mpipe.data.tokenize import hugging_face
from mpipe.data.tokenize.dictionary import read_symbols
from mpipe.data.tokenize.encoders import Dictionary, Encoder, HuggingFace, SentencePiece
from mpipe.errors import Say, UserError, first_problem, warn
from mpipe.utils.hub import CONFIG_FILE

SENTENCEPIECE_FILE = "sentencepiece.model"
HUGGING_FACE_FILE = hugging_face.TOKENIZER_FILE
DICTIONARY_FILE = "dict.txt"
RECORD_FILE = "tokenizer_record.json"
_BY_SUFFIX = {".model": SENTENCEPIECE_FILE, ".json": HUGGING_FACE_FILE, ".txt": DICTIONARY_FILE}
_FORMAT_1_END_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")

RelativeName = Annotated[str, Field(pattern=r"^(\w+/)?\w[\w .-]*$")]
"""This is the name of a file in a folder, or in one just below it."""


class _Record(BaseModel):
    """Records what `transformers` made of a tokenizer, so that no later release of it can change a run's ids."""

    end_id: NonNegativeInt | None
    splits_special_tokens: bool
    companions: list[RelativeName]


@dataclass(frozen=True)
class Tokenizer:
    """Holds the bytes of a tokenizer's files, which travel with prepared data and checkpoints."""

    filename: str
    content: bytes
    end_id: int | None = None
    """This and the next two are as in `SavedTokenizer`. The other kinds of file name their own end token."""
    splits_special_tokens: bool = False
    companions: tuple[tuple[str, bytes], ...] = ()
    bpe: "Tokenizer | None" = None
    """This splits text into a dictionary's symbols. It is not saved: the `bpe` setting names it."""

    @property
    def is_dictionary(self) -> bool:
        return self.filename == DICTIONARY_FILE

    @property
    def is_hugging_face(self) -> bool:
        return self.filename == HUGGING_FACE_FILE

    @property
    def digest(self) -> str:
        """Returns a digest of all that decides the ids of a text."""
        rules = f"{self.end_id} {self.splits_special_tokens}".encode() if self.is_hugging_face else b""
        return hashlib.sha256(self.content + rules + (self.bpe.content if self.bpe else b"")).hexdigest()

    @property
    def files(self) -> dict[str, bytes]:
        files = {self.filename: self.content, **dict(self.companions)}
        if not self.is_hugging_face:
            return files
        names = [name for name, _ in self.companions]
        record = _Record(end_id=self.end_id, splits_special_tokens=self.splits_special_tokens, companions=names)
        return files | {RECORD_FILE: record.model_dump_json(indent=2).encode()}

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def encoder(self) -> Encoder:
        if self.is_dictionary:
            return Dictionary(read_symbols(self.content, self.filename), self.bpe.encoder() if self.bpe else None)
        if self.is_hugging_face:
            return HuggingFace(self.content, self.end_id, self.splits_special_tokens)
        return SentencePiece(self.content)

    def as_in_format_1(self) -> "Tokenizer":
        """Returns it with format 1's end token, which was not recorded: the first found of a few usual names."""
        if not self.is_hugging_face:
            return self
        vocabulary = self.encoder().vocabulary
        end_id = next((vocabulary[name] for name in _FORMAT_1_END_TOKENS if name in vocabulary), None)
        return replace(self, end_id=end_id, splits_special_tokens=False)


def load_tokenizer(name: str, say: Say = warn) -> Tokenizer:
    """Loads what the `tokenizer=` setting names: a file, a folder or a Hugging Face name."""
    path = Path(name).expanduser()
    if path.is_file():
        filename = _BY_SUFFIX.get(path.suffix.lower(), SENTENCEPIECE_FILE)
        if filename != HUGGING_FACE_FILE:
            return _checked(Tokenizer(filename, path.read_bytes()), name)
        stored = _stored(path.parent) if path.name == filename else None
        return stored or _checked(Tokenizer(filename, *hugging_face.read_file(path)), name)
    if path.suffix in _BY_SUFFIX:
        raise UserError(f"The tokenizer {name} does not exist.")
    tokenizer = find_tokenizer(name, say)
    if tokenizer is None:
        files = ", ".join((*hugging_face.VOCABULARY_FILES, SENTENCEPIECE_FILE))
        raise UserError(f"{name} holds no tokenizer: no {files} or {DICTIONARY_FILE}.")
    return tokenizer


def find_tokenizer(name: str, say: Say = warn) -> Tokenizer | None:
    """Returns the tokenizer in a folder or a Hugging Face repository, if it has one."""
    folder = Path(name).expanduser()
    # A dictionary comes first: beside it, any other tokenizer is only its BPE and has other ids.
    for filename in (DICTIONARY_FILE, SENTENCEPIECE_FILE):
        if (path := folder / filename).is_file():
            return _checked(Tokenizer(filename, path.read_bytes()), str(path))
    if stored := _stored(folder):
        return stored
    saved = hugging_face.read_repository(name, say)
    return saved and _checked(Tokenizer(HUGGING_FACE_FILE, *saved), name)


def _stored(folder: Path) -> Tokenizer | None:
    """Returns the Hugging Face tokenizer that mpipe put into a checkpoint or a prepared folder, exactly as it was."""
    if not (path := folder / HUGGING_FACE_FILE).is_file():
        return None
    if (folder / RECORD_FILE).is_file():
        try:
            record = _Record.model_validate_json((folder / RECORD_FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{folder / RECORD_FILE} is damaged ({first_problem(error)}).") from None
        companions = tuple((name, (folder / name).read_bytes()) for name in record.companions)
        stored = Tokenizer(path.name, path.read_bytes(), record.end_id, record.splits_special_tokens, companions)
        return _checked(stored, str(path))
    names = {each.name for each in folder.iterdir()}
    if names & {"manifest.json", "prepared.json"} and not names & {hugging_face.SETTINGS_FILE, CONFIG_FILE}:
        return _checked(Tokenizer(path.name, path.read_bytes()), str(path)).as_in_format_1()
    return None


def _checked(tokenizer: Tokenizer, name: str) -> Tokenizer:
    if tokenizer.is_dictionary:
        read_symbols(tokenizer.content, name)
        return tokenizer
    try:
        usable = tokenizer.encoder().vocab_size > (tokenizer.end_id or 0)
    except Exception:  # `tokenizers` raises nothing more specific.
        usable = False
    if not usable:
        raise UserError(f"The tokenizer {name} is neither a SentencePiece model nor a valid tokenizer.json.")
    return tokenizer
