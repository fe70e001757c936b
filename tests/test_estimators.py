"""The scikit-learn estimators."""

import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import partrain
from partrain.estimators import ImageClassifier, ImageRegressor

Y = np.array(["dark", "light"])[np.arange(60) % 2]
X = (np.random.default_rng(0).integers(0, 128, (60, 8, 8)) + 100 * (Y == "light")[:, None, None]).astype(np.uint8)
LINEAR = {"model": "dense(classes)", "epochs": 20, "lr": 0.05, "workers": 1}


@parametrize_with_checks([ImageClassifier(**LINEAR | {"lr": 0.3}), ImageRegressor(**LINEAR | {"lr": 0.2})])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_probabilities_equal_those_of_train(tmp_path):
    expected = partrain.train((X, Y), **LINEAR, seed=3, test=0, run=tmp_path / "run", quiet=True).model.outputs(X)
    estimator = pickle.loads(pickle.dumps(ImageClassifier(**LINEAR, seed=3).fit(X, Y)))
    assert np.allclose(estimator.predict_proba(X), expected, atol=1e-6)
    assert estimator.predict(X).tolist() == Y.tolist()


def test_a_parallel_search_prints_nothing_and_leaves_no_files(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipeline = make_pipeline(MinMaxScaler(), ImageClassifier(**LINEAR | {"workers": None}))
    search = GridSearchCV(pipeline, {"imageclassifier__lr": [0, 0.05]}, scoring="neg_log_loss", cv=2, n_jobs=2)
    search.fit(X.reshape(60, -1), Y)
    assert search.best_params_ == {"imageclassifier__lr": 0.05}
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_paths_and_pillow_images_are_samples(tmp_path):
    images = list(map(Image.fromarray, X))
    paths = [str(tmp_path / f"{index}.png") for index in range(60)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    expected = ImageClassifier(**LINEAR).fit(X, Y).predict_proba(X)
    for x in (images, paths, np.array(paths), pd.Series(paths, range(5, 65)), pd.DataFrame({"file": paths})):
        assert np.array_equal(ImageClassifier(**LINEAR).fit(x, Y).predict_proba(x), expected)
    assert cross_val_score(ImageClassifier(**LINEAR), paths, Y, cv=2).tolist() == [1, 1]


def test_regression_keeps_the_shape_of_the_targets():
    targets = np.stack([X.mean(axis=(1, 2)), -X[:, :4].mean(axis=(1, 2))], axis=1)
    for y in (targets, targets[:, :1], targets[:, 0]):
        predicted = ImageRegressor(**LINEAR | {"epochs": 100}).fit(X, y).predict(X)
        assert predicted.shape == y.shape
        assert r2_score(y, predicted) > 0.9


def test_rows_that_are_no_square_image_need_a_shape():
    rows = np.pad(X, ((0, 0), (0, 0), (0, 2))).reshape(60, -1)
    with pytest.raises(ValueError, match="--shape"):
        ImageClassifier(**LINEAR).fit(rows, Y)
    assert ImageClassifier(**LINEAR, shape=(1, 8, 10)).fit(rows, Y).score(rows, Y) == 1
