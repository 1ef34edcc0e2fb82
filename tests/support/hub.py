"""A server on the loopback interface that speaks the Hub's protocol, as far as listing and downloading go."""

import hashlib
import http.server
import json
import re
from urllib.parse import quote, unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # By name, then revision, then file name.
        self.gated, self.private, self.token = set(), set(), "hf_right"
        self.failure = None  # A status to answer everything with.
        self.intercept = lambda method, path: None  # It may return a status, a body and headers to answer with.
        self.requests, self.downloads = [], []

    def add(self, repo, files, revision="main"):
        """`files` maps names to bytes or paths. Returns the commit."""
        commit = hashlib.sha1(f"{repo}@{revision} {len(self.repos.get(repo, ()))}".encode()).hexdigest()
        files = {name: data if isinstance(data, bytes) else data.read_bytes() for name, data in files.items()}
        self.repos.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit


def files_in(folder):
    """For `Hub.add`."""
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code})

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if answer := hub.intercept(self.command, path):
            return self.reply(*answer)
        if hub.failure:
            return self.reply(hub.failure)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/([^/]+))?", path)
        if not (match := listing or re.fullmatch(r"(?:/cdn)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return self.reply(404)

        repo, revision, token = match[1], unquote(match[2] or "main"), self.headers["Authorization"]
        known = token == f"Bearer {hub.token}"
        if token and not known:
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if repo not in hub.repos or (repo in hub.private and not known):
            return self.refuse(404 if known else 401, "RepoNotFound")
        if revision not in hub.repos[repo]:
            return self.refuse(404, "RevisionNotFound")
        commit, files = hub.repos[repo][revision]
        if listing and "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            return self.reply(200, json.dumps(entries).encode())
        if listing:  # A gated repository shows its files to anyone.
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if repo in hub.gated and not known:
            return self.refuse(401, "GatedRepo")
        if (name := unquote(match[3])) not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

        data = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data + name.encode()).hexdigest()}"'}
        if not path.startswith("/cdn/"):  # Large files are served from elsewhere.
            return self.reply(307, headers=headers | {"Location": f"/cdn/{repo}/resolve/{commit}/{quote(name)}"})
        if self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, data, headers)

    do_HEAD = do_GET
