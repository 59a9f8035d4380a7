"""transformers' results for a config, kept on disk. Only a miss imports PyTorch."""

import hashlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

from .family import SEQ

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = Path(os.environ.get("MEMPLAN_FAMILY_CACHE", HOME / "memplan" / "families"))
RECORDER = Path(__file__).with_name("record.py").read_text()


def reference(function, config, auto_class):
    """The folder that the function of that name in record.py fills, and its facts."""
    key = [function, config, auto_class, version("transformers"), RECORDER, SEQ]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    folder = CACHE / f"{config['model_type']}-{digest}"
    if not folder.exists():
        from . import record

        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch) / "draft"
            (draft / "given").mkdir(parents=True)
            (draft / "given" / "config.json").write_text(json.dumps(config, indent=2))
            facts = getattr(record, function)(draft, auto_class)
            (draft / "facts.json").write_text(json.dumps(facts))
            # Another process may have finished first.
            if not folder.exists():
                draft.rename(folder)
    return folder, json.loads((folder / "facts.json").read_text())
