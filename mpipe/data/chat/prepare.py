"""Turns conversations into a prepared folder, once, and shows what a model would learn from them."""

import hashlib
from collections import ChainMap
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from mpipe.data.batching.samples import IGNORED
from mpipe.data.chat.encode import Findings, encode_subset
from mpipe.data.chat.files import Conversations
from mpipe.data.chat.samples import ConversationSamples
from mpipe.data.store.cache import cache_entry, is_cached
from mpipe.data.store.description import DESCRIPTION_FILE, FILES, FORMAT_VERSION, Chat, Description, read_description
from mpipe.data.store.item_ends import ends_path, marks_path
from mpipe.data.tokenize.child import run_in_child
from mpipe.data.tokenize.prepare import check_free, mention_skipped, progress_bar
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.errors import Say, escaped
from mpipe.utils.files import building_folder

_SHOWN_AMONG, _SHOWN_CHARACTERS = 100, 400


def prepare_cached(data: Conversations, tokenizer: Tokenizer, say: Say, holds_out: bool = True) -> Path:
    folder = cache_entry("conversations", _source(data, tokenizer), data.day, holds_out)
    mention_skipped(data, say)
    ids = [Path(FILES[subset]) for subset in {*data.files, "valid"}]
    names = [each.name for path in ids for each in (path, ends_path(path), marks_path(path))]
    if not is_cached(folder, *names, *tokenizer.files, DESCRIPTION_FILE):
        _write(data, tokenizer, folder, say, holds_out)
    return folder


def prepare_folder(data: Conversations, tokenizer: Tokenizer, out: Path, say: Say) -> None:
    description = read_description(out)
    if description and description.source == _source(data, tokenizer):
        say(f"{out} is up to date.")
        return
    check_free(
        out, "was prepared from other data, or with another tokenizer, template or train_on" if description else None
    )
    mention_skipped(data, say)
    _write(data, tokenizer, out.resolve(), say, holds_out=True)


def show_sample(samples: ConversationSamples, tokenizer: Tokenizer) -> str:
    """Returns the first sample that is short enough to read, with the tokens that count between « and »."""
    import tokenizers

    backend, lengths = tokenizers.Tokenizer.from_str(tokenizer.content.decode("utf-8-sig")), samples.lengths
    index = int(np.argmax(lengths[:_SHOWN_AMONG] <= max(np.median(lengths[:_SHOWN_AMONG]), _SHOWN_CHARACTERS)))
    inputs, targets = samples.inputs(index).tolist(), samples.targets(index).tolist()
    ids, shown, parts, stop = [*inputs, targets[-1]], "", [], 0
    for counts, run in groupby([False, *(target != IGNORED for target in targets)]):
        # Each run is decoded with what comes before it, or it would lose a leading space.
        text = backend.decode(ids[: (stop := stop + len(list(run)))], skip_special_tokens=False)
        own, shown, half = text[len(shown) :], text, _SHOWN_CHARACTERS // 2
        own = own if len(own) <= _SHOWN_CHARACTERS else f"{own[:half]} [...] {own[-half:]}"
        parts.append(f"«{own}»" if counts else own)
    return escaped("".join(parts))


def _source(data: Conversations, tokenizer: Tokenizer) -> str:
    """The tokenizer's other files have its templates, and the special tokens that those may name."""
    return hashlib.sha256(
        repr((data.digest(), tokenizer.digest, tokenizer.companions, data.train_on)).encode()
    ).hexdigest()


def _write(data: Conversations, tokenizer: Tokenizer, folder: Path, say: Say, holds_out: bool) -> None:
    say(f"Tokenising the conversations of {data} into {folder}.")
    vocab_size, found = tokenizer.encoder().vocab_size, list[Findings]()
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
    with building_folder(folder) as building:
        paths = {subset: building / name for subset, name in FILES.items()}
        for path in (paths["valid"], ends_path(paths["valid"]), marks_path(paths["valid"])):
            path.touch()
        for subset in data.files:
            valid = paths["valid"] if holds_out and subset == "train" and "valid" not in data.files else None
            with progress_bar(subset, say) as progress:
                work = partial(encode_subset, data, subset, tokenizer, paths[subset], dtype.str, valid=valid)
                found.append(run_in_child(work, progress))
        counts = {subset: path.stat().st_size // dtype.itemsize for subset, path in paths.items() if path.exists()}
        chat = Chat(
            train_on=data.train_on,
            masks=sorted(set.intersection(*(each.masks for each in found))),
            stop_ids=list(dict.fromkeys(index for each in found for index in each.stop_ids)),
            day=data.day,
            warnings=[
                f"Warning: the chat template leaves out {what}, as in {where} so the model never sees that."
                for what, where in ChainMap(*(each.left_out for each in found)).items()
            ],
        )
        description = Description(
            format_version=FORMAT_VERSION,
            dtype="uint16" if dtype.itemsize == 2 else "uint32",
            vocab_size=vocab_size,
            **{f"{subset}_tokens": count for subset, count in counts.items()},
            is_one_text=len(data.files) == 1,
            with_item_ends=list(counts),
            source=_source(data, tokenizer),
            chat=chat,
        )
        tokenizer.save(building)
        (building / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2))
