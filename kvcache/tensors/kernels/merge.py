"""Join the parts of a softmax that were computed apart, and divide."""

from kvcache.tensors.kernels.simd import (
    I32,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    when,
)
from kvcache.tensors.kernels.vector_math import LOWEST, exp


def merge(partials: Pointer, sinks: Pointer, queries: Pointer, out: Pointer) -> Value:
    """Fill `out[token, head]` from `partials[:, token, head]`.

    Return whether it and the `queries` are all finite: a soft cap or a sink can hide a bad query.

    A sink is a score with no value: it takes a share of the weight and adds nothing. `sinks` is
    empty if there are none. Where a partial is wider than the output, its last values are kept.
    """
    parts, tokens, heads, width = partials.shape
    dim, part_size = out.shape[2], tokens * heads * width
    largest = Variable(constant(0, I32))
    for row in loop(0, tokens * heads):
        first, result = partials + (row * width + width - 2), out + row * dim
        peak, total = Variable(constant(LOWEST)), Variable(constant(0.0))
        with when(sinks.shape[0] > 0):
            peak.value, total.value = sinks[row % heads], constant(1.0)
        sink = peak.value
        for part in loop(0, parts):
            peak.value = maximum(peak.value, first[part * part_size])
        total.value *= exp(sink - peak.value)
        for part in loop(0, parts):
            stats = first + part * part_size
            total.value = fma(exp(stats[0] - peak.value), stats[1], total.value)
        for column in loop(0, dim):
            result[column] = 0.0
        for part in loop(0, parts):
            stats = first + part * part_size
            share = exp(stats[0] - peak.value) / total.value
            for column in loop(0, dim):
                result[column] = fma(share, stats[column - dim], result[column])
        for column in loop(0, dim):
            largest.value = maximum(largest.value, abs(result[column]).view(I32))
    for at in loop(0, tokens * heads * queries.shape[2]):
        largest.value = maximum(largest.value, abs(queries[at]).view(I32))
    return largest.value < 0x7F800000
