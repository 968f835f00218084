"""The table that holds every back end against the reference. It needs no pytest, so it runs on any device.

A case is one compiled program. Its trials vary only the values: bad rows, ties, far offsets, invalid models.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax import _kernels as kernels
from bayes_jax._core.layout import Layout
from bayes_jax._families.gaussian.reduced_rank import with_reduced_rank
from bayes_jax._kernels.dispatch.choice import using
from bayes_jax._models.abilities import observed
from bayes_jax._models.corrections import Corrections
from bayes_jax._rules.fixed_weights import FixedWeights
from bayes_jax._scoring.inputs import Options, run

ROWS = 1237
"""With a small memory budget, these make several tiles, of which the last steps back."""
RANK = 7
"""That of low-rank covariances. It is one more than a block of sums."""
OUTPUTS = ["action", "risk", "confidence", "log_evidence", "posterior", "log_posterior", "log_discriminant"]
UNDIFFERENTIATED = ("an invalid model", "equal classes")
"""These trials have no derivatives to agree on: NaN scores, or ties and terms that cancel exactly."""


class Trial(NamedTuple):
    name: str
    compute: Callable[[], dict[str, Any]]
    tolerance: float = 3e-5


@dataclasses.dataclass(frozen=True)
class Case:
    trials: Callable[..., Any]
    classes: int
    features: int
    kind: str = "full"
    rule: str = "most probable"
    """A key of `RULES`."""
    observed: str = "whole"
    """Or any of "gaps", "error bars" and "error covariances", joined by " and "."""
    dtype: type = np.float32
    rows_dtype: Any = None
    plans: tuple[str, ...] = ("cpu",)
    """The XLA plans that have code of their own for this case."""
    top: int | None = None
    calibrated: bool = False
    mean_rank: int | None = None
    differentiated: tuple[str, ...] = ()
    """If it names outputs, the case gives the cotangents that theirs lead to, for all its float inputs."""


def pulled_back(function, *inputs):
    """The cotangent of each float leaf of the inputs, when each output's entries have arbitrary ones."""
    found, pull_back = jax.vjp(function, *inputs)
    rng = np.random.default_rng(1)
    leaves = jax.tree.leaves_with_path(
        pull_back(jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), found))
    )
    return {
        f"cotangent of {jax.tree_util.keystr(path)}": leaf
        for path, leaf in leaves
        if leaf.dtype != jax.float0
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scoring_cotangents(outputs, static_options, model, rows, rule, priors, noise, key):
    def compute(model, rows, rule, priors, noise):
        return run(
            list(outputs), model, rows, rule, static_options._replace(priors=priors, noise=noise, key=key)
        )

    return pulled_back(compute, model, rows, rule, priors, noise)


def _scored(case, outputs, model, rows, rule, options):
    """The function that computes a trial."""
    if not case.differentiated:
        return lambda: dict(zip(outputs, run(outputs, model, rows, rule, options), strict=True))
    static = options._replace(priors=None, noise=None, key=None)
    return lambda: _scoring_cotangents(
        case.differentiated, static, model, rows, rule, options.priors, options.noise, options.key
    )


def _costs(rng, classes, leading=()):
    loss = rng.uniform(1, 3, (*leading, classes + 1, classes)) * (1 - np.eye(classes + 1, classes))
    loss[..., -1, :] = loss[..., 0, :]  # The last action ties with the first, and must never be taken.
    return loss


def _spoiled(values):
    values.reshape(ROWS, -1)[[5, 900], 0] = np.nan
    return values


def _invalid(model):
    return jax.device_put(jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), model))


RULES = {
    "most probable": lambda rng, classes: None,
    "chow": lambda rng, classes: bj.min_risk(reject_cost=0.25, min_margin=0.1, outlier_level=0.02),
    "costs": lambda rng, classes: bj.min_risk(_costs(rng, classes), reject_cost=0.6, min_margin=0.1),
    "costs by class": lambda rng, classes: bj.min_risk(
        _costs(rng, classes), reject_cost=np.append(rng.uniform(0.1, 0.7, classes - 1), np.inf)
    ),
    "costs by row": lambda rng, classes: bj.min_risk(
        _spoiled(_costs(rng, classes, (ROWS,))),
        reject_cost=np.where(
            rng.random((ROWS, 1)) < 0.2, np.inf, np.roll(_spoiled(rng.random((ROWS, 1))), 1)
        ),
        min_margin=np.roll(_spoiled(rng.uniform(-0.01, 0.5, ROWS)), 2),
    ),
    "coin": lambda rng, classes: FixedWeights(
        *jax.device_put((np.float32(rng.normal(size=(2, classes))), np.float32([0.3, 0.7])))
    ),
}


