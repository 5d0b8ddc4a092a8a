"""Operations that LiteRT or ONNX lacks, or computes inaccurately, in terms of ones that both have.

Each takes the inputs of its operation in float32, after the equation in the case of `Einsum`. It
raises `NotImplementedError` for shapes that it cannot take.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._linalg.beta import beta_tail

_MAX_CHOLESKY = 128
# Abramowitz and Stegun's formula 7.1.26, from the highest power down.
_ERFC = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0]


def _polynomial(coefficients: list[float], x: Tensor) -> Tensor:
    return tf.math.polyval(list(map(tf.constant, coefficients)), x)


def _log1p(x: Tensor) -> Tensor:
    near = x / (2 + x)  # log(1 + x) is twice the artanh of this.
    series = 2 * near * _polynomial([1 / 7, 1 / 5, 1 / 3, 1.0], near * near)
    return tf.where(tf.abs(x) < 0.25, series, tf.math.log(1 + x))


def _expm1(x: Tensor) -> Tensor:
    series = x * _polynomial([1 / math.factorial(n) for n in range(6, 0, -1)], x)
    return tf.where(tf.abs(x) < 0.25, series, tf.exp(x) - 1)


def _asinh(x: Tensor) -> Tensor:
    size = tf.abs(x)
    small = tf.math.log1p(size + size * size / (1 + tf.sqrt(1 + size * size)))
    return tf.sign(x) * tf.where(size < 1e4, small, tf.math.log(size) + math.log(2))


def _erfc(x: Tensor) -> Tensor:
    tail = _polynomial(_ERFC, 1 / (1 + 0.3275911 * tf.abs(x))) * tf.exp(-x * x)
    return tf.where(x < 0, 2 - tail, tail)


def _ndtri(p: Tensor) -> Tensor:
    """Newton's method on the logarithm of the smaller tail, which is concave."""
    log_tail = tf.math.log(tf.minimum(p, 1 - p))
    z = tf.sqrt(-2 * log_tail)
    for _ in range(5):
        tail = tf.math.erfc(z / math.sqrt(2)) / 2
        z += (tf.math.log(tail) - log_tail) * tail * math.sqrt(2 * math.pi) * tf.exp(z * z / 2)
    return tf.where(p < 0.5, -z, z)


def _lgamma(x: Tensor) -> Tensor:
    """Stirling's series at x + 4, for positive x."""
    z = x + 4
    series = _polynomial([1 / 1260, -1 / 360, 1 / 12], 1 / (z * z)) / z + math.log(2 * math.pi) / 2
    steps = tf.math.log(x * (x + 1)) + tf.math.log((x + 2) * (x + 3))
    return (z - 0.5) * tf.math.log(z) - z + series - steps


def _with_domain(valid: Tensor, result: Tensor) -> Tensor:
    return tf.where(valid, result, math.nan)


def _betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    found = beta_tail(a, b, tf.math.log(x * b / a) - tf.math.log1p(-x), upper=False)
    return _with_domain((a > 0) & (b > 0) & (x >= 0) & (x <= 1), found)


