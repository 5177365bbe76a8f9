"""Trains a small latent-attention model on Python's own documentation, then generates text over a paged cache."""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import torchweld

BYTES, WIDTH, LATENT, ROTATED, PAGE_SIZE, CONTEXT = 256, 128, 64, 32, 16, 128

# Runs the attention of one layer: (the layer's index, the layer, hidden states, cos, sin) -> hidden states.
Attend = Callable[[int, torchweld.nn.MultiLatentAttention, Tensor, Tensor, Tensor], Tensor]


class Model(nn.Module):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, WIDTH)
        self.mixers = nn.ModuleList(
            torchweld.nn.MultiLatentAttention(
                WIDTH, 4, kv_lora_rank=LATENT, qk_nope_head_dim=32, qk_rope_head_dim=ROTATED, v_head_dim=32
            )
            for _ in range(layers)
        )
        self.thinkers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, text: Tensor, positions: Tensor, attend: Attend = lambda _, layer, *rest: layer(*rest)) -> Tensor:
        phases = positions[..., None] * 10000 ** (torch.arange(0, ROTATED, 2, device=text.device) / -ROTATED)
        x = self.embed(text)
        for index, (mixer, thinker) in enumerate(zip(self.mixers, self.thinkers, strict=True)):
            assert isinstance(mixer, torchweld.nn.MultiLatentAttention)
            x = x + attend(index, mixer, torchweld.rms_norm(x, WIDTH), phases.cos(), phases.sin())
            x = x + thinker(torchweld.rms_norm(x, WIDTH))
        return self.head(torchweld.rms_norm(x, WIDTH))


def train(model: Model, text: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    windows, positions = text.unfold(0, CONTEXT + 1, 1), torch.arange(CONTEXT, device=text.device)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (16,))]
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = torchweld.cross_entropy(model(batch[:, :-1], positions), batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def generate(model: Model, prompts: Tensor, count: int, temperature: float) -> Tensor:
    """Continues `prompts [batch, tokens]`. A temperature of 0 always takes the likeliest byte."""
    batch, length = prompts.shape
    pages = -(-(length + count) // PAGE_SIZE)
    table = torch.randperm(batch * pages, device=prompts.device).view(batch, pages)  # any pages will do
    caches = [model.head.weight.new_empty(batch * pages, PAGE_SIZE, LATENT + ROTATED) for _ in model.mixers]
    lengths = prompts.new_full((batch,), length)

    positions = torch.arange(length, device=prompts.device)
    logits = model(
        prompts, positions, lambda index, layer, x, cos, sin: layer.prefill(x, cos, sin, caches[index], table)
    )
    text = [prompts]

    def decode(index: int, layer: torchweld.nn.MultiLatentAttention, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return layer.decode(x, cos, sin, caches[index], table, lengths)

    for _ in range(count):
        scores = logits[:, -1].float()
        text.append((scores / temperature).softmax(1).multinomial(1) if temperature else scores.argmax(1, True))
        lengths += 1
        logits = model(text[-1], lengths[:, None] - 1, decode)
    return torch.cat(text, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("--prompt", default="The statement ")
    parser.add_argument("--steps", type=int, default=400, help="of training")
    parser.add_argument("--temperature", type=float, default=0.6)
    options = parser.parse_args()
    prompt = options.prompt.encode()
    if not 0 < len(prompt) < CONTEXT or options.temperature < 0:
        parser.error(f"--prompt must have 1 to {CONTEXT - 1} bytes, and --temperature must be at least 0")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model().to(device)
    train(model, torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=device), options.steps)
    model.requires_grad_(False).to(torch.bfloat16 if device == "cuda" else torch.float32)
    prompts = torch.tensor([list(prompt)] * 3, device=device)
    for row in generate(model, prompts, CONTEXT - len(prompt), options.temperature):
        print(bytes(row.tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