def _scoring(case, rng):
    """Draws what the trials of a case share, and returns the function that scores one model and its rows."""
    rule, features = RULES[case.rule](rng, case.classes), case.features
    priors = std = matrices = None
    if case.rule == "costs by row":
        priors = np.roll(_spoiled(rng.dirichlet(np.ones(case.classes), ROWS)), 3, axis=0)
        priors[:2] = np.eye(case.classes)[-1], np.ones(case.classes)
    hidden = rng.random((ROWS, features)) < np.linspace(0, 1, ROWS)[rng.permutation(ROWS), None]
    if "error bars" in case.observed:
        std = _spoiled(rng.uniform(-0.1, 1, (ROWS, features)).clip(0))
        std[11, -1], hidden[11] = 1e20, False  # Its square overflows.
    if "error covariances" in case.observed:
        roots = rng.normal(size=(ROWS, features, features - 1)) / features
        matrices = _spoiled(roots @ roots.mT)
        matrices[7, 0, 1] = matrices[7, 1, 0] = 9
    budget = 1000 * case.classes * features * (1 if case.observed == "whole" else features)
    options = Options(priors, "gaps" in case.observed, None, jax.random.key(0), 4, budget, top=case.top)
    outputs = OUTPUTS + ["squared_mahalanobis"] * (case.trials is not _discrete)
    outputs += ["top_indices", "top_log_posterior"] * bool(case.top)
    corrections = None
    if case.calibrated:
        curve = [0.7, 4.0, 9.0 if case.trials is _discrete else np.inf]
        arrays = curve, rng.normal(size=case.classes), -rng.random(case.classes), [-6.0, 0.0], [-9.0, 0.0]
        *curves, rates, levels = jax.device_put([np.array(array, case.dtype) for array in arrays])
        corrections = Corrections(kernels.Calibration(*curves), rates, levels)

    def score(model, x, units=1.0):
        noise = None if std is None else bj.gaussian_noise(np.minimum(std * units, 1e38))
        if matrices is not None:
            noise = bj.gaussian_noise(covariance=matrices * np.outer(units, units))
        x = np.where(hidden, np.nan, x) if options.missing else x
        with np.errstate(over="ignore"):
            rows = x.astype(case.rows_dtype or case.dtype)
        seen = options._replace(noise=noise)
        model = model if corrections is None else model.with_corrections(corrections)
        return _scored(case, outputs, model, rows, rule, seen)

    return score


