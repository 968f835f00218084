"""The command's options and help. It imports nothing heavy, so that `--help` is quick."""

import argparse
import codecs
import re
from typing import Any, NoReturn

from bayes_jax import __version__
from bayes_jax._families import FAMILIES, flagged

EXAMPLES = {
    "fit": "bayes-jax fit train.csv --label species -o model.npz",
    "score": "bayes-jax score model.npz rows.csv -o out.csv --loss costs.csv --reject-cost 0.2 --keep id",
    "report": "bayes-jax report model.npz test.csv --label species",
    "demo": "bayes-jax demo",
    "info": "bayes-jax info",
}
SUMMARIES = {
    "fit": "fit a model to a labeled table",
    "score": "decide each row of a table",
    "report": "show how well a model can do, and how it does on test rows",
    "demo": "run a short example on real data",
    "info": "show the versions in use, and which kernels can run here",
}
LOSS_HELP = """
A loss file has a row for each action and a column for each true class:
  action,well,ill
  discharge,0,10
  treat,1,0
A row called reject is no action. It gives the cost of leaving a row undecided."""
TABLE = "CSV or TSV (gzipped too), Parquet or .npy: a file, several, a pattern, or a Parquet folder"
COVARIANCE_TYPES = (
    "full",
    "tied",
    "diag",
    "tied_diag",
    "spherical",
    "tied_spherical",
    "low_rank",
    "tied_low_rank",
)
MAX_COMPONENTS = 1024
MAX_FOLDS = 100
DEFAULTS = {"covariance_type": "full", "shrinkage": 0.0}
"""A value that the user typed is another object, so `is` tells the two apart."""


class _Parser(argparse.ArgumentParser):
    def _parse_optional(self, text: str) -> Any:
        """Reads a number such as -1e30 as a value, which argparse would take for an option."""
        return None if re.match(r"-\.?\d", text) else super()._parse_optional(text)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayes-jax: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    style: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = _Parser(
        "bayes-jax",
        description="Take the least risky action for each row of a table.",
        epilog="examples:\n  " + "\n  ".join(EXAMPLES.values()),
        **style,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    fit, score, report, *_ = (
        commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=f"example:\n  {EXAMPLES[name]}\n" + LOSS_HELP * (name in ("fit", "score", "report")),
            **style,
        )
        for name, summary in SUMMARIES.items()
    )
    _add_fit_options(fit)
    for command in (score, report):
        command.add_argument("model", help="a file from fit, or from bayes_jax.save")
        command.add_argument("table", help=TABLE, nargs="*" if command is report else "+")
        _add_list(command, "--drop", "COLUMN", "pass these over, where columns are matched by position")
    score.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=".csv, .tsv, .gz, .parquet, or FOLDER/ for a file for each part; by default CSV on standard "
        "output",
    )
    _add_list(score, "--keep", "COLUMN", "copy these columns to the output")
    posteriors = score.add_mutually_exclusive_group()
    posteriors.add_argument(
        "--posteriors", action="store_true", help="add a column posterior_CLASS for each class"
    )
    posteriors.add_argument(
        "--top", type=positive, metavar="K", help="add the K most probable classes, and their posteriors"
    )
    score.add_argument(
        "--reasons",
        type=positive,
        metavar="N",
        help="add the N features that speak most for each decision, with their values",
    )
    score.add_argument(
        "--estimate-priors", action="store_true", help="decide under the class shares that these rows show"
    )
    score.add_argument(
        "--review-rate",
        type=share,
        metavar="SHARE",
        help="mark the riskiest rows 'reject', for review: up to this share of all",
    )
    report.add_argument(
        "--cross-validate",
        action="store_true",
        help="repeat the model's fit on folds of the table, which may then be its training table",
    )
    report.add_argument("--label", metavar="COLUMN", help="the test table's column of true classes")
    report.add_argument("--json", action="store_true", help="print JSON, for programs")
    for command in (fit, report):
        command.add_argument("--folds", type=folds, metavar="K", help="of cross-validation; 5 by default")
        command.add_argument(
            "--groups", metavar="COLUMN", help="rows that share a value here, such as a patient, share a fold"
        )
    _add_cost_options(fit.add_argument_group("costs, which guide --auto and are saved with the model"))
    for command in (score, report):
        _add_decision_options(command.add_argument_group("deciding"))
    for command in (fit, score, report):
        _add_reading_options(command.add_argument_group("reading the table"))
    return parser


def _add_list(parser: Any, flag: str, item: str, purpose: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=f"{item},...", help=purpose)


