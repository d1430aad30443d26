"""A model in Ollama's folder, as `ollama pull` leaves it."""

import hashlib
import json


def add(folder, path, **layers):
    """`path` is the manifest's, such as registry.ollama.ai/library/m/latest. A layer is bytes, or else JSON."""
    listed = []
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}
        )
    (manifest := folder / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
