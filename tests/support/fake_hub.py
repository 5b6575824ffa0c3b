"""A Hugging Face Hub on loopback, with the replies that `huggingface_hub` reads.

It keeps every commit, pages its listings, gates repos, redirects large files to a storage address,
serves byte ranges, and on request rate-limits or truncates a download. Subclass it and extend `route`.
"""

import hashlib
import json
import os
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from huggingface_hub import constants

TOKEN = "hf_fakeToken"
API = re.compile(r"/api/(?P<kind>model|dataset|space)s/(?P<id>[^/]+/[^/]+)(?:/(?P<verb>[^/]+)(?:/(?P<rev>[^/]+)(?:/(?P<path>.+))?)?)?")  # fmt: skip  # noqa: E501
RESOLVE = re.compile(r"/(?:(?P<kind>dataset|space)s/)?(?P<id>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<rev>[^/]+)/(?P<path>.+)")  # fmt: skip  # noqa: E501
LARGE_SUFFIXES = (".wav", ".zip", ".gz", ".parquet", ".onnx", ".safetensors", ".pt")


@dataclass
class Request:
    method: str
    path: str  # still percent-encoded
    query: dict
    headers: object
    body: bytes


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None


def create_json_reply(value, status=200, headers=None):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def create_error_reply(status, code, headers=None):
    return create_json_reply({"error": code}, status, {"X-Error-Code": code, **(headers or {})})


@dataclass
class Repo:
    gated: bool = False
    private: bool = False
    commits: dict = field(default_factory=dict)  # sha -> {path: bytes}, oldest first

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, added, deleted=()):
        files = {**(self.files if self.commits else {}), **added}
        files = {path: data for path, data in files.items() if path not in deleted}
        sha = hashlib.sha1(repr((list(self.commits), sorted(files))).encode()).hexdigest()
        self.commits[sha] = files
        return sha


