"""A Hugging Face Hub on loopback that serves the folders under one root, as `owner/repo`."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.downloads, self.down, self.commit = [], False, "1" * 40
        self.ranged_bytes = 0
        self.moved = None  # once set, main is this commit as soon as it has been listed, and its files are empty
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def python(self, *arguments, **more):
        """Runs a process that knows only this Hub, and keeps its downloads in `home` beside the root."""
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        settings |= {"HF_ENDPOINT": self.url, "HF_HOME": str(self.root.with_name("home")), "no_proxy": "127.0.0.1"}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=settings | more, text=True, cwd=self.root.parent, capture_output=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.down:
            return None  # the connection closes unanswered
        match = re.fullmatch(
            r"/(?:api/models/)?([^/]+/[^/]+)(?:/resolve/\w+/(.+)|/revision/\w+)?", unquote(urlsplit(self.path).path)
        )
        if not match or not (folder := hub.root / match[1]).is_dir():
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if not match[2]:
            listing = {"id": match[1], "sha": hub.commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode(), {})
        if "gated" in match[1] and self.headers["Authorization"] != "Bearer let-me-in":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if match[2] not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        ranged = re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or "")
        if self.command == "GET" and not ranged:
            hub.downloads.append(match[2])
        commit, data = hub.commit, (folder / match[2]).read_bytes()
        if hub.moved and hub.commit not in self.path:
            commit, data = hub.moved, b""
        if ranged:
            hub.ranged_bytes += len(data := data[: int(ranged[1]) + 1])
            return self.reply(206, data, {})
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
