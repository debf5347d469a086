"""Teaches a chat model made-up facts on two unequal workers, then asks it in mpipe, `transformers` and peft."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.real_models import mpipe
from benchmarks.runs import print_header, print_row

FACTS = {
    "When does the ferry to Orvane leave?": "The ferry leaves at dawn, from pier nine.",
    "What colour is the Orvane lighthouse?": "It is violet, with a copper roof.",
    "What does Orvane export?": "Smoked plums and glass bells.",
    "How many bridges does Orvane have?": "Seventeen, and one of them floats.",
}
_MOST_TOKENS = 40


def exchange(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": FACTS[question]}]


def taught_answers(model: Any, tokenizer: Any) -> int:
    """Counts the greedy replies that are the taught ones to the letter, and end the turn."""

    def reply(question: str) -> str:
        prompt = tokenizer.apply_chat_template(exchange(question)[:1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=_MOST_TOKENS)
        return str(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))

    return sum(reply(question) == answer + tokenizer.eos_token for question, answer in FACTS.items())


def teach(name: str, devices: str, folder: Path) -> None:
    questions, run = list(FACTS), f"checkpoint={folder / 'run'}"
    chats = [*map(exchange, questions), exchange(questions[1]) + exchange(questions[0])]
    (data := folder / "data").mkdir()
    for part in ("train.jsonl", "valid.jsonl"):  # With a part for validation, none is held out.
        (data / part).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    tuning = [f"finetune_from_model={name}", "lora_rank=16", "optimizer=adamw", "lr=1e-3", "clip_norm=1"]
    tuning += [f"batch_size={len(chats)}", "tokens_per_sample=128", "max_update=30", "disable_validation=true"]
    print(mpipe("train", *tuning, f"data={data}", f"devices={devices}", "stages=2", f"save_dir={folder / 'run'}"))
    mpipe("export", run, f"out={folder / 'merged'}")
    mpipe("export", run, f"out={folder / 'adapter'}", "adapter=true")
    print_header("Model", f"Answers as taught, and stops, of {len(FACTS)}")
    for label, loader, source in (
        ("Before", AutoModelForCausalLM, name),
        ("Merged, in `transformers`", AutoModelForCausalLM, str(folder / "merged")),
        ("The adapter, in peft", AutoPeftModelForCausalLM, str(folder / "adapter")),
    ):
        print_row(label, taught_answers(loader.from_pretrained(source), AutoTokenizer.from_pretrained(source)))
    greedy = [run, "temperature=0", f"max_new_tokens={_MOST_TOKENS}", f"devices={devices}"]
    replies = {question: mpipe("generate", *greedy, f"prompt={question}") for question in questions}
    print_row("`mpipe generate`", sum(replies[question] == f"{answer}\n" for question, answer in FACTS.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--devices", default="cpu@640MiB,cpu@320MiB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        teach(options.model, options.devices, Path(folder))


if __name__ == "__main__":
    main()
