"""Tables that the tests of the command line share."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

X, Y = datasets.load_iris(return_X_y=True)
SPECIES = np.array(["setosa", "versicolor", "virgínica"])[Y]
FLOWERS = (
    pd.DataFrame(
        {
            "id": [f"{row:03}" for row in range(150)],
            "sepal length": X[:, 0] * 301,
            "width": X[:, 1],
            "species": SPECIES,
        }
    )
    .assign(soil=np.array(["clay", "lœss", "sand"])[(X[:, 2] // 2.5).astype(int)], wet=X[:, 3] > 1.5)
    .round(1)
)
GAPPY = FLOWERS.assign(
    width=FLOWERS.width.mask(np.arange(150) % 9 == 0), soil=FLOWERS.soil.mask(np.arange(150) % 7 == 0)
)


def table(output):
    return pd.read_csv(io.StringIO(output), dtype={"id": str})


def write(text, name="rows.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
