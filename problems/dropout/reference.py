"""The data is (x, seed, p, y): bf16 of m x n, one int64, a number, and bf16 of m x n."""

import torch

Data = tuple[torch.Tensor, torch.Tensor, float, torch.Tensor]
_WORD = 2**32 - 1


def generate_input(m: int, n: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    x, y = (torch.randn(m, n, dtype=torch.bfloat16, device=device) for _ in range(2))
    return x, torch.randint(-(2**62), 2**62, (1,), device=device), 0.1, y


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    """Philox4x32-10, on words that are held in int64."""
    x, seed, p, _ = data
    rows, fours = (torch.arange(count, device=x.device) for count in (len(x), -(-x.shape[1] // 4)))
    zero = torch.zeros_like(seed)
    words, key = [fours[None, :], zero, rows[:, None], zero], [seed & _WORD, seed >> 32 & _WORD]
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [second >> 32 ^ words[1] ^ key[0], second, first >> 32 ^ words[3] ^ key[1], first]
        words, key = [word & _WORD for word in words], [key[0] + 0x9E3779B9, key[1] + 0xBB67AE85]
    uniform = (torch.stack(words, 2).flatten(1)[:, : x.shape[1]] >> 8) * 2.0**-24
    return torch.where(uniform >= p, x.double() / (1 - p), 0)


def work(m: int, n: int, seed: int) -> dict[str, int]:
    return {"bytes": 4 * m * n, "flops": m * n}


PEERS = {"F.dropout": (generate_input, lambda data: torch.nn.functional.dropout(data[0], data[2]))}
