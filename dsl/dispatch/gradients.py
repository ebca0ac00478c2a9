"""Makes a backward pass through an operator with no formula raise, so that no gradient goes missing unseen.

A forward pass alone still runs. So what raises is an operator of its own, which torch.compile can put in a backward
graph without running it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilewright.core.errors import ArgumentError
from tilewright.core.locations import user_line


@torch.library.custom_op("tilewright::missing_gradient", mutates_args=())
def _missing_gradient(
    name: str, grad: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """It takes `grad` so that no compiler can move it into the forward pass."""
    raise RuntimeError(
        f"A gradient has reached {name}, which has no autograd formula.\n"
        "Call it inside a torch.autograd.Function, or detach its arguments if they need no gradient."
    )


_missing_gradient.register_fake(
    lambda name, grad, shape, dtype, device: grad.new_empty(shape, dtype=dtype, device=device)
)


def raise_in_backward(operator: Any, name: str) -> None:
    """Gives an operator that writes no argument its formula, until `torch.library.register_autograd` gives another."""

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
        ctx.kinds = [(x.shape, x.dtype, x.device) for x in tensors if x.requires_grad]

    def backward(ctx: Any, *grads: Any) -> Any:
        grad, kinds = next(x for x in pytree.tree_leaves(grads) if x is not None), iter(ctx.kinds)
        return pytree.tree_map(
            lambda is_needed: _missing_gradient(name, grad, *next(kinds)) if is_needed else None, ctx.needs_input_grad
        )

    operator.register_autograd(backward, setup_context=remember)


def tracked(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradients autograd wants."""
    if not torch.is_grad_enabled():
        return []
    # Dynamo misses that a write through a view has made a tensor require grad, but sees it in a new view.
    return [x for x in ([x[...] for x in tensors] if torch.compiler.is_compiling() else tensors) if x.requires_grad]


def record_write(name: str, key: str, target: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """Makes the argument `key` of `name` depend on `sources`. As for torch's own operators, it can't be a leaf."""
    whole = target if torch.compiler.is_compiling() or target._base is None else target._base
    if whole.is_leaf and whole.requires_grad:
        remedy = "Call it under torch.no_grad(), or pass another tensor."
        raise ArgumentError(f"{name} would overwrite {key}, a leaf that requires grad.", remedy, user_line())
    depend(target, sources, name)


def record_overwrites(name: str, keys: Sequence[str], written: Sequence[torch.Tensor]) -> None:
    """Cuts off the history of each tracked tensor that the kernel `name` is about to write."""
    for key, target in zip(keys, written, strict=True):
        if tracked([target]):
            record_write(name, key, target, [target])


def _depend(target: torch.Tensor, sources: Sequence[torch.Tensor], name: str) -> None:
    """Tells autograd that `name` computes `target` from `sources`, by a copy onto itself, which moves no data."""
    if not torch.compiler.is_compiling() and target._base is not None and not target.output_nr:
        # Torch bars writes to some views, such as a chunk, lest it miscompute their gradients. These will have none.
        torch._C._autograd._set_creation_meta(target, torch._C._autograd.CreationMeta.DEFAULT)
    target.copy_(_Same.apply(name, target, *sources))


# An operator, since torch.export would drop the Function. Compilers take it apart, and are left with nothing to run.
torch.library.define("tilewright::depend", "(Tensor(a!) target, Tensor[] sources, str name) -> ()")
torch.library.impl("tilewright::depend", "CompositeImplicitAutograd", _depend)
depend = torch.ops.tilewright.depend.default


class _Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, target: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.name, ctx.kinds = name, [(x.shape, x.dtype, x.device) for x in sources]
        return target.view_as(target)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *[_missing_gradient(ctx.name, grad, *kind) for kind in ctx.kinds]