class FakeHub:
    def __init__(self, page_size=5):
        self.repos = {}  # (kind, id) -> Repo
        self.page_size = page_size
        self.requests = []
        self.downloads = Counter()  # file path -> replies that carried its bytes
        self.rate_limited = set()  # (method, text): the next such request with the text in its path gets 429
        self.cut_off = Counter()  # file path -> how many of its next downloads stop halfway
        self.serves_ranges = True
        self.unavailable = Counter()  # file path -> how many of its next downloads get 503
        self._stored = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self._server.handle_error = _ignore_dropped_connections
        self._server.socket.listen(64)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add_repo(self, repo_id, files, kind="dataset", **kwargs):
        repo = Repo(**kwargs)
        self.repos[kind, repo_id] = repo
        repo.commit(files)
        return repo

    def env(self, hf_home):
        """Return the environment of a subprocess that knows only this Hub and starts with an empty cache."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(hf_home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def use(self, monkeypatch, hf_home):
        """Point `huggingface_hub` in this process, and in its children, at this Hub."""
        for name, value in self.env(hf_home).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hf_home / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(hf_home / "token"))

    def handle_request(self, request):
        self.requests.append(request)
        for method, text in list(self.rate_limited):
            if method == request.method and text in request.path:
                self.rate_limited.discard((method, text))
                policy = '"fixed window";"api";q=500;w=300'
                return create_json_reply({}, 429, {"RateLimit": '"api";r=0;t=0', "RateLimit-Policy": policy})
        return self.route(request)

    def route(self, request):
        if request.path.startswith("/storage/"):
            return self._send_file(request, *self._stored[request.path])
        match = API.fullmatch(request.path) or RESOLVE.fullmatch(request.path)
        if not match:
            return create_json_reply({"error": "Not found"}, 404)
        repo = self.repos.get((match["kind"] or "model", match["id"]))
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo is None or (repo.private and token != TOKEN):
            return create_error_reply(404 if token else 401, "RepoNotFound")
        if repo.gated and token != TOKEN and match["verb"] in ("resolve", "auth-check"):
            return create_error_reply(403 if token else 401, "GatedRepo")
        sha = repo.head if match["rev"] in (None, "main") else match["rev"]
        if sha not in repo.commits:
            return create_error_reply(404, "RevisionNotFound")
        files = repo.commits[sha]
        path = unquote(match["path"] or "")
        match match["verb"]:
            case None | "revision":
                siblings = [{"rfilename": name} for name in sorted(files)]
                return create_json_reply(
                    {
                        "id": match["id"],
                        "sha": sha,
                        "private": repo.private,
                        "gated": repo.gated and "auto",
                        "siblings": siblings,
                    }
                )
            case "auth-check":
                return Reply(body=b"OK")
            case "tree":
                return self._list(request, files, path)
            case "paths-info":
                requested_paths = parse_qs(request.body.decode()).get("paths", [])
                return create_json_reply(
                    [_describe_entry(name, files) for name in _list_tree(files, "", True) if name in requested_paths]
                )
            case "resolve":
                return self._resolve(request, sha, files, path)
        return create_json_reply({"error": "Not found"}, 404)

    def _list(self, request, files, directory):
        names = _list_tree(files, directory, request.query.get("recursive", "").lower() == "true")
        if directory and not names:
            return create_error_reply(404, "EntryNotFound")
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        next_url = f"{self.url}{request.path}?{urlencode({**request.query, 'cursor': end})}"
        link = {"Link": f'<{next_url}>; rel="next"'} if end < len(names) else {}
        return create_json_reply([_describe_entry(name, files) for name in names[start:end]], headers=link)

    def _resolve(self, request, sha, files, path):
        headers = {"X-Repo-Commit": sha}
        if path not in files:
            return create_error_reply(404, "EntryNotFound", headers)
        data = files[path]
        if not path.endswith(LARGE_SUFFIXES):
            return self._send_file(request, path, data, {**headers, "ETag": f'"{_compute_blob_id(data)}"'})
        digest = hashlib.sha256(data).hexdigest()
        address = f"/storage/{digest}/{hashlib.sha1(path.encode()).hexdigest()}"
        self._stored[address] = (path, data)
        linked = {"Location": self.url + address, "X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
        return Reply(302, headers=headers | linked)

    def _send_file(self, request, path, data, headers=None):
        reply = Reply(200, data, {"Accept-Ranges": "bytes", **(headers or {})})
        if request.method == "GET" and self.unavailable[path] > 0:
            self.unavailable[path] -= 1
            return Reply(503)
        if self.serves_ranges and (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            start = int(byte_range[1])
            last = min(int(byte_range[2] or len(data)), len(data) - 1)
            reply.status = 206
            reply.body = data[start : last + 1]
            reply.headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        if request.method == "GET":
            self.downloads[path] += 1
            if self.cut_off[path] > 0:
                self.cut_off[path] -= 1
                reply.cut_after = len(reply.body) // 2
        return reply


def _list_tree(files, directory, recursive):
    """Return directories, then files, each in git's order."""
    prefix = f"{directory}/" if directory else ""
    names = set()
    for parts in (name.removeprefix(prefix).split("/") for name in files if name.startswith(prefix)):
        names.update(prefix + "/".join(parts[: n + 1]) for n in range(len(parts) if recursive else 1))
    return sorted(names, key=lambda name: (name in files, name + "/"))


def _describe_entry(name, files):
    if name not in files:
        return {"type": "directory", "path": name, "size": 0, "oid": _compute_blob_id(name.encode())}
    return {"type": "file", "path": name, "size": len(files[name]), "oid": _compute_blob_id(files[name])}


def _compute_blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _ignore_dropped_connections(*_):
    if not isinstance(sys.exception(), ConnectionError):
        raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.hub.handle_request(Request(self.command, url.path, query, self.headers, body))
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_after])
        self.close_connection = reply.cut_after is not None

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass
