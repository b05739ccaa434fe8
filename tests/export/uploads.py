"""The mock Hub, with what its client needs to create a repository and commit to it."""

import base64
import contextlib
import json
import re

from tests import mock_hub


class _Handler(mock_hub._Handler):
    def answer(self, value):
        self.reply(200, json.dumps(value).encode(), {})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        if name not in self.server.private:
            return super().do_GET()
        siblings = [{"rfilename": each} for each in self.server.files(name)]
        self.answer({"id": name, "sha": mock_hub.COMMIT, "private": self.server.private[name], "siblings": siblings})

    def do_PUT(self):
        self.server.blobs[self.path.lstrip("/")] = self.body()
        self.answer({})

    def do_POST(self):
        hub, asked = self.server, re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", self.path)
        if self.path == "/api/validate-yaml":
            self.body()
            self.answer({})
        elif self.path == "/api/repos/create":
            wanted = json.loads(self.body())
            name = f"{wanted['organization']}/{wanted['name']}"
            if name in hub.refusals:
                return self.refuse(*hub.refusals[name])
            status = 409 if name in hub.private else 200
            hub.private.setdefault(name, wanted.get("visibility") == "private" or wanted.get("private", False))
            (hub.root / name).mkdir(parents=True, exist_ok=True)
            self.reply(status, json.dumps({"url": f"{hub.url}/{name}"}).encode(), {})
        elif self.path.endswith("/lfs/objects/batch"):
            objects = json.loads(self.body())["objects"]
            self.answer({"objects": [x | {"actions": {"upload": {"href": f"{hub.url}/{x['oid']}"}}} for x in objects]})
        elif not asked:
            super().do_POST()
        elif asked[2] == "preupload":
            paths = [each["path"] for each in json.loads(self.body())["files"]]
            modes = ["lfs" if path.endswith((".gguf", ".safetensors")) else "regular" for path in paths]
            self.answer(
                {
                    "files": [
                        {"path": a, "uploadMode": b, "shouldIgnore": False} for a, b in zip(paths, modes, strict=True)
                    ]
                }
            )
        else:
            for each in (json.loads(line)["value"] for line in self.body().splitlines()[1:]):
                (path := hub.root / asked[1] / each["path"]).parent.mkdir(exist_ok=True)
                path.write_bytes(hub.blobs[each["oid"]] if "oid" in each else base64.b64decode(each["content"]))
            self.answer({"commitUrl": f"{hub.url}/{asked[1]}/commit/{mock_hub.COMMIT}", "commitOid": mock_hub.COMMIT})


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Its `private` says of each repository that was created whether it is, and `files(name)` gives one's files."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    with mock_hub.serving(folder, monkeypatch) as hub:
        hub.RequestHandlerClass, hub.private, hub.blobs = _Handler, {}, {}
        hub.files = lambda name: {each.name: each for each in (hub.root / name).rglob("*") if each.is_file()}
        yield hub
