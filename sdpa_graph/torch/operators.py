"""The `torch.library` operators and their autograd.

A trip through the dispatcher costs several times a small launch. So a call that nothing traces or intercepts goes
straight to the operators' implementations, with the same autograd formula.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from sdpa_graph.attention_graphs import Options
from sdpa_graph.torch import execution
from sdpa_graph.torch.execution import Inputs

_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, Tensor? seed, Tensor? query_lengths, "
    "Tensor? key_lengths, Tensor? query_starts, Tensor? key_starts, Tensor? pages, SymInt longest_query, "
    "SymInt longest_key, float? scale, int before, int after, bool bottom_right, bool alibi, float softcap, "
    "float dropout"
)
_DIFFERENTIABLE, _TENSORS, _INPUTS = 5, Inputs._fields.index("longest_query"), len(Inputs._fields)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_LSE_WIDTH = 8  # the narrowest value that every engine reads


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*arguments[:_INPUTS]), Options(*arguments[_INPUTS:])


def _present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in gradients if x is not None]


@torch.library.custom_op("sdpa_graph::attention", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)")
def _attention(*arguments: Any) -> Any:
    return execution.forward(*_split(arguments))


@_attention.register_fake
def _(*arguments: Any) -> Any:
    return execution.allocate_results(_split(arguments)[0])


@torch.library.custom_op(
    "sdpa_graph::attention_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor output, Tensor lse, bool of_mask, {_SCHEMA}) -> Tensor[]",
)
def _attention_backward(gradient: Tensor, output: Tensor, lse: Tensor, of_mask: bool, *arguments: Any) -> Any:
    return _present(execution.backward(gradient, output, lse, *_split(arguments), of_mask))


@_attention_backward.register_fake
def _(gradient: Tensor, output: Tensor, lse: Tensor, of_mask: bool, *arguments: Any) -> Any:
    return _present(execution.allocate_gradients(_split(arguments)[0], of_mask))


def is_eager(tensors: Sequence[Any]) -> bool:
    """Whether no compiler, mode, transform, device or kind of tensor needs to see an operator."""
    if torch.compiler.is_compiling() or not (tensors[0].is_cuda or tensors[0].is_cpu):
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_neg()):
            return False
    state = torch._C
    return not (
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
    )


def is_recorded(requires_grad: bool) -> bool:
    """Whether autograd must see a call. It refuses a tangent, which would else be lost."""
    return (requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def eager_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, less the Python that serves only functorch's transforms, which get the operator."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def gradients(
    gradient: Tensor, output: Tensor, lse: Tensor, x: Inputs, options: Options, of_mask: bool = False
) -> list[Any]:
    """Of the query, key, value, mask and sinks."""
    if not torch.is_grad_enabled() and is_eager((output, gradient, lse, *x[:_TENSORS])):
        return execution.backward(gradient, output, lse, x, options, of_mask)
    results = _attention_backward(gradient, output, lse, of_mask, *x, *options)
    return [*results[:3], results[3] if of_mask else None, None if x.sinks is None else results[-1]]


def _lse_gradients(gradient: Tensor, lse: Tensor, x: Inputs, options: Options, of_mask: bool) -> list[Any]:
    """A score's gradient is P·(dO·v − dO·O). With v = 0 and dO·O = −gradient, that is the log-sum-exp's: P·gradient."""
    rows = pad(gradient.to(x.query.dtype).unsqueeze(-1), (0, _LSE_WIDTH - 1))
    x = x._replace(value=x.value.new_zeros((*x.value.shape[:3], _LSE_WIDTH)), seed=None)
    results = gradients(rows, torch.full_like(rows, -1), lse, x, options._replace(dropout=0.0), of_mask)
    return [*results[:2], None, *results[3:]]


def save(ctx: Any, tensors: Sequence[Any], options: Options, longest: Sequence[Any] = ()) -> None:
    """`tensors` are the output, the log-sum-exp and the first fields of `Inputs`, whose last are `longest`."""
    ctx.save_for_backward(*tensors)
    ctx.settings = options, longest
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, of_output: Tensor | None, of_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
    (output, lse, *tensors), (options, longest) = ctx.saved_tensors, ctx.settings
    x, of_mask = Inputs(*tensors, *longest), ctx.needs_input_grad[3]
    if x.pages is not None:
        raise RuntimeError("attention to a paged cache has no gradient; train with varlen_attention")
    results = [None] * _DIFFERENTIABLE
    if of_output is not None:
        results = gradients(of_output, output, lse, x, options, of_mask)
    if of_lse is not None:
        pairs = zip(results, _lse_gradients(of_lse, lse, x, options, of_mask), strict=True)
        results = [b if a is None else a if b is None else a + b for a, b in pairs]
    return (*results, *[None] * (len(ctx.needs_input_grad) - _DIFFERENTIABLE))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, options = _split(inputs)
    save(ctx, (*output, *x[:_TENSORS]), options, x[_TENSORS:])


def refuse_double_backward(ctx: Any, *_: Any) -> None:
    raise RuntimeError("sdpa_graph's attention has no second derivative, so double backward is not supported")


_attention.register_autograd(differentiate, setup_context=_setup_context)
_attention_backward.register_autograd(refuse_double_backward)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Autograd sees the differentiable inputs, which come first."""
        x, options, with_lse = arguments[-1]
        results = execution.forward(x, options)
        save(ctx, (*results, *x[:_TENSORS]), options, x[_TENSORS:])
        return results if with_lse else results[0]

    backward = staticmethod(differentiate)


_record = eager_apply(_Attention)


def attention(x: Inputs, options: Options, with_lse: bool = False) -> tuple[Tensor, Any]:
    """The output, and if it is wanted, the log-sum-exp. The arguments have been checked."""
    if not is_eager(x[:_TENSORS]):
        return _attention(*x, *options)  # type: ignore[no-any-return]
    if is_recorded(x.query.requires_grad or torch._C._any_requires_grad(*x[1:_DIFFERENTIABLE])):
        results = _record(*x[:_DIFFERENTIABLE], (x, options, with_lse))
        return results if with_lse else (results, None)
    return execution.forward(x, options, with_lse)
