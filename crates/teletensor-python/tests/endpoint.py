"""A `teletensor api` process on loopback, and the tiny models that it serves in tests."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import httpx2
import openai
from conftest import command_after

FIXTURES = Path(__file__).parents[3] / "examples/generate/tests/fixtures"
LLAMA = FIXTURES / "llama3"
BERT = FIXTURES / "families/bert"
KEY = "a key for tests"
COMMAND = command_after("")


class Api:
    """It ends with its `with` block. Requests call its model `tiny`."""

    def __init__(self, model, *flags, key=KEY, verify=True):
        command = [*COMMAND, "api", model, "--model-name", "tiny", *flags]
        if "--listen" not in flags:
            command += ["--listen", "127.0.0.1:0"]
        if "--device" not in flags:
            command += ["--device", "cpu"]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (`__exit__` closes it)
        self.process = subprocess.Popen(
            command,
            env={**os.environ, "TELETENSOR_API_KEY": key or ""},
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.url = self._printed("OPENAI_BASE_URL=")
        self.key = key or self._printed("OPENAI_API_KEY=")
        self.verify = verify

    def _printed(self, start):
        line = self.process.stdout.readline().strip()
        assert line.startswith(start), f"{line!r} was printed, and the log is: {self.log()}"
        return line.removeprefix(start)

    def __enter__(self):
        self.http = httpx2.Client(
            base_url=self.url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self.key}"},
            verify=self.verify,
            trust_env=False,
            timeout=120,
        )
        self.client = self.connect()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def connect(self, verify=None):
        """OpenAI's client, which here neither hides a failure by trying again nor asks a proxy."""
        http = openai.DefaultHttpxClient(verify=verify or self.verify, trust_env=False)
        return openai.OpenAI(base_url=self.url, api_key=self.key, max_retries=0, http_client=http)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, *messages, **options):
        """A message that is a string is a user's."""
        whole = [{"role": "user", "content": it} if isinstance(it, str) else it for it in messages]
        return self.client.chat.completions.create(model="tiny", messages=whole, **options)

    def metrics(self):
        lines = self.http.get("/metrics").text.splitlines()
        samples = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
        return {name.removeprefix("teletensor_api_"): int(value) for name, value in samples}

    def wait_for(self, **expected):
        """Waits until the metrics have these values, and gives them all."""
        deadline = time.monotonic() + 120
        while not expected.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, f"{metrics} never became {expected}"
            time.sleep(0.01)
        return metrics

    def log(self):
        self._log.seek(0)
        return self._log.read()
