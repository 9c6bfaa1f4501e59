"""Baselines of the prediction benchmark. Each predicts values or probabilities for a test set."""

import numpy as np
import pandas as pd
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from benchmarks.real_tables import Split


def _convert_categoricals(split: Split) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Return the training and test inputs with text as categoricals, and those column names."""
    combined = pd.concat([split.x, split.x_test])
    categorical_columns = list(combined.select_dtypes(exclude="number"))
    text = combined[categorical_columns]
    combined[categorical_columns] = text.fillna("missing").astype("category")
    return combined.iloc[: len(split.x)], combined.iloc[len(split.x) :], categorical_columns


def predict_with_catboost(split: Split, classify: bool) -> np.ndarray:
    """Predict with CatBoost's defaults and its native categorical encoding."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    x, x_test, categorical_columns = _convert_categoricals(split)
    model_class = CatBoostClassifier if classify else CatBoostRegressor
    model = model_class(
        verbose=0, thread_count=1, allow_writing_files=False, cat_features=categorical_columns
    )
    model.fit(x, split.y)
    return model.predict_proba(x_test) if classify else model.predict(x_test)


def predict_with_lightgbm(split: Split, classify: bool) -> np.ndarray:
    """Predict with LightGBM, using 1,000 trees."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, x_test, _ = _convert_categoricals(split)
    model = (LGBMClassifier if classify else LGBMRegressor)(n_estimators=1000, verbose=-1, n_jobs=1)
    model.fit(x, split.y)
    return model.predict_proba(x_test) if classify else model.predict(x_test)


def predict_with_ngboost(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Predict means and standard deviations with NGBoost.

    As in its paper, a 20% validation split selects the number of trees, up to 2,000.
    """
    from ngboost import NGBRegressor
    from sklearn.model_selection import train_test_split

    combined = pd.get_dummies(pd.concat([split.x, split.x_test])).astype(float)
    training_medians = combined.iloc[: len(split.x)].median()
    x, x_test = np.split(combined.fillna(training_medians).to_numpy(), [len(split.x)])
    learning_rate = 0.01 if len(x) < 10_000 else 0.1  # also from the paper
    options = {"learning_rate": learning_rate, "verbose": False, "random_state": 0}
    x_train, x_validation, y_train, y_validation = train_test_split(
        x, split.y, test_size=0.2, random_state=0
    )
    tuning_model = NGBRegressor(n_estimators=2000, **options)
    tuning_model.fit(x_train, y_train, x_validation, y_validation, early_stopping_rounds=100)
    model = NGBRegressor(n_estimators=tuning_model.best_val_loss_itr + 1, **options).fit(x, split.y)
    distribution = model.pred_dist(x_test)
    return distribution.loc, distribution.scale


def predict_with_gaussian_process(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Predict with a Gaussian process that has one length scale per input.

    The length scales, noise level and kernel maximise the marginal likelihood.
    """
    length_scale_arguments = np.full(x.shape[1], 3.0), (1e-2, 1e5)
    models = []
    for base_kernel in RBF(*length_scale_arguments), Matern(*length_scale_arguments, nu=2.5):
        kernel = ConstantKernel(1.0, (1e-3, 1e7)) * base_kernel + WhiteKernel(1e-4, (1e-10, 1.0))
        model = GaussianProcessRegressor(
            kernel, normalize_y=True, n_restarts_optimizer=2, random_state=0
        )
        models.append(model.fit((x - x.mean(0)) / x.std(0), y))
    best = max(models, key=lambda candidate: candidate.log_marginal_likelihood_value_)
    return best.predict((x_test - x.mean(0)) / x.std(0))
