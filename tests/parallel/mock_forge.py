"""A local server with the parts of GitHub's and GitLab's APIs that `gh` and `glab` call."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

OWNERS = ("", "team", "me", "other", "parent")  # The index is the id of the GitLab project.


class MockForge(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.host = self.address  # The name in the URLs of its repositories.
        self.pull_requests = []  # Each has `owner`, `head`, `base`, `title` and `state`.
        self.requested_repositories = []
        self.is_rejecting = False

    def add_repository(self, repo, name, directory):
        """Return the URL of `name`, which git in `repo` redirects to `directory`."""
        url = f"http://{self.host}/{name}.git"
        repo.run_git("config", f"url.{os.fspath(directory)}.insteadOf", url)
        return url

    def add_pull_request(self, owner, head, base, title):
        values = {"owner": owner, "head": head, "base": base, "title": title, "state": "open"}
        self.pull_requests.append(values)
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
        self.server.requested_repositories.append(body.get("variables", {}).get("owner", ""))
        if "createPullRequest" in body["query"] and not self.server.is_rejecting:
            values = body["variables"]["input"]
            number = self.server.add_pull_request(
                *values["headRefName"].split(":"), values["baseRefName"], values["title"]
            )
            return {
                "createPullRequest": {"pullRequest": {"id": "P", "url": f"{url_prefix}{number}"}}
            }
        if "pullRequests" in body["query"]:
            variables = body["variables"]
            nodes = [
                {
                    "number": number,
                    "state": item["state"].upper(),
                    "url": f"{url_prefix}{number}",
                    "isCrossRepository": item["owner"] != "team",
                    "headRepository": {"name": "app"},
                    "headRepositoryOwner": {"login": item["owner"]},
                }
                for number, item in enumerate(self.server.pull_requests, 1)
                if item["head"] in (variables.get("headBranch"), variables.get("headRefName"))
            ]
            return {"repository": {"pullRequests": {"nodes": nodes}}}
        repository = {"id": "R", "name": "app", "owner": {"login": "team"}}
        return {"repository": repository | {"defaultBranchRef": {"name": "main"}}}

    def build_gitlab_response(self, body):
        url = urlsplit(self.path)
        project = unquote(url.path).partition("/projects/")[2].partition("/")[0]
        owner = OWNERS[int(project)] if project.isdigit() else project
        self.server.requested_repositories.append(owner)
        project_url = f"http://{self.server.address}/{owner}/app"
        if not url.path.endswith("/merge_requests"):
            return {
                "id": OWNERS.index(owner),
                "path_with_namespace": f"{owner}/app",
                "web_url": project_url,
                "http_url_to_repo": f"{project_url}.git",
                "default_branch": "main",
                "merge_requests_enabled": True,
                "merge_requests_access_level": "enabled",
            }
        if body:
            self.server.add_pull_request(
                owner, body["source_branch"], body["target_branch"], body["title"]
            )
        requests = [
            {
                "id": number,
                "iid": number,
                "source_project_id": OWNERS.index(item["owner"]),
                "target_project_id": OWNERS.index("team"),
                "state": item["state"].replace("open", "opened"),
                "web_url": f"{project_url}/-/merge_requests/{number}",
                "created_at": "2020-01-01T00:00:00Z",
            }
            for number, item in enumerate(self.server.pull_requests, 1)
            if body or f"source_branch={item['head']}" in url.query.split("&")
        ]
        return requests[-1] if body else requests