def _elliptical(case, rng, df=None):
    classes, features, score = case.classes, case.features, _scoring(case, rng)
    is_tied, is_dense = case.kind.startswith("tied"), case.kind in ("full", "tied")
    means = rng.normal(size=(classes, features)) * 2 / features**0.5
    roots = np.eye(features) + is_dense * rng.normal(size=(classes, features, features)) * 0.3 / features**0.5
    roots = roots * rng.uniform(0.8, 1.25, (classes, 1 if "spherical" in case.kind else features, 1))
    roots = roots[[0] * classes] if is_tied else roots
    priors, y = rng.dirichlet(np.full(classes, 5.0)), rng.integers(classes, size=ROWS)
    if is_low_rank := "low_rank" in case.kind:
        loadings = rng.normal(size=(classes, features, RANK)) * 0.3
        roots = np.concatenate([roots, loadings[[0] * classes] if is_tied else loadings], axis=2)
    if case.mean_rank:
        means = rng.normal(size=(classes, case.mean_rank - 1)) @ means[: case.mean_rank - 1] / 2
    white = rng.normal(size=(ROWS, roots.shape[2]))
    is_far = (np.arange(classes) % 2)[:, None]

    def trial(
        name,
        means=means,
        roots=roots,
        priors=priors,
        tolerance=3e-5,
        edit=lambda model, x: (model, x),
        units=None,
    ):
        units = np.ones(features) if units is None else units
        means, roots = (means * units).astype(case.dtype).astype(float), roots * units[:, None]
        covariances = roots @ roots.mT if is_dense else (roots**2).sum(axis=-1)
        covariances = covariances.max(axis=1) if "spherical" in case.kind else covariances
        arguments = (means, covariances[0] if is_tied else covariances, *([] if df is None else [df]), priors)
        if is_low_rank:
            chosen_roots = roots[0] if is_tied else roots
            parts = chosen_roots[..., features:], (chosen_roots[..., :features] ** 2).sum(axis=-1)
            model = bj.low_rank_gaussian(means, *parts, priors, covariance_type=case.kind)
        else:
            model = (bj.gaussian if df is None else bj.student_t)(*arguments, covariance_type=case.kind)
        if case.mean_rank:
            offsets = (means - means.mean(axis=0)) / units
            basis = np.linalg.svd(offsets)[2][: case.mean_rank] * np.asarray(model.used)
            model = model.with_density(
                with_reduced_rank(model.density, means.mean(axis=0), basis * units, offsets @ basis.T)
            )
        x = means[y]
        for c, root in enumerate(roots):
            x[y == c] += white[y == c] @ root.T
        model, x = edit(model, x)
        return Trial(name, score(model, x, units), tolerance)

    def with_bad_rows(model, x):
        x[[0, 700, 701, -1], [0, -1, 0, -1]] = (
            np.nan,
            np.inf,
            -1e35 if case.dtype is np.float32 else -1e305,
            -np.inf,
        )
        return model, x

    def with_far_rows(model, x):
        return model, x * np.geomspace(1, 1e8, ROWS)[:, None]

    if np.dtype(case.rows_dtype).kind == "u":
        yield trial(
            "narrow rows", means * 20 + 128, roots * 20, edit=lambda model, x: (model, x.clip(0, 255))
        )
        return
    yield trial("bad rows", edit=with_bad_rows)
    yield trial("an invalid model", edit=lambda model, x: (_invalid(model), x))
    yield trial("equal classes", means[[0] * classes], roots[[0] * classes], np.full(classes, 1 / classes))
    if classes > 1:
        yield trial("a zero prior", priors=np.append(0, priors[1:] / priors[1:].sum()))
    if features > 1 and "spherical" not in case.kind:
        used = np.arange(features) > 0
        yield trial(
            "a constant column",
            means * used,
            roots * used[:, None],
            edit=lambda model, x: (model, x + 5 * ~used),
        )
    if case.rows_dtype is not None:
        return
    # A float32 error covariance cannot have the units that error bars can.
    extremes = [1e-13, 1e18] if "error covariances" in case.observed else [2e-19, 3e19, 1e-27, 1e27]
    units = np.append(extremes, np.ones(features))[:features]
    yield trial("extreme units", units=units[[0] * features] if "spherical" in case.kind else units)
    yield trial("an offset", means + 1e4, tolerance=2e-3)
    yield trial("distant classes", means + 1e4 * is_far, tolerance=2e-3)
    if is_low_rank:
        yield trial(
            "large loadings", roots=roots * np.append(np.ones(features), [300] * RANK), tolerance=2e-3
        )
    if case.differentiated and is_dense and not case.mean_rank:
        thin = np.linalg.qr(rng.normal(size=(features, features)))[0] * np.geomspace(1, 1e-2, features)
        yield trial("ill-conditioned classes", means @ thin.T, thin @ roots, tolerance=2e-3)
    if is_tied and df is None and case.rule == "most probable":
        yield trial("far rows", edit=with_far_rows, tolerance=2e-3)
    if not is_tied:
        yield trial("very distant classes", means + 1e6 * is_far, tolerance=2e-3)
        narrow = np.where(is_far, means / 100 + 100, means), roots * np.where(is_far, 0.01, 1)[..., None]
        yield trial("narrow distant classes", *narrow, tolerance=2e-3)


def _student_t(case, rng):
    return _elliptical(case, rng, df=rng.uniform(2, 30, case.classes))


def _discrete(case, rng):
    classes, features, score = case.classes, case.features, _scoring(case, rng)
    sizes = (
        [2] * features
        if case.kind == "binary"
        else rng.integers(1, 6, features) + np.eye(features, dtype=int)[0]
    )
    tables = [rng.dirichlet(np.full(size, 2.0), classes) for size in sizes]
    x = rng.integers(sizes, size=(ROWS, features)).astype(float)
    bad = [7, 2.5, -2, np.inf, np.nan, -1] if case.rows_dtype is None else [7, 255]
    x[np.arange(len(bad)) * 200, 0] = bad

    priors = rng.dirichlet(np.full(classes, 5.0))

    def model(tables):
        if case.kind == "binary":
            return bj.bernoulli(np.stack(tables, axis=1)[..., 1], priors)
        return bj.categorical(tables, priors)

    yield Trial("bad codes", score(model(tables), x))
    yield Trial("an invalid model", score(_invalid(model(tables)), x))
    first = np.eye(sizes[0])
    yield Trial("a certain value", score(model([np.vstack([first[:2], tables[0][2:]]), *tables[1:]]), x))
    yield Trial("an impossible value", score(model([first[[0] * classes], *tables[1:]]), x))
    if case.kind == "binary":
        rare = [np.stack([table[:, 0] * 1e-12, 1 - table[:, 0] * 1e-12], axis=1) for table in tables]
        yield Trial("rare zeros", score(model(rare), np.ones_like(x)), 2e-3)


def _unbounded_linear(case, rng):
    weights = np.float32(rng.normal(size=(case.classes, case.features)))
    weights[0, 0] = -np.inf
    x = np.float32(rng.poisson(1.0, (ROWS, case.features)))
    x[[0, 1, 2, 3], 1] = np.nan, np.inf, 3e38, -1
    head = kernels.Head(np.zeros(case.classes, np.float32), outputs=tuple(OUTPUTS), memory_budget=10**5)
    operands = jax.device_put(
        (kernels.Rows(x, missing="gaps" in case.observed), weights, head, weights[:, 1])
    )
    compute = functools.partial(_linear, nonnegative=case.kind == "counts")
    yield _trial_of(case, "counts", compute, *operands)


