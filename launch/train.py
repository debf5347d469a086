"""Runs `mpipe train` under torchrun: `torchrun launch/train.py recipe=gpt2_big [key=value ...]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This checkout, installed or not.
    from mpipe.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
