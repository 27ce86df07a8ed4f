"""A Hugging Face Hub on loopback that serves one directory as one repository."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY_ID = "maker/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.directory = directory
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.head_commit = "a" * 40
        self.request_count = 0
        self.downloaded_files = []
        self.api_error = None
        """The status and headers of every response to the API."""
        self.file_error = None
        """The same for files."""

    def read_files(self):
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return {str(path.relative_to(self.directory)): path.read_bytes() for path in paths}


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.request_count += 1
        match = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY_ID}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match:
            return self.send(401, {"X-Error-Code": "RepoNotFound"})
        route, revision, name = match.groups()
        if error := hub.file_error if route == "resolve" else hub.api_error:
            return self.send(*error)
        commit = hub.head_commit if revision in (None, "main") else revision
        files = hub.read_files()
        hashes = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if route == "resolve":
            if name not in files:
                return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            hub.downloaded_files += [name] * (self.command == "GET")
            return self.send(200, {"X-Repo-Commit": commit, "ETag": f'"{hashes[name]}"'}, files[name])
        if route == "tree":
            listed = [file for file in files if file.startswith(name)]
            body = [{"type": "file", "path": file, "size": len(files[file]), "oid": hashes[file]} for file in listed]
        else:
            body = {"id": REPOSITORY_ID, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.send(200, {}, json.dumps(body).encode())

    def do_HEAD(self):
        self.do_GET()

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the access log out of the test output."""
