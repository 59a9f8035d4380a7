"""Turns the name of a model on the Hugging Face Hub into a folder."""

import glob
import importlib
import json
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memplan._commands import BadInputError

# cli/commands.cc has these two rules too, for its advice.
_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*$")

_INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
# What planner/import/hf/folder.cc reads to size a model.
_SIZING_FILES = [
    "config.json",
    _INDEX,
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
]
# The options for which a plan reads weights.
WEIGHT_OPTIONS = ("weights_out", "firmware")


def is_name(word: str) -> bool:
    """Whether it is ORG/NAME or ORG/NAME@REVISION, and no path, even a mistyped one."""
    match = _NAME.fullmatch(word)
    if not match or os.path.lexists(word):
        return False
    owner, name, revision = match.groups()
    return bool(revision) or not (os.path.lexists(owner) or _EXTENSION.search(name))


def _member(path: Path, key: str) -> object:
    """None also for a damaged file, which the planner then refuses."""
    try:
        return json.loads(path.read_bytes()).get(key)
    except (OSError, ValueError, AttributeError, RecursionError):
        return None


def _within_folder(names: list[Any]) -> list[str]:
    paths = [name for name in names if isinstance(name, str) and name]
    return sorted({p for p in paths if p[0] != "/" and ".." not in p.split("/")})


def _choose(
    snapshot: Path, get: Callable[[list[str]], list[str]], weights: bool
) -> None:
    """Gets the checkpoint that the planner would choose, or else only its index."""
    named = _within_folder([_member(snapshot / "config.json", "transformers_weights")])
    first = named[0] if named else _WHOLE
    if first.endswith(".json"):
        get([first])
    if not weights:
        return
    get(_ADAPTER)
    if first.endswith(".json") or not get([first]):
        shards = _member(snapshot / (first if named else _INDEX), "weight_map")
        get(_within_folder(list(shards.values())) if isinstance(shards, dict) else [])


def _link(snapshot: Path, files: list[str], folder: Path) -> None:
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        # Other processes may be reading the folder.
        draft = folder / uuid.uuid4().hex
        draft.symlink_to((snapshot / file).absolute())
        draft.replace(folder / file)


def _download(hub: Any, word: str, weights: bool) -> Path:
    name, _, revision = word.partition("@")

    def download(files: list[str], revision: str | None) -> Path:
        patterns = [glob.escape(file) for file in files]
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )

    snapshot = download(_SIZING_FILES, revision or None)
    files = [file for file in _SIZING_FILES if (snapshot / file).is_file()]
    if "config.json" not in files:
        raise BadInputError(
            f"{word} has no config.json; name the model that it is made from"
        )

    def get(wanted: list[str]) -> list[str]:
        # A snapshot is named after its commit, which holds if the branch moves.
        if wanted:
            download(wanted, snapshot.name)
        found = [file for file in wanted if (snapshot / file).is_file()]
        files.extend(found)
        return found

    _choose(snapshot, get, weights)
    # The snapshot may hold more, from other uses, and that would change the plan.
    kind = "weights" if weights else "config"
    folder = Path(hub.cached_assets_path("memplan", snapshot.name, kind), name)
    _link(snapshot, files, folder)
    return folder


def fetch(word: str, *, weights: bool) -> str:
    """A folder with the model's config and, only if asked, its weights."""
    try:
        hub = importlib.import_module("huggingface_hub")
        errors = importlib.import_module("huggingface_hub.errors")
    except ImportError:
        raise BadInputError(
            f"{word}: there is no such file; to take it from the Hugging Face Hub, "
            "pip install huggingface_hub"
        ) from None
    try:
        return str(_download(hub, word, weights))
    except BadInputError:
        raise
    except errors.GatedRepoError as error:
        raise BadInputError(
            f"{word} is gated; ask for access at https://huggingface.co/"
            f"{word.partition('@')[0]}, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInputError(
            f"{word}: there is no such file, nor such a model on the Hugging Face Hub; "
            "for a private one, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadInputError(
            f"{word}: the model has no such branch, tag or commit"
        ) from error
    # Its HTTP library, whose errors get through, differs between releases.
    except Exception as error:
        raise OSError(
            f"{word}: cannot fetch it from the Hugging Face Hub: {error}"
        ) from error
