"""Dense float64 answers, built the slow and obvious way. Nothing here comes from the package.

The Jacobian is taken one row at a time with a tape on the live variables, from a twin of the
model that ends at the logits and shares its layers.
"""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
import tensorflow as tf


def linearise(reader, x, variables=None, connectivity=True):
    """For each output of `reader`: f as (N, T, K), and J as (N, T, K, P)."""
    variables = list({id(v): v for v in variables or reader.trainable_weights}.values())
    raw = [v.value for v in variables]
    x = tf.nest.map_structure(tf.constant, x)

    def outputs():
        return [tf.cast(f, tf.float64) for f in tf.nest.flatten(reader(x, training=False))]

    @tf.function(autograph=False)
    def row(index):
        with tf.GradientTape() as tape:
            number = tf.concat([tf.reshape(f, [-1]) for f in outputs()], 0)[index]
        parts = tape.gradient(number, raw, unconnected_gradients="zero")
        return tf.concat(
            [tf.reshape(tf.cast(tf.convert_to_tensor(g), "float64"), [-1]) for g in parts], 0
        )

    fs = [f.numpy() for f in outputs()]
    sizes = [f.size for f in fs]
    rows = np.stack([row(tf.constant(i)).numpy() for i in range(sum(sizes))])
    if connectivity:
        rows = rows * np.concatenate([v.numpy().ravel() for v in variables])
    fs = [f.reshape(len(f), -1, f.shape[-1] if f.ndim > 1 else 1) for f in fs]
    blocks = np.split(rows, np.cumsum(sizes)[:-1])
    return [(f, block.reshape(*f.shape, -1)) for f, block in zip(fs, blocks, strict=True)]


def hessian(likelihood, f, sigma):
    """Of the negative log-likelihood in the outputs: (N, T, K, K)."""
    eye = np.eye(f.shape[-1])
    if likelihood == "categorical":
        p = scipy.special.softmax(f, axis=-1)
        return p[..., None] * eye - p[..., :, None] * p[..., None, :]
    if likelihood == "bernoulli":
        p = scipy.special.expit(f)
        return (p * (1 - p))[..., None] * eye
    return np.broadcast_to(eye / np.square(sigma), (*f.shape, f.shape[-1]))


def curvature(likelihood, f, jacobian, sigma=1.0, weight=1.0):
    """G = Σ w JᵀHJ. `weight` is a number or (N, T)."""
    h = hessian(likelihood, f, sigma) * np.asarray(weight, float)[..., None, None]
    size = jacobian.shape[-1]
    return jacobian.reshape(-1, size).T @ (h @ jacobian).reshape(-1, size)


def covariance(g, alpha):
    precision = np.eye(len(g)) / alpha**2 + g
    scale = np.diag(precision) ** -0.5
    return np.linalg.inv(precision * scale * scale[:, None]) * scale * scale[:, None]


def output_covariance(jacobian, sigma_matrix):
    """(N, T, K, K)."""
    return jacobian @ sigma_matrix @ np.swapaxes(jacobian, -1, -2)


def score(likelihood, f, y, sigma):
    """The log-likelihood's gradient in the outputs, for dense labels."""
    if likelihood == "categorical":
        return y - scipy.special.softmax(f, axis=-1)
    if likelihood == "bernoulli":
        return y - scipy.special.expit(f)
    return (y - f) / np.square(sigma)


def mode(likelihood, f, jacobian, y, alpha, sigma=1.0, weight=1.0):
    """Where the gradient of the linearised log-posterior vanishes."""
    w = np.asarray(weight, float)[..., None]
    size = jacobian.shape[-1]

    def gradient(c):
        g = w * score(likelihood, f + jacobian @ c, y, sigma)
        return c / alpha**2 - g.ravel() @ jacobian.reshape(-1, size)

    def second(c):
        g = curvature(likelihood, f + jacobian @ c, jacobian, sigma, weight)
        return np.eye(size) / alpha**2 + g

    found = scipy.optimize.root(gradient, np.zeros(size), jac=second, method="lm", tol=1e-13)
    assert np.linalg.norm(gradient(found.x)) < 1e-7 * np.linalg.norm(gradient(np.zeros(size)))
    return found.x


def noise_scale(f, jacobian, y, alpha, weight=1.0):
    """The σ with σ² = RSS/(NK − dof)."""
    w = np.broadcast_to(np.asarray(weight, float)[..., None], f.shape)
    spectrum = np.linalg.eigvalsh(curvature("gaussian", f, jacobian, 1.0, weight)).clip(0)

    def excess(sigma):
        dof = np.sum(alpha**2 * spectrum / (sigma**2 + alpha**2 * spectrum))
        return sigma**2 * (w.sum() - dof) - np.sum(w * (y - f) ** 2)

    return scipy.optimize.brentq(excess, 1e-6, 1e7, xtol=1e-12)


def relative_error(got, want):
    got, want = np.asarray(got, float), np.asarray(want, float)
    assert got.size == want.size, (got.shape, want.shape)
    return np.linalg.norm(got.ravel() - want.ravel()) / np.linalg.norm(want)


def separable(squares):
    """The rᵢcⱼ for which N(0, rᵢcⱼ) is nearest in KL to N(0, squares), by a general optimiser."""
    rows = len(squares)

    def logs(vector):
        return vector[:rows, None] + vector[rows:]

    def divergence(vector):
        ratio = squares * np.exp(-logs(vector))
        return np.sum(ratio + logs(vector)), np.r_[(1 - ratio).sum(1), (1 - ratio).sum(0)]

    start = np.r_[np.log(squares.mean(1)), np.zeros(squares.shape[1])]
    return np.exp(logs(scipy.optimize.minimize(divergence, start, jac=True, tol=1e-9).x))


def kronecker(g, variables, connectivity=True):
    """From G over the weights: the prior's deviations, each variable's (L, R), and their G."""
    deviations, factors, start = [], [], 0
    for variable in variables:
        theta = np.asarray(variable, float).reshape(-1, variable.shape[-1])
        scale = np.sqrt(separable(theta**2)).ravel() if connectivity else np.ones(theta.size)
        span = slice(start, start := start + theta.size)
        block = (g[span, span] * scale * scale[:, None]).reshape(theta.shape * 2)
        (
            deviations.append(scale),
            factors.append((np.einsum("ijkj", block), np.einsum("ijil", block))),
        )
    blocks = [np.kron(left, right) / (np.trace(left) or 1) for left, right in factors]
    return np.concatenate(deviations), factors, scipy.linalg.block_diag(*blocks)
