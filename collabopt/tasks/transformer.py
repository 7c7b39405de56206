"""A transformer over bytes, small enough to learn in seconds on a CPU."""

import torch
from torch import Tensor, nn

from collabopt.errors import ConfigError

BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(hidden))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp_out(self.mlp_in(self.mlp_norm(hidden)).relu()))


class ByteTransformer(nn.Module):
    """Gives the logits of each next byte. Its first weights follow from `seed` alone."""

    def __init__(self, width: int = 64, layers: int = 2, heads: int = 4, *, seed: int = 0) -> None:
        super().__init__()
        if min(width, layers, heads) < 1 or width % heads:
            raise ConfigError(
                f"width={width}, layers={layers} and heads={heads} cannot work: "
                "all must be positive, and width a multiple of heads."
            )
        self.heads = heads
        with torch.device("meta"):
            self.embedding = nn.Embedding(BYTE_VALUES, width)
            self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
            self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES)
        self.to_empty(device="cpu")
        self._initialize(torch.Generator().manual_seed(seed))

    def _initialize(self, generator: torch.Generator) -> None:
        nn.init.normal_(self.embedding.weight, std=0.5, generator=generator)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.reset_parameters()
            elif isinstance(module, nn.Linear):
                scale = 0.1 if module is self.output else 0.5
                nn.init.normal_(module.weight, std=scale * module.in_features**-0.5, generator=generator)
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        bias = self._attention_bias(tokens.shape[1], tokens.device).to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, bias)
        logits: Tensor = self.output(self.norm(hidden))
        return logits

    def _attention_bias(self, length: int, device: torch.device) -> Tensor:
        """Causal, and falling with distance (ALiBi): heads look at the nearest bytes from the first step."""
        places = torch.arange(length, device=device)
        distance = places[:, None] - places
        slopes = torch.logspace(1, -3, self.heads, base=2, device=device)
        return (-slopes[None, :, None, None] * distance).masked_fill(distance < 0, -torch.inf)

    @torch.no_grad()
    def generate(
        self, prompt: bytes, length: int, *, context: int = 64, temperature: float = 0.6, seed: int = 0
    ) -> bytes:
        """`length` sampled bytes that continue the prompt. An empty prompt stands for the start of a line."""
        generator = torch.Generator().manual_seed(seed)
        text = list(prompt or b"\n")
        for _ in range(length):
            logits = self(torch.tensor([text[-context:]], device=self.output.weight.device))[0, -1]
            chances = (logits.float().cpu() / temperature).softmax(0)
            text.append(int(torch.multinomial(chances, 1, generator=generator)))
        return bytes(text[len(text) - length :])