def _trial_of(case, name, function, *inputs, tolerance=3e-5):
    """The function gives a dict of outputs."""

    def chosen(*inputs):
        return {
            output: values for output, values in function(*inputs).items() if output in case.differentiated
        }

    compute = jax.jit(functools.partial(pulled_back, chosen)) if case.differentiated else function
    return Trial(name, lambda: compute(*inputs), tolerance)


@functools.partial(jax.jit, static_argnames="nonnegative")
def _linear(rows, weights, head, bias, nonnegative):
    return kernels.linear(rows, kernels.Weights(weights, bias, nonnegative=nonnegative), head)


def _sparse_sums(case, rng):
    table = rng.normal(size=(case.features, case.classes)).astype(case.dtype)
    table[0, -1] = -np.inf
    bounds = np.int32(5 + np.cumsum(np.append(0, rng.poisson(3.0, ROWS))))
    columns = rng.integers(case.features, size=bounds[-1] + 9, dtype=np.int32)
    values = rng.poisson(1.5, len(columns)).astype(case.rows_dtype or case.dtype)
    columns[[0, 40, 80, -1]] = -1, -1, case.features, 2**31 - 1
    if case.rows_dtype is None:
        values[[1, 100, 200, 300, -2]] = np.nan, np.nan, np.inf, -1, np.nan
    entries = kernels.Entries(values, columns, np.stack([bounds[:-1], bounds[1:]], axis=1))
    compute = jax.jit(lambda entries, table: {"sums": kernels.sparse_sums(entries, table)})
    yield _trial_of(case, "bad entries", compute, entries, table)


def _components(case, rng):
    """Each class mixes two forms, save the last, whose second is padding."""
    count = 2 * case.classes
    roots = np.eye(case.features) + rng.normal(size=(count, case.features, case.features)) / 9
    covariances = {"full": roots @ roots.mT, "tied": roots[0] @ roots[0].T, "diag": (roots**2).sum(axis=-1)}
    model = bj.gaussian(
        rng.normal(size=(count, case.features)), covariances[case.kind], covariance_type=case.kind
    )
    log_proportions = np.log(rng.dirichlet([3, 3], case.classes))
    log_proportions[-1] = 0, -np.inf
    x = rng.normal(size=(ROWS, case.features)) * 2
    x[rng.random(x.shape) < (0.3 if "gaps" in case.observed else 0.01)] = np.nan
    operands = (np.float32(x), model, np.float32(log_proportions))
    yield Trial("bad rows", lambda: mixed(*operands, missing="gaps" in case.observed))


def _mixture_problem(case, rng):
    """A mixture with padding, rows as the case observes them, their classes, and their noise."""
    shape, features = (case.classes, 3), case.features
    is_dense, is_tied = case.kind in ("full", "tied"), case.kind.startswith("tied")
    roots = np.eye(features) + rng.normal(size=(*shape, features, features)) * 0.3 / features**0.5
    covariances = roots @ roots.mT if is_dense else (roots**2).sum(axis=-1)
    proportions = rng.dirichlet([3, 3, 3], case.classes)
    proportions[0] = 0.4, 0, 0.6
    means = rng.normal(size=(*shape, features)) * 2 / features**0.5
    given = covariances[0, 0] if is_tied else covariances
    model = bj.gaussian_mixture(proportions, means, given, covariance_type=case.kind)
    x, noise = rng.normal(size=(ROWS, features)) * 1.5, None
    if "gaps" in case.observed:
        x[rng.random(x.shape) < np.linspace(0, 1, ROWS)[rng.permutation(ROWS), None] ** 3] = np.nan
    std = 10 ** rng.uniform(-4, 0.5, (ROWS, features + 1))
    if "error bars" in case.observed:
        noise = bj.gaussian_noise(std[:, 1:])
    if "error covariances" in case.observed:
        roots = rng.normal(size=(ROWS, features, features - 1)) / features
        noise = bj.gaussian_noise(covariance=roots @ roots.mT)
    if "mixing" in case.observed:
        differences = np.eye(features + 1, features) - np.eye(features + 1, features, -1)
        noise = bj.gaussian_noise(np.where(rng.random(std.shape) < 0.25, np.inf, std), mixing=differences)
    return model, x.astype(case.rows_dtype or case.dtype), rng.integers(case.classes, size=ROWS), noise