def _add_fit_options(fit: Any) -> None:
    fit.add_argument("table", help=TABLE, nargs="+")
    fit.add_argument("--label", required=True, metavar="COLUMN", help="the column of classes")
    fit.add_argument("-o", "--output", required=True, metavar="FILE", help="the model file to write")
    fit.add_argument(
        "--auto", action="store_true", help="compare models on held-out rows, and stack the best, calibrated"
    )
    fit.add_argument(
        "--calibrate", action="store_true", help="make posteriors and outlier levels hold on held-out rows"
    )
    _add_list(fit, "--drop", "COLUMN", "leave these columns out")
    _add_list(fit, "--categorical", "COLUMN", "take these as categories, though they hold numbers")
    _add_list(fit, "--numeric", "COLUMN", "take these as measurements, though they look like codes or IDs")
    for flag, family in flagged().items():
        _add_list(fit, f"--{flag}", "COLUMN", f"or all: {FAMILIES[family].purpose}")
    fit.add_argument(
        "--bins", type=positive_or_auto, metavar="N", help="the most bins in a column; auto by default"
    )
    fit.add_argument(
        "--covariance-type",
        choices=COVARIANCE_TYPES,
        default=DEFAULTS["covariance_type"],
        metavar="TYPE",
        help=f"one of {', '.join(COVARIANCE_TYPES)}; full by default",
    )
    fit.add_argument("--rank", type=positive, metavar="N", help="the factors of a low-rank covariance")
    fit.add_argument(
        "--pooling",
        type=float,
        metavar="P",
        help="from 0 to 1: the pooled covariance's share in each class's; 0 by default",
    )
    fit.add_argument(
        "--mean-rank",
        type=positive_or_auto,
        metavar="N",
        help="or auto: the directions in which the means may differ; all by default",
    )
    fit.add_argument(
        "--shrinkage",
        type=shrinkage,
        default=DEFAULTS["shrinkage"],
        help="from 0 to 1, or auto; for classes with few rows. 0 by default, or auto for mixtures and "
        "--mean-rank auto",
    )
    fit.add_argument(
        "--components",
        type=components,
        metavar="N",
        help="or auto: the Gaussians in each class's mixture; 1 by default",
    )
    fit.add_argument(
        "--seed",
        type=seed,
        default=0,
        metavar="N",
        help="for a mixture's start, bins and folds; 0 by default",
    )
    fit.add_argument(
        "--smoothing",
        type=float,
        default=1.0,
        help="the count added to each category, bin or count; 1 by default",
    )
    fit.add_argument(
        "--priors", metavar="CLASS=P,...", help="or equal; by default the classes' shares of the rows"
    )
    fit.add_argument("--float64", action="store_true", help="fit, and later score, in double precision")


def _add_cost_options(group: Any) -> None:
    group.add_argument("--loss", metavar="FILE", help="what each action costs; by default 1 for any mistake")
    group.add_argument(
        "--reject-cost", type=float, metavar="COST", help="reject where every action is riskier"
    )


def _add_decision_options(group: Any) -> None:
    _add_cost_options(group)
    group.add_argument(
        "--min-margin",
        type=float,
        metavar="LOG_ODDS",
        help="reject where the two likeliest classes are closer",
    )
    group.add_argument(
        "--outlier-level", type=float, metavar="P", help="mark rows in this outer tail of every class"
    )
    group.add_argument(
        "--priors", metavar="CLASS=P,...", help="or equal; one class may be left out. By default the model's"
    )
    group.add_argument(
        "--seed", type=int, default=0, help="for a randomized rule, samples and folds; 0 by default"
    )


def _add_reading_options(group: Any) -> None:
    _add_list(
        group, "--error-bars", "FEATURE=COLUMN", "columns that hold a feature's standard error in each row"
    )
    group.add_argument(
        "--no-data",
        type=float,
        action="append",
        default=[],
        metavar="NUMBER",
        help="a number that means missing in a feature, such as -999",
    )
    group.add_argument(
        "--missing",
        action="append",
        metavar="WORD,...",
        help="the words that mean missing, instead of NA, null, ? and the like",
    )
    group.add_argument(
        "--delimiter", type=delimiter, help="one character, or tab; found from the file by default"
    )
    group.add_argument(
        "--header-line", type=int, metavar="N", help="0 if there is none; found from the file by default"
    )
    group.add_argument(
        "--decimal", choices=(".", ","), metavar="MARK", help=". or , ; found from the file by default"
    )
    group.add_argument(
        "--encoding", type=encoding, help="for text that is not UTF-8 or UTF-16, such as cp1252"
    )


def shrinkage(text: str) -> float | str:
    return text if text == "auto" else float(text)


def components(text: str) -> int | str:
    if text != "auto" and not 1 <= int(text) <= MAX_COMPONENTS:
        raise argparse.ArgumentTypeError(f"must be auto, or from 1 to {MAX_COMPONENTS:,}; got {text}")
    return text if text == "auto" else int(text)


def positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1; got {text}")
    return int(text)


def positive_or_auto(text: str) -> int | str:
    return text if text == "auto" else positive(text)


def folds(text: str) -> int:
    if not 2 <= int(text) <= MAX_FOLDS:
        raise argparse.ArgumentTypeError(f"must be from 2 to {MAX_FOLDS}; got {text}")
    return int(text)


def share(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, or a percentage such as 5%; got {text}")
    return value


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**32 - 1}; got {text}")
    return int(text)


def delimiter(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or not character.isascii() or character in '"\r\n':
        raise ValueError(text)
    return character


def encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise ValueError(text) from None
