"""A local server with the parts of GitHub's and GitLab's APIs that `gh` and `glab` call."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class MockForge(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.pull_requests = []  # Each has `head`, `base`, `title` and `state`.
        self.is_rejecting = False

    def add_pull_request(self, head, base, title):
        self.pull_requests.append({"head": head, "base": base, "title": title, "state": "open"})
        return len(self.pull_requests)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_document(self.build_gitlab_response(None))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_github = "query" in body
        self.send_document(
            {"data": self.build_github_response(body)}
            if is_github
            else self.build_gitlab_response(body)
        )

    def send_document(self, document):
        content = json.dumps(document).encode()
        self.send_response(401 if self.server.is_rejecting else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass

    def build_github_response(self, body):
        url_prefix = "http://github.localhost/team/app/pull/"
        if "createPullRequest" in body["query"] and not self.server.is_rejecting:
            values = body["variables"]["input"]
            number = self.server.add_pull_request(
                values["headRefName"], values["baseRefName"], values["title"]
            )
            return {
                "createPullRequest": {"pullRequest": {"id": "P", "url": f"{url_prefix}{number}"}}
            }
        if "pullRequests" in body["query"]:
            variables = body["variables"]
            nodes = [
                {"number": number, "state": item["state"].upper(), "url": f"{url_prefix}{number}"}
                for number, item in enumerate(self.server.pull_requests, 1)
                if item["head"] in (variables.get("headBranch"), variables.get("headRefName"))
            ]
            return {"repository": {"pullRequests": {"nodes": nodes}}}
        repository = {"id": "R", "name": "app", "owner": {"login": "team"}}
        return {"repository": repository | {"defaultBranchRef": {"name": "main"}}}

    def build_gitlab_response(self, body):
        url = urlsplit(self.path)
        project_url = f"http://{self.server.address}/team/app"
        if not url.path.endswith("/merge_requests"):
            return {
                "id": 1,
                "path_with_namespace": "team/app",
                "web_url": project_url,
                "http_url_to_repo": f"{project_url}.git",
                "default_branch": "main",
                "merge_requests_enabled": True,
                "merge_requests_access_level": "enabled",
            }
        if body:
            self.server.add_pull_request(
                body["source_branch"], body["target_branch"], body["title"]
            )
        requests = [
            {
                "id": number,
                "iid": number,
                "state": item["state"].replace("open", "opened"),
                "web_url": f"{project_url}/-/merge_requests/{number}",
                "created_at": "2020-01-01T00:00:00Z",
            }
            for number, item in enumerate(self.server.pull_requests, 1)
            if body or f"source_branch={item['head']}" in url.query.split("&")
        ]
        return requests[-1] if body else requests