def _igamma(a: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    found = beta_tail(a, tf.constant(1e12), tf.math.log(x / a), upper)
    return _with_domain((a > 0) & (x >= 0), found)


def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The older form of `tf.where`, in which a vector of conditions is along the first axis."""
    for _ in range(x.shape.rank - condition.shape.rank):
        condition = tf.expand_dims(condition, -1)
    return tf.where(condition, x, y)


def _identity_like(tensor: Tensor) -> Tensor:
    if tensor.shape[-1] is None:
        raise NotImplementedError
    return tf.constant(np.eye(tensor.shape[-1], dtype=np.float32))


def _cholesky(matrix: Tensor) -> Tensor:
    """A pivot that is only rounding gives a column of zeros, as in a singular covariance."""
    if (size := matrix.shape[-1]) is None or size > _MAX_CHOLESKY:
        raise NotImplementedError
    rest, columns = matrix, []
    for n in range(size):
        pivot = rest[..., n : n + 1, n : n + 1]
        counts = pivot > 1e-5 * matrix[..., n : n + 1, n : n + 1]
        column = rest[..., n : n + 1] * tf.where(counts, tf.math.rsqrt(pivot), 0.0)
        columns.append(column * (np.arange(size) >= n).astype(np.float32)[:, None])
        rest -= tf.matmul(column, column, transpose_b=True)
    return tf.concat(columns, -1)


def _lower_bound(ordered: Tensor, values: Tensor) -> Tensor:
    """Counts the numbers below each value: first whole blocks of them, and then within a block."""
    if ordered.shape[0] != 1 or (count := ordered.shape[1]) is None:
        raise NotImplementedError
    side = math.isqrt(count) + 1
    blocks = tf.reshape(tf.concat([ordered[0], [math.inf] * (side**2 - count)], 0), [side, side])
    values = tf.reshape(values, [-1, 1])
    block = tf.reduce_sum(tf.cast(blocks[:-1, -1] < values, tf.int32), 1)
    within = tf.reduce_sum(tf.cast(tf.gather(blocks, block) < values, tf.int32), 1)
    return (side * block + within)[None]


def _einsum(equation: str, *operands: Tensor) -> Tensor:
    """One matrix product. LiteRT's own form needs known shapes, and tf2onnx's takes no ellipsis."""
    *terms, result = equation.replace("->", ",").split(",")
    pairs = zip(terms, operands, strict=True)
    dots = ["0123456789"[10 - (each.shape.rank - len(term) + 3) :] for term, each in pairs]
    longest = max(
        (each for each, term in zip(dots, terms, strict=True) if "." in term), default="", key=len
    )
    terms = [term.replace("...", each) for term, each in zip(terms, dots, strict=True)]
    result = result.replace("...", longest)
    if len(terms) != 2 or not set(terms[0]) ^ set(terms[1]) <= set(result):
        raise NotImplementedError
    if operands[0].shape.is_fully_defined():  # LiteRT's converter crashes on weights on the left.
        terms, operands = terms[::-1], operands[::-1]
    shared = [axis for axis in terms[0] if axis in terms[1]]
    batch, summed = ([a for a in shared if (a in result) == kept] for kept in (True, False))
    rows, columns = ([axis for axis in term if axis not in shared] for term in terms)
    lengths: dict[str, Tensor] = {}

    def grouped(term: str, tensor: Tensor, *groups: list[str]) -> Tensor:
        own = {axis: tensor.shape[n] or tf.shape(tensor)[n] for n, axis in enumerate(term)}
        lengths.update(own)
        moved = tf.transpose(tensor, [term.index(axis) for group in groups for axis in group])
        sizes = [math.prod(own[axis] for axis in group) for group in groups]
        unknown = [n for n, size in enumerate(sizes) if not isinstance(size, int)]
        return tf.reshape(moved, [-1 if [n] == unknown else size for n, size in enumerate(sizes)])

    each = [[axis] for axis in batch]
    left = grouped(terms[0], operands[0], *each, rows, summed)
    product = tf.matmul(left, grouped(terms[1], operands[1], *each, summed, columns))
    free = [lengths[axis] for axis in rows + columns]
    shape = [*(product.shape[n] or tf.shape(product)[n] for n in range(len(batch))), *free]
    return tf.transpose(
        tf.reshape(product, shape), list(map([*batch, *rows, *columns].index, result))
    )


REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Softplus": lambda x: tf.nn.relu(x) + tf.math.log1p(tf.exp(-tf.abs(x))),
    "Sinh": lambda x: (tf.math.expm1(x) - tf.math.expm1(-x)) / 2,
    "Asinh": _asinh,
    "Erfc": _erfc,
    "Erf": lambda x: 1 - _erfc(x),
    "Ndtri": _ndtri,
    "Lgamma": _lgamma,
    "Betainc": _betainc,
    "Igamma": _igamma,
    "Igammac": lambda a, x: _igamma(a, x, upper=True),
    "IsFinite": lambda x: tf.abs(x) < math.inf,
    "IsInf": lambda x: tf.abs(x) >= math.inf,
    "Select": _select,
    "DivNoNan": lambda x, y: tf.where(tf.equal(y, 0), 0.0, x / y),
    "MulNoNan": lambda x, y: tf.where(tf.equal(y, 0), 0.0, x * y),
    "Xlogy": lambda x, y: tf.where(tf.equal(x, 0), 0.0, x * tf.math.log(y)),
    "Xlog1py": lambda x, y: tf.where(tf.equal(x, 0), 0.0, x * tf.math.log1p(y)),
    "MatrixDiagV3": lambda diagonal, *_: diagonal[..., None] * _identity_like(diagonal),
    "MatrixDiagPartV3": lambda matrix, *_: tf.reduce_sum(matrix * _identity_like(matrix), -1),
    "SigmoidGrad": lambda y, slope: slope * y * (1 - y),
    "TanhGrad": lambda y, slope: slope * (1 - y * y),
    "ReluGrad": lambda slope, x: tf.where(x > 0, slope, 0.0),
    "Einsum": _einsum,
    "Cholesky": _cholesky,
    "LowerBound": _lower_bound,
}
