"""What memplan uses of huggingface_hub, over $MOCK_HUB/models/ORG/NAME/REVISION/."""

import fnmatch
import os
import shutil
from pathlib import Path
from urllib.parse import quote, unquote

from . import errors

ROOT = Path(os.environ["MOCK_HUB"])


def snapshot_download(name, *, revision, allow_patterns):
    with (ROOT / "asked").open("a") as log:
        print(name, *allow_patterns, file=log)
    if name == "acme/gated":
        raise errors.GatedRepoError
    if name == "acme/unreachable":
        raise ConnectionError("no route")
    if not (ROOT / "models" / name).is_dir():
        raise errors.RepositoryNotFoundError
    # A revision's path serves as its commit.
    is_commit = revision and "%" in revision
    path = unquote(revision) if is_commit else f"{name}/{revision or 'main'}"
    if not (ROOT / "models" / path).is_dir():
        raise errors.RevisionNotFoundError
    snapshot = ROOT / "cache" / quote(path, safe="")
    snapshot.mkdir(parents=True, exist_ok=True)
    for file in (ROOT / "models" / path).iterdir():
        if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
            shutil.copy(file, snapshot)
    return str(snapshot)


def cached_assets_path(*parts):
    return ROOT.joinpath("assets", *parts)
