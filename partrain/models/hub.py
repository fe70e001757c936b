"""The files of a model on Hugging Face, through huggingface_hub's cache.

Importing huggingface_hub's client takes longer than reading a small model, so a cached, pinned model does not use it.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from partrain.errors import InputError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class ModelUnavailableError(InputError):
    """A model is not cached, and cannot be downloaded."""


class Pin(NamedTuple):
    """The commit of a model's repository, and the digest and size of its weights file."""

    revision: str
    sha256: str
    byte_count: int
    license: str = "apache-2.0"


PINS = {
    "timm/resnet18.a1_in1k": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        46_807_446,
    ),
    "timm/resnet50.a1_in1k": Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        102_469_840,
    ),
    "timm/mobilenetv3_small_100.lamb_in1k": Pin(
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
        10_241_912,
    ),
    "timm/mobilenetv3_large_100.ra_in1k": Pin(
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        22_058_321,
    ),
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": Pin(
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
        15_223_016,
    ),
    "timm/efficientnet_b0.ra_in1k": Pin(
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
        21_355_344,
    ),
    "timm/convnext_atto.d2_in1k": Pin(
        "435c0a8d02d5b872e90c8cde36887465982cb399",
        "0f70bc49f1896c8c15af857d2d1d418abfaf097a62b4e29a35e6e65b752f5953",
        14_794_436,
    ),
    "timm/convnext_tiny.fb_in22k": Pin(
        "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
        178_481_432,
    ),
}


class DownloadInfo(NamedTuple):
    """What a user should know before a download. `byte_count` is the size of the weights file."""

    is_cached: bool
    byte_count: int
    license: str | None


def get_download_info(repo_id: str) -> DownloadInfo:
    """Describe the model `repo_id` without downloading it. Only one that is neither pinned nor cached needs a network.

    Raises ModelUnavailableError.
    """
    if pin := PINS.get(repo_id):
        is_cached = all(_get_pinned_path(repo_id, name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE))
        return DownloadInfo(is_cached, pin.byte_count, pin.license)

    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    with _translate_errors(repo_id, WEIGHTS_FILE):
        if isinstance(path := try_to_load_from_cache(repo_id, WEIGHTS_FILE), str):
            return DownloadInfo(True, Path(path).stat().st_size, None)
        byte_count = get_hf_file_metadata(hf_hub_url(repo_id, WEIGHTS_FILE)).size or 0
        try:
            card = model_info(repo_id, timeout=10).card_data
        except HfHubHTTPError:
            # A mirror may serve the files without the API.
            card = None
    return DownloadInfo(False, byte_count, card.license if card else None)


def fetch_file(repo_id: str, file_name: str, show_progress: bool = False) -> Path:
    """Return the cached path of `file_name` of the model `repo_id`, after downloading it if necessary.

    `show_progress` draws huggingface_hub's progress bar on stderr. Raises ModelUnavailableError.
    """
    revision = PINS[repo_id].revision if repo_id in PINS else None
    if revision and (path := _get_pinned_path(repo_id, file_name)).is_file():
        return path

    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import tqdm

    progress_bar: Any = tqdm if show_progress else functools.partial(tqdm, disable=True)
    with _translate_errors(repo_id, file_name):
        if not isinstance(try_to_load_from_cache(repo_id, file_name, revision=revision), str):
            # Without a network this fails at once, whereas the download retries for half a minute.
            get_hf_file_metadata(hf_hub_url(repo_id, file_name, revision=revision))
        return Path(hf_hub_download(repo_id, file_name, revision=revision, tqdm_class=progress_bar))


def _get_pinned_path(repo_id: str, file_name: str) -> Path:
    """Return where huggingface_hub's documented cache layout has `file_name` of the pinned revision."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}", "snapshots", PINS[repo_id].revision, file_name)


@contextlib.contextmanager
def _translate_errors(repo_id: str, file_name: str) -> Iterator[None]:
    """Raise ModelUnavailableError in place of the errors of huggingface_hub and of its HTTP client."""
    from huggingface_hub import errors

    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise ModelUnavailableError(
            f"{repo_id} has no {file_name}. A model needs timm's {CONFIG_FILE} and {WEIGHTS_FILE}; pickled weights "
            "are never loaded."
        ) from None
    except errors.GatedRepoError:
        raise ModelUnavailableError(
            f"{repo_id} is gated. Accept its terms on Hugging Face, and run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise ModelUnavailableError(
            f"{repo_id} is neither a local path nor a model on Hugging Face. Check the name, or run `hf auth login` "
            "for a private model."
        ) from None
    except Exception as error:
        # The HTTP client's and the Xet client's errors share no base class.
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise ModelUnavailableError(f"{repo_id} is not cached, and cannot be downloaded: {reason}.") from error
