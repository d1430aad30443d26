"""Elementwise functions of nodes. A new one is written here or in a model's file, and every backend compiles it."""

import numpy as np

from qcandle.program.node import Node, Term, apply


def exp(x: Node) -> Node:
    return apply("exp", x)


def log(x: Node) -> Node:
    """Of positive, normal numbers."""
    return apply("log", x)


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def minimum(x: Node, bound: Term) -> Node:
    return apply("minimum", x, bound)


def maximum(x: Node, bound: Term) -> Node:
    return apply("maximum", x, bound)


def fma(a: Term, b: Term, c: Term) -> Node:
    """a * b + c"""
    return apply("fma", a, b, c)


def relu(x: Node) -> Node:
    return maximum(x, 0.0)


def sigmoid(x: Node) -> Node:
    return 1.0 / (exp(-x) + 1.0)


def silu(x: Node) -> Node:
    return x / (exp(-x) + 1.0)


def softplus(x: Node) -> Node:
    """log(1 + exp(x)). Far below zero a series takes over, since the sum would round to 1."""
    small = exp(minimum(x, -x))
    series = small * fma(small, fma(small, 1 / 3, -0.5), 1.0)
    return relu(x) + apply("if_negative", small - 0.02, series, log(small + 1.0))


def soft_cap(x: Node, cap: float) -> Node:
    """cap * tanh(x / cap), or x for a cap of 0."""
    return fma(-2.0 / (exp(x * float(2 / np.float32(cap))) + 1.0), cap, cap) if cap else x


def tanh(x: Node) -> Node:
    return soft_cap(x, 1.0)


def gelu_tanh(x: Node) -> Node:
    """The tanh approximation of GELU."""
    return x / (exp(x * fma(x * x, -0.0713548163, -1.5957691216)) + 1.0)


def gelu(x: Node) -> Node:
    """x times the normal distribution function, whose tail is Abramowitz and Stegun's 26.2.17: within 1e-7."""
    t = 1.0 / fma(maximum(x, -x), 0.2316419, 1.0)
    series: Term = 1.330274429
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = fma(series, t, coefficient)
    tail = t * series * exp(x * x * -0.5) * 0.3989422804
    return x * apply("if_negative", x, tail, 1.0 - tail)