def _mixtures(case, rng):
    model, x, _, noise = _mixture_problem(case, rng)
    x[[5, 900], 0] = np.inf
    rule, outputs = RULES[case.rule](rng, case.classes), [*OUTPUTS, "squared_mahalanobis"]
    model = bj.with_priors(model, rng.dirichlet(np.full(case.classes, 5.0)))
    options = Options(None, "gaps" in case.observed, noise, None, 4, None)
    yield Trial("bad rows", _scored(case, outputs, model, x, rule, options))


def _true_rows(case, rng):
    model, x, _, noise = _mixture_problem(case, rng)
    x[[5, 900], 0] = np.inf
    priors = _spoiled(rng.dirichlet(np.ones(case.classes), ROWS)) if case.rule == "costs by row" else None

    def compute(model, x):
        found = bj.impute(model, x, noise=noise, priors=priors)
        return {"mean": found.mean, "log of std": jnp.log(found.std)}

    yield _trial_of(case, "bad rows", compute, model, x, tolerance=1e-4)


def _component_moments(case, rng):
    model, x, y, noise = _mixture_problem(case, rng)
    weights = rng.uniform(-0.5, 2, ROWS).clip(0).astype(case.dtype) * 50 / ROWS
    y[::7], x[weights == 0, 0] = -1, np.inf

    def trial(name, x, y):
        compute = functools.partial(_sum_components, missing="gaps" in case.observed)
        return _trial_of(case, name, compute, model, x, y, weights, noise)

    yield trial("rows that are not read", x, y)
    yield trial("an absent class", x, np.where(y == 1, 0, y))


@functools.partial(jax.jit, static_argnums=5)
def _sum_components(model, x, y, weights, noise, missing):
    rows, forms = observed(x, model.density.forms(with_covariances=True), missing, noise)
    found = kernels.component_moments(kernels.LabeledRows(rows, y, weights), forms)
    return found.statistics._asdict() | {"log_likelihoods": found.log_likelihoods}


@functools.partial(jax.jit, static_argnames="missing")
def mixed(x, model, log_proportions, missing=False):
    """Scores rows under mixtures of the model's classes, which lie side by side."""
    forms = dataclasses.replace(
        model.density.forms(with_covariances=missing), log_proportions=log_proportions
    )
    outputs = (*OUTPUTS, "squared_mahalanobis", "log_likelihood")
    # Under equal priors, rounding would decide a row that has nothing visible.
    log_priors = jnp.linspace(-1.0, -1.1, len(log_proportions))
    head = kernels.Head(log_priors, log_outlier_level=jnp.log(jnp.float32(0.05)), outputs=outputs)
    return (kernels.quadratic_observed if missing else kernels.quadratic)(
        kernels.Rows(x, missing=missing), forms, head
    )


def _table(case, rng):
    """Blocks of columns that lie among each other. The `kind` lists the families, joined by " and "."""
    families, classes = case.kind.split(" and "), case.classes
    y = np.arange(ROWS) % classes
    x = rng.normal(size=(ROWS, case.features)) + rng.normal(size=(classes, case.features))[y] / 2
    blocks = []
    for first, family in enumerate(families):
        columns = list(range(first, case.features, len(families)))
        if family in ("binary", "codes", "counts"):
            x[:, columns] = np.round(x[:, columns]).clip(0, 1 if family == "binary" else 2)
        fit = {
            "binary": bj.fit_bernoulli,
            "codes": bj.fit_categorical,
            "counts": bj.fit_poisson,
            "bins": functools.partial(bj.fit_independent, binned=True, num_bins=11),
        }.get(family, functools.partial(bj.fit_gaussian, covariance_type=family))
        blocks.append((columns, fit(x[:, columns], y)))
    model = bj.with_priors(bj.independent(blocks), rng.dirichlet(np.full(classes, 5.0)))
    if "gaps" in case.observed:
        x[rng.random(x.shape) < rng.random((ROWS, 1))] = np.nan
    x[np.arange(len(families)) * 200, np.arange(len(families))] = np.inf
    x[-1, -1] = np.nan
    outputs = (
        OUTPUTS[:3] if "counts" in families else OUTPUTS + ["squared_mahalanobis"] * (families != ["bins"])
    )
    rule, options = (
        RULES[case.rule](rng, classes),
        Options(None, "gaps" in case.observed, None, None, 4, None),
    )
    for name, scored in ("bad rows", model), ("an invalid model", _invalid(model)):
        yield Trial(name, _scored(case, outputs, scored, np.float32(x), rule, options))


def _outside_scores(case, rng):
    rule, scores = RULES[case.rule](rng, case.classes), rng.normal(size=(ROWS, case.classes)) * 3
    scores[[0, 1, 2, 3], [0, -1, 0, -1]] = np.nan, np.nan, np.inf, -np.inf
    scores[4], scores[6] = -np.inf, 0
    scores = scores.astype(case.rows_dtype or case.dtype)
    options = {"log_likelihood": scores, "key": jax.random.key(0)}
    yield Trial("bad scores", lambda: {"action": bj.apply_rule(rule, scores, **options)})


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _statistics(members, classes, layout, differentiated):
    def compute(x):
        found = kernels.moments(dataclasses.replace(members, x=x), classes, layout)
        return {"counts": found.counts, "means": found.means, "covariances": found.scatter / ROWS}

    return pulled_back(compute, members.x) if differentiated else compute(members.x)


