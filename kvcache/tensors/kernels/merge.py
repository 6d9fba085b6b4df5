"""Join the parts of a softmax that were computed apart, and divide."""

from collections.abc import Iterator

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


def merge(
    partials: Pointer, starts: Pointer, sinks: Pointer, queries: Pointer, out: Pointer
) -> Value:
    """Fill `out[token]` from the rows `starts[s, token] .. starts[s, token + 1]` of each source.

    Return whether it and the `queries` are all finite: a soft cap or a sink can hide a bad query.

    A sink is a score with no value: it takes a share of the weight and adds nothing. `sinks` is
    empty if there are none. Where a partial is wider than the output, its last values are kept.
    """
    (tokens, heads, dim), width = out.shape, partials.shape[2]

    def parts(row: Value) -> Iterator[Pointer]:
        """The peak and the total of each part of one head of one token. Its sums lie before."""
        for source in loop(0, starts.shape[0]):
            bounds = starts + source * (tokens + 1) + row // heads
            for part in loop(bounds[0], bounds[1]):
                yield partials + ((part * heads + row % heads) * width + width - 2)

    largest = Variable(constant(0, I32))
    for row in loop(0, tokens * heads):
        result = out + row * dim
        peak, total = Variable(constant(LOWEST)), Variable(constant(0.0))
        with when(sinks.shape[0] > 0):
            peak.value, total.value = sinks[row % heads], constant(1.0)
        sink = peak.value
        for part in parts(row):
            peak.value = maximum(peak.value, part[0])
        total.value *= exp(sink - peak.value)
        for part in parts(row):
            total.value = fma(exp(part[0] - peak.value), part[1], total.value)
        for column in loop(0, dim):
            result[column] = 0.0
        for part in parts(row):
            share = exp(part[0] - peak.value) / total.value
            for column in loop(0, dim):
                result[column] = fma(share, part[column - dim], result[column])
    for array, count in ((out, dim), (queries, queries.shape[2])):
        for at in loop(0, tokens * heads * count):
            largest.value = maximum(largest.value, abs(array[at]).view(I32))
    return largest.value < 0x7F800000
