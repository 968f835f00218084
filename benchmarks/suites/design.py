"""Held-out error of a full-covariance classifier on few features, over five stratified folds"""

import numpy as np

import bayes_jax as bj

SHRINKAGE = 0.1


def held_out_errors(x, y, dim):
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.feature_selection import f_classif
    from sklearn.model_selection import StratifiedKFold

    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
        model, varies = bj.fit_gaussian(x[train], y[train], shrinkage=SHRINKAGE), x[train].std(axis=0) > 0
        columns = np.eye(x.shape[1])
        matrices = {
            "optimize_projection": np.asarray(bj.optimize_projection(model, dim).matrix),
            "LDA": LinearDiscriminantAnalysis().fit(x[train], y[train]).scalings_[:, :dim],
            "PCA": PCA(dim).fit(x[train]).components_.T,
            "select_features": columns[:, bj.select_features(model, dim).indices],
            "best F scores": columns[:, varies][
                :, np.argsort(f_classif(x[train][:, varies], y[train])[0])[-dim:]
            ],
        }
        yield {
            name: np.mean(
                bj.decide(bj.fit_gaussian(x[train] @ a, y[train], shrinkage=SHRINKAGE), x[test] @ a)
                != y[test]
            )
            for name, a in matrices.items()
        }


def run():
    try:
        from sklearn import datasets
    except ImportError:
        print("  skipped: scikit-learn is not installed")
        return
    for name, dim in (("digits", 2), ("digits", 4), ("digits", 8), ("wine", 2), ("breast_cancer", 2)):
        folds = list(held_out_errors(*getattr(datasets, f"load_{name}")(return_X_y=True), dim))
        errors = "  ".join(f"{method} {np.mean([fold[method] for fold in folds]):.1%}" for method in folds[0])
        print(f"  {name}, {dim} features: {errors}")
