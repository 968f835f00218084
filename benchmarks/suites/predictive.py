"""Held-out log loss with few rows a class: the predictive fit against plug-in fits"""

import numpy as np

import bayes_jax as bj

SPLITS = 30


def log_loss(fit, x, y, rows, rng):
    train = np.concatenate([rng.permutation(np.flatnonzero(y == c))[:rows] for c in np.unique(y)])
    test = np.setdiff1d(np.arange(len(y)), train)
    try:
        model = fit(x[train], y[train])
    except ValueError:  # A singular covariance.
        return np.nan
    return -np.asarray(bj.log_posterior(model, x[test]))[np.arange(len(test)), y[test]].mean()


def run():
    from sklearn import datasets

    fits = {
        "fit_predictive": bj.fit_predictive,
        "shrinkage='auto'": lambda x, y: bj.fit_gaussian(x, y, shrinkage="auto"),
        "no shrinkage": bj.fit_gaussian,
    }
    print(f"\n{'data':<16}{'rows':>5}" + "".join(f"{name:>18}" for name in fits))
    for name in ("iris", "wine", "breast_cancer", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for rows in (5, 20):
            losses = [
                np.mean([log_loss(fit, x, y, rows, np.random.default_rng(seed)) for seed in range(SPLITS)])
                for fit in fits.values()
            ]
            print(f"{name:<16}{rows:>5}" + "".join(f"{loss:18.3f}" for loss in losses))
