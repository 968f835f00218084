"""The part of the conformance table that holds Monte Carlo scores against the reference."""

import jax
import numpy as np

import bayes_jax as bj
from bayes_jax._scoring.inputs import Options, run
from tests.conformance import Case, Trial, _invalid

ROWS = 41
SAMPLES = 400
"""They take a kernel more than one round, of which the last is not full."""
OUTPUTS = ["log_likelihood", "posterior", "stderr", "ess"]


def _student_t(means, covariances, **options):
    return bj.student_t(means, covariances, np.linspace(3, 9, len(means)), **options)


def _mixture(means, covariances, **options):
    """Each two forms make a class, and the last class lacks its second."""
    proportions = np.append(np.tile([[0.3, 0.7]], (len(means) // 2 - 1, 1)), [[1, 0]], axis=0)
    by_class = (part.reshape(-1, 2, *part.shape[1:]) for part in (means, covariances))
    return bj.gaussian_mixture(proportions, *by_class, **options)


def _sampled(build_model):
    def trials(case, rng):
        """`observed` names the noise, and may add " and gaps"."""
        classes, features, dtype = case.classes, case.features, case.dtype
        family, missing = case.observed.split()[0], "gaps" in case.observed
        roots = np.eye(features) + rng.normal(size=(classes, features, features)) * 0.3 / features**0.5
        means, x = rng.normal(size=(classes, features)) / 2, dtype(rng.normal(size=(ROWS, features)))
        scales = dtype(rng.uniform(-0.2, 2, x.shape).clip(0))
        x[3, 0], scales[5, -1], x[7] = np.inf, np.nan, 6
        noise_df = dtype(rng.uniform(1, 9, x.shape))
        noise_df[::2] = noise_df[::2, :1]  # One df for a whole row takes code of its own.
        if missing:
            x[rng.random(x.shape) < np.linspace(0, 1, ROWS)[:, None] ** 2] = np.nan

        def trial(name, used=1.0, edit=lambda model: model, units=1.0, x=x, scales=scales, means=means):
            noise = getattr(bj, f"{family}_noise")(
                *[noise_df] * (family == "student_t"), dtype(scales * units)
            )
            options = Options(None, missing, noise, jax.random.key(0), SAMPLES, None, always_sample=True)
            rows, used = dtype(x * units), np.ones(features) * used * units
            full = (roots * used[:, None]) @ (roots * used[:, None]).mT
            diagonals = np.diagonal(full, axis1=1, axis2=2)
            covariances = {"full": full, "tied": full[0], "diag": diagonals, "tied_diag": diagonals[0]}
            model = edit(build_model(means * used, covariances[case.kind], covariance_type=case.kind))
            return Trial(
                name, lambda: dict(zip(OUTPUTS, run(OUTPUTS, model, rows, None, options), strict=True)), 1e-3
            )

        yield trial("bad rows")
        yield trial("a constant column", np.arange(features) > 0)
        yield trial("extreme units", units=np.resize([2e-19, 3e19, 1e-27, 1e27], features))
        yield trial("an invalid model", edit=_invalid)
        # Float64 would not narrow noise of 1e8, and the draws would lose that many of its digits.
        wide = (1e8 if dtype is np.float32 else 1e3) * np.eye(1, features)
        far = {"x": x + wide / 2, "scales": scales + wide, "means": means * (1 + wide / 1e4)}
        yield trial("wide noise, distant classes", **far)

    return trials


CASES = {
    "sampled, Gaussian noise": Case(_sampled(bj.gaussian), 3, 4, observed="gaussian"),
    "sampled, Laplace noise, gaps": Case(_sampled(_student_t), 3, 7, observed="laplace and gaps"),
    "sampled, uniform noise": Case(_sampled(bj.gaussian), 3, 4, "tied_diag", observed="uniform"),
    "sampled, Student-t noise, gaps, in chunks": Case(
        _sampled(bj.gaussian), 23, 16, observed="student_t and gaps"
    ),
    "sampled, gaps, many components": Case(_sampled(_mixture), 70, 7, "diag", observed="laplace and gaps"),
    "sampled, float64": Case(
        _sampled(_student_t), 3, 6, "tied", observed="gaussian and gaps", dtype=np.float64
    ),
}
