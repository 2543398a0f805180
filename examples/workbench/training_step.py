"""A training step that leaves the GPU idle in the usual ways.

See them with: warpsmith profile --timeline -- python training_step.py
"""

import time

import torch
import torch.nn.functional as F

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
first, second = (torch.nn.Linear(*sizes, device=device) for sizes in ((512, 2048), (2048, 10)))
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
inputs, labels = torch.randn(1024, 512), torch.randint(10, (1024,))

for step in range(20):
    with torch.profiler.record_function("load a batch"):
        time.sleep(0.002)  # stands for a data loader with no workers
    hidden = ws.gelu(first(inputs.to(device)))  # a copy from pageable memory, which blocks
    loss = F.nll_loss(ws.log_softmax(second(hidden)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")  # item() waits for the GPU
