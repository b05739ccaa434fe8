"""As much of the Hugging Face Hub as its client needs to download a model or a data set, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import sys
import threading
import urllib.parse

COMMIT = "c0ffee00" * 5
_ROUTE = re.compile(
    r"/(?:api/)?(?:models/)?(?P<name>(?:datasets/)?[^/]+/[^/]+)(?:/(?P<kind>[\w-]+)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


class Hub(http.server.ThreadingHTTPServer):
    """Each folder OWNER/NAME under `root` is a repository, and each datasets/OWNER/NAME a data set."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.downloaded = []
        self.commits = {}  # For a repository, the commit of "main". Its earlier ones are in the folders NAME@COMMIT.
        self.refusals = {}  # For a repository, the status, error code and message with which its files are refused.


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code, message):
        self.reply(status, b"", {"X-Error-Code": code, "X-Error-Message": message, "X-Repo-Commit": COMMIT})

    def do_GET(self):
        asked = _ROUTE.fullmatch(urllib.parse.unquote(urllib.parse.urlsplit(self.path).path))
        if not asked or not (folder := self.server.root / asked["name"]).is_dir():
            return self.refuse(401, "RepoNotFound", "Invalid username or password.")
        commit = self.server.commits.get(asked["name"], COMMIT)
        if (earlier := folder.with_name(f"{folder.name}@{asked['revision']}")).is_dir():
            folder, commit = earlier, asked["revision"]
        if asked["revision"] not in (None, "main", commit):
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {asked['revision']}")
        held = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if asked["kind"] != "resolve":
            tree = [
                {"type": "file", "path": name, "size": x.stat().st_size, "oid": _oid(x)} for name, x in held.items()
            ]
            folders = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_dir()]
            tree += [{"type": "directory", "path": name, "oid": _hash(name.encode())} for name in folders]
            facts = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in held]}
            found = [each for each in tree if each["path"].startswith(f"{asked['file']}/".lstrip("/"))]
            if "recursive=false" in self.path.lower():
                found = [each for each in found if each["path"].rpartition("/")[0] == asked["file"]]
            if asked["kind"] == "paths-info":
                paths = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                found = [each for each in tree if each["path"] in paths]
            elif asked["kind"] == "tree" and asked["file"] and not found:
                return self.refuse(404, "EntryNotFound", "Entry not found")
            return self.reply(200, json.dumps(found if asked["kind"] in ("tree", "paths-info") else facts).encode(), {})
        if refusal := self.server.refusals.get(asked["name"]):
            return self.refuse(*refusal)
        if (path := held.get(asked["file"])) is None:
            return self.refuse(404, "EntryNotFound", "Entry not found")
        self.server.downloaded += [asked["file"]] * (self.command == "GET")
        self.reply(200, path.read_bytes(), {"ETag": f'"{_oid(path)}"', "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET


def _oid(path):
    """Hashing a real model's weights at each request would take seconds."""
    return _hash(path.read_bytes() if (found := path.stat()).st_size < 2**24 else str(found.st_mtime_ns).encode())


def _hash(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """A `Hub` of `folder`/hub that this process and its children use, with `folder`/cache as their cache."""
    from huggingface_hub import constants

    with Hub(folder / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(folder / "cache")}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "0"}
        for name, value in (variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        # `datasets` reads these once, and would count each download at an address of its own.
        settings = {"HF_DATASETS_CACHE": folder / "tables", "HF_UPDATE_DOWNLOAD_COUNTS": False, "HF_HUB_OFFLINE": False}
        monkeypatch.setenv("HF_DATASETS_CACHE", str(folder / "tables"))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        if "datasets" in sys.modules:
            for name, value in (
                settings | {"HF_ENDPOINT": hub.url, "DOWNLOADED_DATASETS_PATH": folder / "got"}
            ).items():
                monkeypatch.setattr(sys.modules["datasets"].config, name, value)
        yield hub
        hub.shutdown()
