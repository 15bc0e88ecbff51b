"""Repairs to Triton's interpreter: bfloat16, in which models run, FP8's rounding, and speed."""

import numpy as np
import torch
import triton.language as tl
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


def install():
    _teach_bfloat16()
    _patch_once_per_launch()
    gdc.gdc_wait = gdc.gdc_launch_dependents = lambda: None  # its kernels never overlap


def _teach_bfloat16():
    """The interpreter holds bfloat16 as uint16, multiplies those, and truncates when it casts."""
    dot, cast, convert = (
        getattr(InterpreterBuilder, name) for name in ("create_dot", "cast_impl", "create_fp_to_fp")
    )

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def repaired(original):
        def method(builder, x, target, *rounding):
            if target.scalar != tl.bfloat16:
                return original(builder, widen(x), target, *rounding)
            if x.dtype.scalar != tl.float32:
                x = original(builder, x, tl.float32, *rounding)
            rounded = torch.tensor(x.data).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)

        return method

    def create_dot(builder, a, b, *rest):
        return dot(builder, widen(a), widen(b), *rest)

    def create_fp_to_fp(builder, x, target, rounding):
        if target.scalar == tl.float8e4nv:  # as cvt.rn.satfinite does it
            codes = torch.tensor(x.data).clamp(-448, 448).to(torch.float8_e4m3fn)
            return TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)
        if x.dtype.scalar == tl.bfloat16:
            return cast(builder, widen(x), target)
        return repaired(convert)(builder, x, target, rounding)

    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.cast_impl = repaired(cast)
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp


def _patch_once_per_launch():
    """It patches all of triton.language at every launch and call, which is most of its time."""
    patch = interpreter._patch_lang
    patch(tl.standard.sum.fn)
    patch(_patch_once_per_launch)
    nothing = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda _: nothing
    InterpretedFunction.__call__ = lambda function, *args, **kwargs: function.rewrite()(
        *args, **kwargs
    )
    # Its check for overflow asserts nothing here, and triples the cost of integer arithmetic.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
