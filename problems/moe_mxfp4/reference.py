"""The data is twelve items, for E routed and shared experts, of which each token has T:

    x                                       bf16 of bs x dhidden
    up, down, up_scales, down_scales        MXFP4 of E x 2 dexpert x dhidden, gates first, and of E x dhidden x dexpert.
                                            The scales have two dimensions, with the experts end to end
    the same four                           in aiter's shuffles
    weights, experts                        fp32 and int32 of bs x T. Shared experts come last, with weight one
    config                                  a dict of the sizes

The leaderboard's reference is aiter's fused kernel, whose rounding is specified nowhere. docs/problems.md says what is
chosen here.
"""

from typing import Any

import torch

from tilewright.problems import _experts
from tilewright.problems import _mxfp4 as mxfp4
from tilewright.problems._casts import FP4, Device
from tilewright.problems._peers import plain_read

Data = tuple[Any, ...]


def generate_input(
    dhidden: int,
    dexpert: int,
    nroutedexperts: int,
    nexpertspertoken: int,
    nsharedexperts: int,
    bs: int,
    seed: int,
    device: Device,
) -> Data:
    if dhidden % 256 or dexpert % 256:
        raise ValueError("dhidden and dexpert must be multiples of 256: the leaderboard leaves padding unspecified.")
    torch.manual_seed(seed)
    x, weights, experts = _experts.routed(bs, dhidden, nroutedexperts, nexpertspertoken, nsharedexperts, device)
    up, up_scales = _experts.matrices(nroutedexperts + nsharedexperts, 2 * dexpert, dhidden, device)
    down, down_scales = _experts.matrices(len(up), dhidden, dexpert, device)
    config = {
        "d_hidden": dhidden,
        "d_expert": dexpert,
        "d_hidden_pad": dhidden,
        "d_expert_pad": dexpert,
        "n_routed_experts": nroutedexperts,
        "n_shared_experts": nsharedexperts,
        "n_experts_per_token": nexpertspertoken,
        "total_top_k": nexpertspertoken + nsharedexperts,
        "bs": bs,
    }
    return (
        x,
        *(codes.view(FP4) for codes in (up, down)),
        *(scales.view(mxfp4.E8M0) for scales in (up_scales, down_scales)),
        *map(mxfp4.shuffle_codes, (up, down)),
        *map(mxfp4.shuffle_scales, (up_scales, down_scales)),
        weights,
        experts,
        config,
    )


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> torch.Tensor:
    x, up, down, up_scales, down_scales, *_, weights, experts, _ = data
    x, up_scales, down_scales = mxfp4.rounded(x), up_scales.chunk(len(up)), down_scales.chunk(len(up))
    y = torch.zeros_like(x)
    for e in experts.unique().tolist():
        tokens, slots = torch.where(experts == e)
        gate, value = (x[tokens] @ mxfp4.decode(up[e], up_scales[e]).T).chunk(2, 1)
        hidden = mxfp4.rounded((torch.nn.functional.silu(gate) * value).float())
        y[tokens] += hidden @ mxfp4.decode(down[e], down_scales[e]).T * weights[tokens, slots, None]
    return y


def work(
    dhidden: int, dexpert: int, nroutedexperts: int, nexpertspertoken: int, nsharedexperts: int, bs: int, seed: int
) -> dict[str, Any]:
    return _experts.work(bs, dhidden, dexpert, nroutedexperts, nexpertspertoken, nsharedexperts) | {"operands": "mxfp4"}


PEERS = plain_read(lambda **case: work(**case)["bytes"])
