"""The fake Hub with uploads: new repos, card checks, large files by LFS, and commits."""

import base64
import hashlib
import json
import re

from huggingface_hub import RepoCard

from tests.support.fake_hub import LARGE_SUFFIXES, TOKEN, FakeHub, Reply, create_error_reply, create_json_reply

WRITE = re.compile(r"/api/(?P<kind>model|dataset|space)s/(?P<id>[^/]+/[^/]+)/(?P<verb>preupload|commit)/main")
LFS_BATCH = re.compile(r"/(?:(?:dataset|space)s/)?[^/]+/[^/]+\.git/info/lfs/objects/batch")
# A new repo starts with a commit of its own.
FIRST_FILES = {".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"}


class WritableHub(FakeHub):
    def __init__(self):
        super().__init__(page_size=50)
        self.large_files = {}  # sha256 -> bytes
        self.created = []  # the bodies of the requests that made repos
        self.storage_is_full = False
        self.plan_is_free = False

    def route(self, request):
        if request.method == "PUT":
            return self._store(request)
        write = WRITE.fullmatch(request.path)
        handler = {"/api/repos/create": self._create, "/api/validate-yaml": self._check_card}.get(request.path)
        handler = self._offer_storage if LFS_BATCH.fullmatch(request.path) else handler
        if not (write or handler):
            return super().route(request)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return create_json_reply({"error": "Invalid username or password."}, 401)
        if handler:
            return handler(json.loads(request.body))
        repo = self.repos.get((write["kind"], write["id"]))
        if repo is None:
            return create_error_reply(404, "RepoNotFound")
        if write["verb"] == "preupload":
            return create_json_reply(
                {"files": [_get_upload_mode(file, repo) for file in json.loads(request.body)["files"]]}
            )
        return self._commit(repo, self._get_repo_url(write["kind"], write["id"]), request.body)

    def _get_repo_url(self, kind, repo_id):
        return f"{self.url}/{repo_id}" if kind == "model" else f"{self.url}/{kind}s/{repo_id}"

    def _create(self, payload):
        kind = payload.get("type", "model")
        repo_id = f"{payload['organization']}/{payload['name']}"
        url = self._get_repo_url(kind, repo_id)
        if (kind, repo_id) in self.repos:
            return create_json_reply({"error": "You already created this repo", "url": url}, 409)
        if self.plan_is_free and payload.get("sdk") in ("gradio", "docker"):
            return create_json_reply({"error": "This requires a PRO subscription."}, 402)
        self.created.append(payload)
        self.add_repo(repo_id, FIRST_FILES, kind, private=payload.get("visibility") == "private")
        return create_json_reply({"url": url})

    def _check_card(self, payload):
        try:
            RepoCard(payload["content"])
        except ValueError as error:
            return create_json_reply({"errors": [{"message": str(error)}], "warnings": []}, 400)
        return create_json_reply({"errors": [], "warnings": []})

    def _offer_storage(self, payload):
        objects = [
            file
            if file["oid"] in self.large_files
            else file | {"actions": {"upload": {"href": f"{self.url}/upload/{file['oid']}"}}}
            for file in payload["objects"]
        ]
        return create_json_reply({"transfer": "basic", "objects": objects})

    def _store(self, request):
        oid = request.path.removeprefix("/upload/")
        if self.storage_is_full or hashlib.sha256(request.body).hexdigest() != oid:
            return create_json_reply({"error": "Not stored"}, 400)
        self.large_files[oid] = request.body
        return Reply()

    def _commit(self, repo, repo_url, body):
        added = {}
        deleted = []
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "header" if value.get("parentCommit", repo.head) != repo.head:
                    return create_json_reply({"error": "A commit has happened since"}, 412)
                case "file":
                    added[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    added[value["path"]] = self.large_files[value["oid"]]
                case "deletedFile" if value["path"] not in repo.files:
                    return create_error_reply(404, "EntryNotFound")
                case "deletedFile":
                    deleted.append(value["path"])
        sha = repo.commit(added, deleted)
        return create_json_reply({"success": True, "commitOid": sha, "commitUrl": f"{repo_url}/commit/{sha}"})


def _get_upload_mode(file, repo):
    """Include the id of the repo's copy, which lets the client skip unchanged files."""
    is_large = file["path"].endswith(LARGE_SUFFIXES) or b"\0" in base64.b64decode(file["sample"])
    mode = {"path": file["path"], "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
    if (data := repo.files.get(file["path"])) is not None:
        digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0%b" % (len(data), data))
        mode["oid"] = digest.hexdigest()
    return mode


def read_directory_files(directory):
    """Return the content of each file by its relative POSIX path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