def _moments(case, rng):
    layout = Layout(dense=case.kind in ("full", "tied"), tied=case.kind.startswith("tied"))
    x = rng.normal(size=(ROWS, case.features))
    y = rng.integers(case.classes - 1, size=ROWS)  # The last class is absent.
    weights = rng.uniform(-0.2, 2, ROWS).clip(0)
    for name, offset in ("near 0", 0), ("an offset", 100):
        members = jax.device_put(
            kernels.Members(np.where(weights[:, None] == 0, np.nan, x + offset), y, weights)
        )
        compute = functools.partial(_statistics, members, case.classes, layout, bool(case.differentiated))
        yield Trial(name, compute, 1e-4)


ALL_PLANS = ("cpu", "gpu", "tpu")
GAPS_AND_BARS = "gaps and error bars"
CASES = {
    "full, few features": Case(_elliptical, 3, 4, rule="costs", plans=ALL_PLANS),
    "full, the longest written-out sum": Case(_elliptical, 2, 16, rule="chow"),
    "full, a narrow matmul": Case(_elliptical, 3, 50),
    "full, groups of classes": Case(_elliptical, 131, 35, rule="costs", plans=("cpu", "gpu")),
    "full, float64": Case(_elliptical, 3, 4, rule="costs by class", dtype=np.float64),
    "full, one class": Case(_elliptical, 1, 2, rule="chow"),
    "full, uint8 rows": Case(_elliptical, 3, 2, rows_dtype=np.uint8),
    "full, costs by row": Case(_elliptical, 3, 2, rule="costs by row", plans=("cpu", "gpu")),
    "tied, few features": Case(_elliptical, 3, 4, "tied", plans=("cpu", "gpu")),
    "tied, many classes": Case(_elliptical, 41, 20, "tied", rule="chow"),
    "tied spherical, a coin": Case(_elliptical, 4, 1, "tied_spherical", rule="coin"),
    "diagonal, few features": Case(_elliptical, 3, 5, "diag", rule="chow", plans=("cpu", "tpu")),
    "diagonal, many features": Case(_elliptical, 3, 70, "diag", rows_dtype=jnp.bfloat16),
    "diagonal, many classes": Case(_elliptical, 18, 131, "diag"),
    "tied, wide": Case(_elliptical, 7, 67, "tied", rule="chow"),
    "tied, split products": Case(_elliptical, 129, 128, "tied_diag", top=3, plans=("gpu",)),
    "full, split products": Case(_elliptical, 2, 257, plans=("gpu",)),
    "low rank, split products": Case(_elliptical, 19, 128, "low_rank", plans=("gpu",)),
    "tied, reduced rank": Case(_elliptical, 9, 20, "tied", mean_rank=4),
    "low rank": Case(_elliptical, 3, 67, "low_rank", rule="chow", plans=("cpu", "gpu")),
    "low rank, tied": Case(_elliptical, 3, 9, "tied_low_rank", plans=()),
    "the best classes": Case(_elliptical, 35, 4, "diag", rule="costs by row", top=18, plans=("cpu", "gpu")),
    "calibrated": Case(_elliptical, 3, 4, rule="chow", calibrated=True),
    "calibrated, binary": Case(_discrete, 3, 4, "binary", rule="costs", plans=(), calibrated=True),
    "Student-t": Case(_student_t, 3, 4, rule="chow"),
    "Student-t, tied, gaps": Case(_student_t, 3, 3, "tied", rule="chow", observed="gaps"),
    "gaps, one feature": Case(_elliptical, 3, 1, observed="gaps"),
    "gaps, grouped solves": Case(_elliptical, 3, 7, rule="chow", observed="gaps", plans=ALL_PLANS),
    "gaps, tied": Case(_elliptical, 3, 4, "tied", observed="gaps", plans=("cpu", "gpu")),
    "gaps, many features": Case(_elliptical, 2, 34, observed="gaps", plans=("gpu",)),
    "error bars": Case(_elliptical, 3, 4, rule="chow", observed=GAPS_AND_BARS, plans=("cpu", "gpu")),
    "error bars, tied diagonal": Case(
        _elliptical, 3, 4, "tied_diag", observed=GAPS_AND_BARS, plans=("cpu", "gpu")
    ),
    "error bars, many features": Case(_elliptical, 2, 17, "tied", observed="error bars"),
    "error covariances": Case(
        _elliptical, 3, 3, "diag", observed="gaps and error covariances", plans=("cpu", "gpu")
    ),
    "binary": Case(_discrete, 3, 20, "binary", rows_dtype=np.uint8),
    "binary, few features": Case(_discrete, 3, 4, "binary", rule="chow", plans=("cpu", "gpu")),
    "binary, gaps": Case(_discrete, 3, 5, "binary", observed="gaps"),
    "counts, gaps": Case(_unbounded_linear, 3, 5, observed="gaps"),
    "counts, none negative": Case(_unbounded_linear, 3, 5, "counts"),
    "categorical": Case(_discrete, 3, 9, "codes", rule="costs", plans=("cpu", "gpu")),
    "categorical, gaps": Case(_discrete, 3, 4, "codes", observed="gaps"),
    "outside scores": Case(_outside_scores, 3, 0, rule="costs by row", rows_dtype=np.float16),
    "outside scores, many classes": Case(_outside_scores, 40, 0, rule="costs by class", plans=("cpu", "gpu")),
    "outside scores, a coin": Case(_outside_scores, 3, 0, rule="coin", plans=("gpu",)),
    "moments": Case(_moments, 3, 4, plans=()),
    "moments, float64": Case(_moments, 3, 4, "tied_diag", dtype=np.float64, plans=()),
    "moments, many features": Case(_moments, 3, 19, plans=()),
    "moments, diagonal": Case(_moments, 3, 9, "diag", plans=()),
    "components": Case(_components, 3, 4, plans=()),
    "components, tied": Case(_components, 3, 4, "tied"),
    "components, gaps": Case(_components, 3, 4, "diag", observed="gaps"),
    "components, error bars": Case(_mixtures, 3, 4, rule="chow", observed=GAPS_AND_BARS, plans=()),
}
CPU_CASES = {
    "low rank, gaps": Case(_elliptical, 3, 9, "low_rank", rule="chow", observed=GAPS_AND_BARS),
    "low rank, tied, gaps": Case(_elliptical, 3, 9, "tied_low_rank", observed="gaps"),
    "sparse, few outputs": Case(_sparse_sums, 3, 40),
    "sparse, whole numbers": Case(_sparse_sums, 21, 7, rows_dtype=np.uint8),
    "sparse, many outputs": Case(_sparse_sums, 131, 7, dtype=np.float64),
    "mixing": Case(_mixtures, 3, 4, rule="chow", observed="gaps and mixing"),
    "mixing, tied": Case(_mixtures, 3, 4, "tied_diag", observed="mixing"),
    "true rows": Case(_true_rows, 3, 4, observed="gaps"),
    "true rows, error bars": Case(_true_rows, 3, 4, "diag", rule="costs by row", observed=GAPS_AND_BARS),
    "true rows, error covariances": Case(
        _true_rows, 3, 3, "tied", observed="error covariances", dtype=np.float64
    ),
    "true rows, mixing": Case(_true_rows, 3, 4, observed="gaps and mixing"),
    "moments of components": Case(_component_moments, 3, 4),
    "moments of components, many features": Case(_component_moments, 2, 19, "tied", rows_dtype=np.float16),
    "moments of components, gaps": Case(_component_moments, 3, 5, observed="gaps", dtype=np.float64),
    "moments of components, tied, gaps": Case(_component_moments, 3, 4, "tied", observed="gaps"),
    "moments of components, diagonal, gaps": Case(_component_moments, 3, 9, "diag", observed="gaps"),
    "moments of components, error bars": Case(_component_moments, 3, 4, "tied_diag", observed=GAPS_AND_BARS),
    "moments of components, error covariances": Case(_component_moments, 3, 4, observed="error covariances"),
    "moments of components, mixing": Case(_component_moments, 3, 4, "diag", observed="gaps and mixing"),
}
"""These reach the operations that only the CPU kernels have."""
GPU_CASES = {
    "full, the widest": Case(_elliptical, 3, 64, rule="chow"),
    "full, more classes than are staged": Case(_elliptical, 47, 12, rule="costs by class"),
    "full, half-precision rows": Case(_elliptical, 3, 24, rule="coin", rows_dtype=np.float16),
    "full, an odd width": Case(_student_t, 5, 19, top=3, calibrated=True),
    "full, rows in two lanes": Case(_elliptical, 2, 130, rule="costs by row"),
    "components, many features": Case(_components, 3, 18),
    "tied, the widest": Case(_elliptical, 3, 64, "tied", rule="chow"),
    "diagonal, bfloat16 rows": Case(_elliptical, 3, 6, "diag", rows_dtype=jnp.bfloat16),
    "gaps, more classes than are staged": Case(_elliptical, 33, 16, observed="gaps"),
    "gaps, the widest": Case(_student_t, 2, 64, rule="chow", observed="gaps", rows_dtype=np.float16),
    "gaps, tied, the widest for one thread": Case(_elliptical, 3, 16, "tied", observed="gaps"),
    "error bars and gaps, a wide team": Case(_mixtures, 2, 33, observed=GAPS_AND_BARS),
    "error bars, wide and diagonal": Case(_elliptical, 3, 41, "tied_diag", observed=GAPS_AND_BARS),
    "categorical, groups of classes": Case(_discrete, 21, 19, "codes", rows_dtype=np.uint8),
    "binned, gaps": Case(_table, 3, 18, "bins", observed="gaps"),
    "a table": Case(_table, 3, 13, "tied and codes and bins and full", rule="costs"),
    "a table with counts": Case(_table, 3, 7, "diag and counts and binary"),
    "a table with gaps": Case(_table, 3, 29, "full and codes and binary", observed="gaps"),
    "error bars, the widest diagonal": Case(_elliptical, 3, 32, "diag", observed=GAPS_AND_BARS),
    "error bars, an odd width": Case(_student_t, 3, 11, rule="chow", observed="error bars"),
    "error covariances, tied": Case(_elliptical, 3, 5, "tied", observed="error covariances"),
    "binary, groups of classes": Case(_discrete, 37, 49, "binary", rule="costs", observed="gaps"),
    "moments of components, float32 gaps": Case(_component_moments, 3, 5, observed="gaps"),
    "true rows, tied": Case(_true_rows, 3, 3, "tied", observed="error covariances"),
    "moments, tied": Case(_moments, 3, 40, "tied"),
}
GPU_CASES |= {
    name: case
    for name, case in CPU_CASES.items()
    if case.dtype is np.float32
    and (
        case.trials in (_mixtures, _true_rows)
        or (case.trials is _component_moments and "mixing" not in case.observed)
    )
}
"""These reach the edges and the operations that only the GPU kernels have."""


def check(name, *backends, identical=0, cases=None):
    """Raises `AssertionError` unless each back end, or choice of `kernels`, agrees with the reference.

    A function stands for the back end that its context manager chooses. As many of the first back ends as
    `identical` says must also give the same bits. Another part of the table brings its own `cases`.
    """
    case = (cases or CASES | CPU_CASES | GPU_CASES)[name]
    with jax.enable_x64(case.dtype is np.float64):
        for trial, expected in _answered_trials(case):
            for place, backend in enumerate(backends):
                with _choosing(backend):
                    found = jax.device_get(trial.compute())
                if place == 0:
                    first = found
                for output, right in expected.items():
                    where = f"{backend}; {name}; {trial.name}; {output}"
                    if 0 < place < identical:
                        assert_array_equal(found[output], first[output], where, strict=True)
                    else:
                        _compare(found[output], right, output, trial, where)


@functools.lru_cache(maxsize=1)
def _answered_trials(case):
    with bj.kernels("reference"):
        trials = case.trials(case, np.random.default_rng(0))
        kept = (trial for trial in trials if not (case.differentiated and trial.name in UNDIFFERENTIATED))
        return [(trial, jax.device_get(trial.compute())) for trial in kept]


def _choosing(backend):
    if callable(backend):
        return backend()
    return bj.kernels(backend) if isinstance(backend, str) else using(backend)


