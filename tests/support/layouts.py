"""Tiny tokenizers and models with the layouts of published ones, made with the classes of `transformers`."""

import io
import json
import random

import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

WORDS = ["red", "green", "heron", "otter", "runs", "sleeps", "near", "the", "a", "pond", "mill", "1234", "it's", "café"]
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
_LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def prose(lines, seed=0):
    pick = random.Random(seed)
    return [" ".join(pick.choices(WORDS, k=pick.randint(3, 8))) + "." for _ in range(lines)]


def _learnt(pre_tokenizer, alphabet, first=()):
    """With merges of spaces, of line breaks and, where the layout lets them arise, across words."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    texts = [*prose(100), "\n".join(prose(30, 1)), *["a  \n\n\n    a aaaaaaaa 1111111"] * 30]
    options = {"initial_alphabet": alphabet, "special_tokens": list(first), "show_progress": False}
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=380, **options))
    model = json.loads(core.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def _byte_level(*first):
    return _learnt(pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.ByteLevel.alphabet(), first)


def _pieces(*first):
    return _learnt(pre_tokenizers.Metaspace(split=False), [], [*first, *(f"<0x{byte:02X}>" for byte in range(256))])


def _with_specials(tokenizer, *tokens, **options):
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False, **options) for token in tokens], True)
    return tokenizer


def llama_2():
    return transformers.LlamaTokenizer(**_pieces("<unk>", "<s>", "</s>"), add_bos_token=True)


def llama_3():
    core = Tokenizer(models.BPE(**_byte_level(), ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(_LLAMA_3_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    core.add_special_tokens([start := "<|begin_of_text|>", "<|end_of_text|>", "<|reserved_0|>", "<|eot_id|>"])
    template = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, core.token_to_id(start))])
    core.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    return transformers.TokenizersBackend(tokenizer_object=core, bos_token=start, eos_token="<|eot_id|>")


def mistral():
    """The older way to put a space before a text, which also puts one after each special token."""
    core = Tokenizer(models.BPE(**_pieces("<unk>", "<s>", "</s>"), unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    return _with_specials(transformers.TokenizersBackend(tokenizer_object=core, **roles), "[INST]", "[/INST]")


def qwen():
    tokenizer = transformers.Qwen2Tokenizer(**_byte_level(), eos_token="<|im_end|>", unk_token=None)
    return _with_specials(tokenizer, "<|im_start|>")


def gemma():
    tokenizer = transformers.GemmaTokenizer(**_pieces("<pad>", "<eos>", "<bos>", "<unk>"), add_bos_token=True)
    return _with_specials(tokenizer, "<start_of_turn>", "<end_of_turn>")


def phi():
    """Its special tokens swallow the whitespace after them, and `</s>` is in the vocabulary but ends nothing."""
    tokenizer = transformers.LlamaTokenizer(**_pieces("<unk>", "<s>", "</s>"), eos_token="<|endoftext|>")
    return _with_specials(tokenizer, "<|user|>", "<|end|>", rstrip=True)


def smollm2():
    vocabulary = _byte_level("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    return transformers.GPT2Tokenizer(**vocabulary, bos_token="<|im_start|>", eos_token="<|im_end|>")


# The tokenizer, the type of model that it is put with, and the tokens at which that stops beside the end token.
LAYOUTS = {
    "llama_2": (llama_2, "llama", []),
    "llama_3": (llama_3, "llama", ["<|end_of_text|>"]),
    "mistral": (mistral, "mistral", []),
    "qwen": (qwen, "qwen2", ["<|endoftext|>"]),
    "gemma": (gemma, "llama", ["<end_of_turn>"]),
    "phi": (phi, "mistral", ["<|end|>"]),
    "smollm2": (smollm2, "llama", []),
}


def make_base(folder, layout, **options):
    """A model's folder, with a chat template, sampling defaults and a licence."""
    make_tokenizer, model_type, other_stops = LAYOUTS[layout]
    tokenizer = make_tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 64}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape | ids | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    stops = [*tokenizer.convert_tokens_to_ids(other_stops), tokenizer.eos_token_id]
    model.generation_config.update(eos_token_id=stops, do_sample=True, temperature=0.6, repetition_penalty=1.0)
    model.save_pretrained(folder)
    (folder / "LICENSE").write_text("Keep this notice.")
    return folder


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(200)), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return model.getvalue()


def auto_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def write_documents(path, documents):
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    return path
