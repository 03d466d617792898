"""A local npm registry and Python index, so that real package managers install quickly."""

import base64
import hashlib
import http.server
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from urllib.parse import unquote

_NODE = {
    ("left", "1.0.0"): {"dependencies": {"deep": "1.0.0"}},
    ("left", "2.0.0"): {"dependencies": {"deep": "1.0.0"}},
    ("deep", "1.0.0"): {},
    ("deep", "2.0.0"): {},
    ("extra", "1.0.0"): {},
    ("built", "1.0.0"): {"scripts": {"postinstall": "touch output"}, "hasInstallScript": True},
    ("@scope/tool", "1.0.0"): {"bin": {"tool": "index.js"}, "peerDependencies": {"left": "*"}},
    ("native", "1.0.0"): {"os": ["aix"], "dependencies": {"native-only": "1.0.0"}},
    ("native-only", "1.0.0"): {},
}
_PYTHON = {
    ("left", "1.0"): ["deep", "native; sys_platform == 'win32'"],
    ("left", "2.0"): ["deep", "native; sys_platform == 'win32'"],
    **{(name, "1.0"): [] for name in ("deep", "native", "extra", "tool", "docs", "fancy", "adhoc")},
}


def build_tarball(manifest):
    files = {
        "package.json": json.dumps(manifest, indent=2),
        "index.js": f"#!/usr/bin/env node\nmodule.exports = '{manifest['version']}';\n",
    }
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size, entry.mode = len(text), 0o755
            archive.addfile(entry, io.BytesIO(text.encode()))
    return output.getvalue()


def build_wheel(name, version, requirements, extra_code=""):
    info = f"{name}-{version}.dist-info"
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"version = '{version}'\ndef main(): import sys; print(sys.prefix)\n"
        + extra_code,
        f"{info}/METADATA": head + "".join(f"Requires-Dist: {line}\n" for line in requirements),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    record = [f"{info}/RECORD,,"]
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        record.append(f"{path},sha256={digest.decode()},{len(text)}")
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for path, text in (files | {f"{info}/RECORD": "\n".join(record)}).items():
            archive.writestr(path, text)
    return output.getvalue()


def _build_pages(url):
    pages, documents = {}, {}
    for (name, version), details in _NODE.items():
        manifest = {"name": name, "version": version, **details}
        path = f"/{name}/-/{name.split('/')[-1]}-{version}.tgz"
        pages[path] = data = build_tarball(manifest)
        dist = {
            "tarball": url + path,
            "shasum": hashlib.sha1(data).hexdigest(),
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}",
        }
        document = documents.setdefault(name, {"name": name, "versions": {}, "time": {}})
        document["versions"][version] = manifest | {"dist": dist}
        document["time"][version] = "2020-01-01T00:00:00Z"
        document["dist-tags"] = {"latest": version}
        pages[f"/{name}"] = json.dumps(document).encode()
    for (name, version), requirements in _PYTHON.items():
        file = f"{name}-{version}-py3-none-any.whl"
        pages[f"/{file}"] = data = build_wheel(name, version, requirements)
        link = f'<a href="{url}/{file}#sha256={hashlib.sha256(data).hexdigest()}">{file}</a>\n'
        pages[f"/simple/{name}/"] = pages.get(f"/simple/{name}/", b"") + link.encode()
    return pages


@contextmanager
def serve_registry(build_pages=_build_pages):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(unquote(self.path), b"")
            self.send_response(200 if page else 404)
            kind = "text/html" if self.path.startswith("/simple/") else "application/json"
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(page)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        pages = build_pages(url)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()
