"""A model store laid out as Ollama's."""

import hashlib
import json
from pathlib import Path


def add_model(store, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, or its end. A layer is a path, text, or a value for JSON."""
    parts = name.split("/")
    manifest = Path(store, "manifests", *["registry.ollama.ai", "library"][: 4 - len(parts)], *parts)
    for folder in manifest.parent, store / "blobs":
        folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for kind, content in layers.items():
        if isinstance(content, Path):
            data = content.read_bytes()
        else:
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return manifest
