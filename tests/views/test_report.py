"""The report, as rendered by a browser."""

import base64
import io
import re
import shutil
import statistics

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.metrics import average_precision_score, confusion_matrix, jaccard_score

import partrain
from partrain.cli.main import main
from partrain.data.dataset import load_dataset
from partrain.training.grad_cam import overlay_heatmap
from tests.finetuning.samples import create_images, write_model, write_photos
from tests.training import tiny
from tests.views.runs import CLASSES, create_masked_images

OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *OFFLINE_FLAGS])


def write_report(directory, *arguments):
    assert main(["report", *map(str, arguments), "--output", str(directory / "report.html")]) == 0
    return directory / "report.html"


@pytest.fixture(scope="module")
def report(finished_run, tmp_path_factory):
    return write_report(tmp_path_factory.mktemp("report"), finished_run.path)


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a page. On teardown, fail if it made other requests or logged console messages."""
    page, violations = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or violations.append(request.url))
    page.on("console", lambda message: violations.append(message.text))

    def load_page(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield load_page
    page.close()
    assert violations == []


def get_headings(page):
    return page.locator("h2, h3").all_inner_texts()


def decode_images(locator):
    """Return the pixels of the images that `locator` selects."""
    uris = locator.evaluate_all("images => images.map(image => image.src)")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))) for uri in uris]


def get_warnings(page):
    return page.locator(".findings .warning b").all_inner_texts()


def read_test_results(run):
    """Return the test split of `run`, its outputs and its labels."""
    test = load_dataset(run.checkpoint.settings["data"], validation=0.15).test
    return test, run.model.outputs(test.images[test.index]), test.targets[test.index]


def test_page_has_every_section_with_timings_and_activations_last(report, open_page):
    page = open_page(report)
    assert page.locator("section").evaluate_all("sections => sections.map(section => section.className)") == [
        *("mistakes", "doubtful", "duplicates", "scores", "samples", "curves", "about", "profile", "filters", "trace")
    ]
    expected = {"Loss", "Accuracy", "Learning rate", "Confusion matrix", "Classes", "Reliability", "By layer"}
    assert expected <= set(get_headings(page))
    counts = {"svg": 5, ".samples img": 20, ".filters img": 6, ".trace tr": 1 + 6, ".trace tr:nth-child(2) img": 12}
    assert {selector: page.locator(selector).count() for selector in counts} == counts


def test_each_mistake_is_shown_beside_its_heat_map(report, open_page, finished_run):
    test, page = read_test_results(finished_run)[0], open_page(report)
    figure = page.locator(".mistakes figure").last
    image = test.images[int(figure.get_attribute("title").split()[1])]
    shown_image, shown_overlay = decode_images(figure.locator("img"))
    assert (shown_image == image.transpose(1, 2, 0)).all()
    assert (shown_overlay == overlay_heatmap(image, finished_run.model.explain(image[None])[0])).all()


def test_precision_recall_legend_matches_scikit_learn(report, open_page, finished_run):
    _, outputs, actual = read_test_results(finished_run)
    expected = sorted(average_precision_score(actual == index, outputs[:, index]) for index in range(3))
    assert open_page(report).locator(".precision-recall .legend .muted").all_inner_texts() == [
        f"{value:.1%}" for value in expected
    ]


def test_augmented_samples_are_random_draws_of_the_runs_augmentation(tmp_path, open_page):
    data = tiny.save_dataset(tmp_path / "bands.npz")
    run = tiny.train_model(data, run=tmp_path / "run", epochs=0, augment="flip")
    images = np.reshape(
        decode_images(open_page(write_report(tmp_path, run.path)).locator(".samples img")), (4, 5, 12, 12, 3)
    )
    originals, draws = images[:, :1], images[:, 1:]
    is_same, is_mirrored = (
        (draws == expected).all(axis=(2, 3, 4)) for expected in (originals, originals[:, :, :, ::-1])
    )
    assert (is_same != is_mirrored).all() and is_same.any() and is_mirrored.any()


def test_corrupted_labels_are_the_doubtful_ones(tmp_path, open_page):
    x, y = tiny.create_samples()
    corrupted = np.isin(np.arange(150), [3, 50, 100])
    np.savez(tmp_path / "test.npz", x=(test := tiny.create_samples(150, seed=1))[0], y=(test[1] + corrupted) % 3)
    np.savez(tmp_path / "train.npz", x=x, y=y)
    run = tiny.train_model(tmp_path / "train.npz", test=tmp_path / "test.npz", run=tmp_path / "run", epochs=40)
    page = open_page(write_report(tmp_path, run.path))
    assert {"sample 3", "sample 50", "sample 100"} <= set(page.locator(".doubtful small").all_inner_texts()[:4])
    assert "clearly beats" in page.inner_text(".findings") and "It overfits" not in get_warnings(page)


def test_memorized_random_labels_are_reported_as_overfitting_at_chance_level(tmp_path, open_page):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=rng.integers(0, 256, (200, 16, 16), np.uint8), y=rng.integers(0, 2, 200))
    run = partrain.train(tmp_path / "noise.npz", model="dense(classes)", epochs=60, run=tmp_path / "run", workers=1)
    warnings = get_warnings(open_page(write_report(tmp_path, run.path)))
    assert "It overfits" in warnings
    assert re.fullmatch("It (barely beats|does not beat) always predicting the largest class", warnings[0])


def test_deep_model_report_finds_near_duplicates_and_summarizes_stages(tmp_path, open_page):
    train, test = write_photos(tmp_path / "data/train"), tmp_path / "data/test"
    for index, (image, label) in enumerate(zip(*create_images(12, 64, 80, seed=1), strict=True)):
        (test / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(test / label / f"new{index}.png")
    Image.open(train / "red/2.png").resize((160, 128)).save(test / "red/resized.jpg", quality=95)
    shutil.copy(train / "blue/0.png", train / "green/copy.png")
    run = partrain.train(tmp_path / "data", model=write_model(tmp_path / "model"), workers=1, run=tmp_path / "run")
    page = open_page(write_report(tmp_path, run.path))
    assert page.locator(".duplicates small").all_inner_texts() == [
        *("red/2.png", "red/resized.jpg", "blue/0.png", "green/copy.png")
    ]
    expected = {"Near-duplicates span splits: 1 held-out sample", "The same picture has different labels: 1 case"}
    assert expected <= set(get_warnings(page))
    assert page.locator(".trace tr").count() == page.locator(".stages tr").count() < 10


def test_multilabel_report_lists_labels_and_mean_average_precision(tmp_path, open_page):
    x, y = tiny.create_samples()
    np.savez(tmp_path / "labels.npz", x=x, y=np.stack([y == 0, y > 0, y < 2], axis=1).astype(np.uint8))
    run = tiny.train_model(tmp_path / "labels.npz", task="multilabel", run=tmp_path / "run")
    page = open_page(write_report(tmp_path, run.path))
    assert page.inner_text(".headline > b") == f"{run.results['test_mean_average_precision']:.1%}"
    assert {"Mean average precision", "Reliability", "Precision and recall"} <= set(get_headings(page))
    assert "average precision" in page.locator(".classes th").all_inner_texts()


def test_segmentation_report_ranks_images_by_iou_and_marks_wrong_pixels(segmentation_run, tmp_path, open_page):
    images, masks = create_masked_images(8, seed=1)
    predictions, is_labeled = segmentation_run.model.predict(images), masks != 255
    ious = [
        jaccard_score(mask[labeled], prediction[labeled], average="macro")
        for mask, prediction, labeled in zip(masks, predictions, is_labeled, strict=True)
    ]
    order, page = np.argsort(ious), open_page(write_report(tmp_path, segmentation_run.path))
    for name, expected in ("worst", order[:4]), ("best", order[:-3:-1]):
        assert page.locator(f".{name} small").all_inner_texts() == [f"sample {index}" for index in expected]
        assert page.locator(f".{name} b").all_inner_texts() == [f"mean IoU {ious[index]:.1%}" for index in expected]
    _, true_overlay, _, errors = decode_images(page.locator(".worst figure").first.locator("img"))
    assert ((errors[..., 0] == 255) == ((predictions != masks) & is_labeled)[order[0]]).all()
    assert (true_overlay.any(axis=2) == is_labeled[order[0]]).all()
    assert page.inner_text(".headline > b") == f"{segmentation_run.results['test_mean_iou']:.1%}"
    assert "Mean IoU" in get_headings(page) and "shares of the training pixels" in page.inner_text(".about")


def test_confusion_matrix_and_mistakes_match_test_split(report, open_page, finished_run):
    test, outputs, actual = read_test_results(finished_run)
    page = open_page(report)
    cells = [int(text or 0) for text in page.locator(".matrix :is(.correct, .incorrect)").all_inner_texts()]
    assert cells == confusion_matrix(actual, outputs.argmax(axis=1)).ravel().tolist()
    by_confidence = sorted(
        zip(outputs.max(axis=1), test.index, outputs.argmax(axis=1) != actual, strict=True), reverse=True
    )
    expected = [f"sample {index}" for _, index, is_mistake in by_confidence if is_mistake][:24]
    assert expected and page.locator(".mistakes small").all_text_contents() == expected


def test_class_names_are_escaped(report, open_page):
    page = open_page(report)
    names = page.locator(".classes .name").all_inner_texts()
    assert names[:2] == CLASSES[:2] and names[2].startswith("[bold red]<script>alert(1)</script>:smile:\\x1b")
    assert page.locator("script, img[src=x]").count() == 0


def compute_luminance(color):
    srgb = np.array(re.findall(r"\d+", color)[:3], float) / 255
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_contrast_meets_wcag_aa(report, open_page, scheme):
    page = open_page(report)
    page.emulate_media(color_scheme=scheme)

    def measure_luminance(selector, name):
        return compute_luminance(page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}"))

    for background in (measure_luminance("body", "backgroundColor"), measure_luminance(".card", "backgroundColor")):
        assert (background > 0.5) == (scheme == "light")
        for foreground in (
            measure_luminance("h1", "color"),
            measure_luminance(".description", "color"),
            measure_luminance("svg text", "fill"),
        ):
            assert (max(foreground, background) + 0.05) / (min(foreground, background) + 0.05) >= 4.5


def test_page_fits_380_pixel_viewport(report, open_page):
    page = open_page(report)
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_several_runs_are_compared_with_mean_and_deviation_over_seeds(tmp_path, open_page):
    data = tiny.save_dataset(tmp_path / "bands.npz")
    changes = [{"seed": 0}, {"seed": 1}, {"seed": 2}, {"lr": 0.01}]
    runs = [
        tiny.train_model(data, run=tmp_path / str(index), epochs=1, **change) for index, change in enumerate(changes)
    ]
    page = open_page(write_report(tmp_path, *(run.path for run in runs)))
    assert page.locator("th.setting").all_inner_texts() == ["lr", "seed"]
    page.set_viewport_size({"width": 600, "height": 700})
    count_lines = "td => { const r = new Range(); r.selectNodeContents(td); return r.getClientRects().length }"
    assert page.locator("td.setting").first.evaluate(count_lines) == 1, "A numeric setting wraps onto a second line."
    accuracies = [run.results["test_accuracy"] for run in runs[:3]]
    assert page.locator(".seeds tr").count() == 2
    assert f"{statistics.mean(accuracies):.2%} ± {statistics.stdev(accuracies):.2%}" in page.inner_text(".seeds")
    strokes = (
        page.locator(".curves svg").first.locator("path[clip-path]").evaluate_all("p => p.map(e => e.style.stroke)")
    )
    assert {f"var(--color-{index})" for index in range(4)} <= set(strokes)


def test_missing_data_omits_dependent_sections_with_notice(tmp_path, open_page, capsys):
    run = tiny.train_model(tiny.save_dataset(tmp_path / "bands.npz"), run=tmp_path / "run", epochs=1)
    (tmp_path / "bands.npz").rename(tmp_path / "moved.npz")
    page = open_page(write_report(tmp_path, run.path))
    assert "data is not available" in page.inner_text(".notice")
    assert "omits" in capsys.readouterr().err
    assert {"Loss", "First-layer filters", "By layer"} <= set(get_headings(page))
    assert "Confusion matrix" not in get_headings(page)
    assert "Confusion matrix" in get_headings(
        open_page(write_report(tmp_path, run.path, "--data", tmp_path / "moved.npz"))
    )


def test_zero_epoch_report_is_written_to_run_directory(tmp_path, open_page, capsys):
    run = tiny.train_model(tiny.save_dataset(tmp_path / "bands.npz"), run=tmp_path / "run", epochs=0)
    assert main(["report", str(run.path)]) == 0
    assert capsys.readouterr().out == f"{run.path / 'report.html'}\n"
    assert "no step has been taken" in open_page(run.path / "report.html").inner_text(".curves")


def test_regression_report_shows_largest_errors(tmp_path, open_page):
    x = tiny.create_samples()[0]
    np.savez(tmp_path / "values.npz", x=x, y=x[:, 0, :2] / 255)
    run = partrain.train(tmp_path / "values.npz", model="dense(2)", loss="mse", epochs=1, run=tmp_path / "run")
    page = open_page(write_report(tmp_path, run.path))
    assert "The largest errors" in get_headings(page) and "Accuracy" not in get_headings(page)
    assert "root mean squared error" in page.inner_text(".scores")


def test_page_size_is_bounded_with_1000_classes(tmp_path, open_page):
    x = np.random.default_rng(0).integers(0, 256, (5000, 4, 4), np.uint8)
    np.savez(tmp_path / "many.npz", x=x, y=np.arange(5000) % 1000)
    run = partrain.train(tmp_path / "many.npz", model="dense(classes)", epochs=1, run=tmp_path / "run")
    page = open_page(report := write_report(tmp_path, run.path))
    assert {"Worst confusions", "The worst of 1,000 classes"} <= set(get_headings(page))
    assert report.stat().st_size < 1_000_000
    assert page.evaluate("document.body.scrollHeight") < 10_000


@pytest.mark.parametrize("name", ["run/checkpoint.h5", "bands.npz"])
def test_report_never_overwrites_checkpoint_or_dataset(finished_run, name):
    expected = (file := finished_run.path.parent / name).read_bytes()
    assert main(["report", str(finished_run.path), "--output", str(file)]) == 2
    assert file.read_bytes() == expected
