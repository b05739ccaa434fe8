"""llama.cpp and Ollama on loopback. A test that needs one is skipped without it, unless NEEDS_SERVERS is set."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request

import numpy as np
import pytest

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    if not (found := shutil.which(name)):
        (pytest.fail if os.environ.get("NEEDS_SERVERS") else pytest.skip)(
            f"{name} is not on the PATH; see `make servers`"
        )
    return found


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def ask(self, route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{route}", json.dumps(body).encode() if body else None
        )
        with _OPENER.open(request, timeout=120) as reply:
            return json.load(reply)

    @contextlib.contextmanager
    def running(self, command, health, **options):
        with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
            try:
                for _ in range(3000):
                    with contextlib.suppress(OSError):
                        self.ask(health)
                        break
                    assert process.poll() is None, os.pread(log.fileno(), 10**6, 0)[-3000:].decode(errors="replace")
                    time.sleep(0.02)
                yield self
            finally:
                process.terminate()


class LlamaCpp(Server):
    def logprobs(self, ids, size, **options):
        """Of each of the `size` tokens, after `ids`."""
        reply = self.ask(
            "completion",
            prompt=list(map(int, ids)),
            n_predict=1,
            n_probs=size,
            cache_prompt=False,
            **options,
            **_LETTER,
        )
        found = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
        return np.array([found[number] for number in range(size)])

    def ids(self, text, add_special=True):
        return self.ask("tokenize", content=text, add_special=add_special)["tokens"]

    def prompt_ids(self, messages):
        return self.ids(self.ask("apply-template", messages=messages)["prompt"])

    def answer(self, messages, **options):
        return self.ask("v1/chat/completions", messages=messages, temperature=0, **options)["choices"][0]


# The server reports nothing for a token that is part of a character. This changes only which token is drawn.
_LETTER = {"logit_bias": [["a", 100]]}


def llama_cpp(model, *options):
    server = LlamaCpp()
    place = ["--host", "127.0.0.1", "--port", server.port, "--threads", 1, "--offline", "--no-warmup", "--fit", "off"]
    return server.running([program("llama-server"), *map(str, ("--model", model, *place, *options))], "health")


@contextlib.contextmanager
def ollama(home):
    """Gives a function from a Modelfile to a function that chats with its model."""
    server, command = Server(), program("ollama")
    own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{server.port}", "OLLAMA_NO_CLOUD": "1", "PATH": os.defpath}

    def create(modelfile):
        name = modelfile.parent.name.lower()
        done = subprocess.run([command, "create", name, "--file", modelfile], env=own, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        options = {"temperature": 0, "num_thread": 1, "num_ctx": 256, "num_predict": 24}
        return lambda messages, **more: server.ask(
            "api/chat", model=name, messages=messages, stream=False, options=options, **more
        )

    with server.running([command, "serve"], "api/version", env=own):
        yield create
