"""A real `qcandle serve` on a loopback port."""

import contextlib
import http.client
import json
import queue
import re
import subprocess
import sys
import threading
import time


class Server:
    def __init__(self, process):
        self.process, self.log, lines = process, [], queue.Queue()

        def read():
            for line in process.stderr:
                self.log.append(line)
                lines.put(line)
            lines.put(None)

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        while not (found := re.search(r"at http://\S+:(\d+)/v1", line := lines.get(timeout=120) or "")):
            assert line, "".join(self.log)
        self.port = int(found[1])

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=0, timeout=60)

    def anthropic(self, api_key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key=api_key, max_retries=0, timeout=60)

    def ollama(self):
        import ollama

        return ollama.Client(f"http://127.0.0.1:{self.port}", timeout=60)

    def post(self, path, **body):
        """The status and the decoded answer."""
        status, text, _ = self.fetch(path, body)
        return status, json.loads(text)

    def logged(self, pattern):
        """Waits for a line of the log to match, and returns all that do."""
        deadline = time.monotonic() + 30
        while not (lines := [line for line in self.log if re.search(pattern, line)]):
            assert time.monotonic() < deadline, self.log[-5:]
            time.sleep(0.01)
        return lines

    def send(self, path, body=None, headers=None, method=None):
        """The open connection, with its response unread. A body that is not bytes is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers or {})
        return connection

    def fetch(self, *request, **details):
        """The status, the text and the headers."""
        with contextlib.closing(self.send(*request, **details)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def metrics(self):
        samples = re.findall(r"^qcandle_(\S+) (\S+)$", self.fetch("/metrics")[1], re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def wait_for(self, **values):
        """Until the metrics have these values."""
        deadline = time.monotonic() + 30
        while not values.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)

    def stop(self):
        """The exit code after SIGTERM."""
        self.process.terminate()
        code = self.process.wait(30)
        self._reader.join()
        return code


@contextlib.contextmanager
def serving(model, *flags, patch=None):
    """`patch` is Python that runs in the server's process first."""
    program = (
        ["-c", f"{patch}\nimport runpy\nrunpy.run_module('qcandle', run_name='__main__')"]
        if patch
        else ["-m", "qcandle"]
    )
    command = [sys.executable, *program, "serve", *([str(model)] if model else []), "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        server = None
        try:
            yield (server := Server(process))
        finally:
            process.kill()
            if server:
                server.stop()  # its log is read to the end before the pipe is closed
