"""The part of the conformance table that holds Monte Carlo scores against the reference."""

import jax
import numpy as np

import bayes_jax as bj
from bayes_jax._scoring.inputs import Options, run
from tests.conformance import Case, Trial, _invalid


def _sampled(case, rng):
    """`observed` names the noise. Its 400 samples take a block of GPU threads more than one round."""
    rows, classes, features = 41, case.classes, case.features
    roots = np.eye(features) + rng.normal(size=(classes, features, features)) * 0.3 / features**0.5
    means, x = rng.normal(size=(classes, features)) / 2, np.float32(rng.normal(size=(rows, features)))
    scales = np.float32(rng.uniform(-0.2, 2, x.shape).clip(0))
    x[3, 0], scales[5, -1], x[7] = np.inf, np.nan, 6
    noise_df = (np.float32(rng.uniform(1, 9, features)),) * (case.observed == "student_t")
    outputs = ["log_likelihood", "posterior", "stderr", "ess"]

    def trial(name, used, edit=lambda model: model, units=1.0, x=x, scales=scales, means=means):
        noise = getattr(bj, f"{case.observed}_noise")(*noise_df, np.float32(scales * units))
        options = Options(None, False, noise, jax.random.key(0), 400, None, always_sample=True)
        rows, used = np.float32(x * units), used * units
        covariances = (roots * used[:, None]) @ (roots * used[:, None]).mT
        covariances = {"full": covariances, "tied_diag": np.diag(covariances[0])}[case.kind]
        df = (np.linspace(3, 9, classes),) * (case.observed == "laplace")
        model = (bj.student_t if df else bj.gaussian)(
            means * used, covariances, *df, covariance_type=case.kind
        )
        model = edit(model)
        return Trial(
            name, lambda: dict(zip(outputs, run(outputs, model, rows, None, options), strict=True)), 1e-3
        )

    yield trial("bad rows", np.ones(features))
    yield trial("a constant column", np.arange(features) > 0)
    yield trial("extreme units", np.ones(features), units=np.resize([2e-19, 3e19, 1e-27, 1e27], features))
    yield trial("an invalid model", np.ones(features), _invalid)
    wide = 1e8 * np.eye(1, features)
    far = {"x": x + wide / 2, "scales": scales + wide, "means": means * (1 + wide / 1e4)}
    yield trial("wide noise, distant classes", np.ones(features), **far)


CASES = {
    "sampled, Gaussian noise": Case(_sampled, 3, 4, observed="gaussian"),
    "sampled, Laplace noise": Case(_sampled, 3, 4, observed="laplace"),
    "sampled, uniform noise": Case(_sampled, 3, 4, "tied_diag", observed="uniform"),
    "sampled, Student-t noise, in chunks": Case(_sampled, 23, 16, observed="student_t"),
}
