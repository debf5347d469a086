"""Trains in one process without NCCL, as in a notebook: mpipe chooses the balance, and fairscale's Pipe runs it.

python launch/fairscale_pipe.py [DEVICES]
"""

import sys

import torch
import torch.nn.functional as F
from fairscale.nn import Pipe
from torch import nn

import mpipe

WIDTH, BATCH, CHUNKS = 256, 64, 4


def main(devices: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(9)), nn.Linear(WIDTH, 1))
    inputs = torch.randn(BATCH, WIDTH)
    sample = inputs[: BATCH // CHUNKS]
    print("balance:", mpipe.balance(model, sample, devices, chunks=CHUNKS))

    pipe: Pipe = mpipe.pipe(model, sample, devices, chunks=CHUNKS)
    optimizer = torch.optim.Adam(pipe.parameters(), 1e-3)
    for step in range(1, 21):
        output = pipe(inputs.to(pipe.devices[0]))
        loss = F.mse_loss(output, inputs[:, :1].to(output.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} | loss {loss.item():.4f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "auto" if torch.cuda.is_available() else "cpu@9600KiB,cpu@4400KiB")