def _compare(found, right, output, trial, place):
    assert found.dtype == right.dtype, place
    if output == "action":
        _compare_actions(found, right, trial.tolerance, place)
        return
    if output == "top_indices":
        # Close classes may change places, and their log-posteriors are compared too.
        assert_array_equal(found == bj.INVALID, right == bj.INVALID, err_msg=place)
        assert (found != right).mean() <= 10 * trial.tolerance, place
        return
    tolerance = trial.tolerance * (1e-7 if right.dtype == np.float64 else 1)
    if output.startswith("cotangent"):
        # A sum is as precise as its largest terms.
        assert np.isfinite(right).all(), place
        # That of narrow rows is rounded to their dtype, which may go either way.
        last_place = float(jnp.finfo(right.dtype).eps)
        found, right = found.astype(np.float64), right.astype(np.float64)
        assert_allclose(found, right, last_place, tolerance * abs(right).max(initial=0), err_msg=place)
        return
    # A difference of log-likelihoods is as precise as the larger of them.
    size = np.nan_to_num(abs(right), posinf=0) if output.endswith("log_posterior") else np.zeros(1)
    size = 1 + size.max(axis=-1, keepdims=True) / 100
    assert_allclose(found / size, right / size, tolerance, tolerance, err_msg=place)


def _compare_actions(found, right, tolerance, place):
    """Only where scores are rounded coarsely may a near tie go the other way. No bad row ever may."""
    assert_array_equal(found == bj.INVALID, right == bj.INVALID, err_msg=place)
    assert (found != right).sum() <= int(tolerance * ROWS), f"{place}: rows {np.flatnonzero(found != right)}"
