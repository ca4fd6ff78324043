"""An S3 server and a web server on loopback. Import the fixtures that you need."""

import contextlib
import logging
import os
import threading
import uuid
from dataclasses import dataclass, field

import pytest

SECRET = "dummy-secret-never-to-be-seen"


@dataclass
class Server:
    """A WSGI application whose answers can be counted and spoilt."""

    app: object
    endpoint: str = ""
    requests: list = field(default_factory=list)  # Each one's method, path, query and bytes of answer.
    faults: list = field(default_factory=list)  # For the next downloads: "cut", "short" or a status such as 503.
    unlisted: dict = field(default_factory=dict)  # The status for each listing whose query has this text.

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Response

        response = Response.from_app(self.app, environ, buffered=True)
        body, method, query = response.get_data(), environ["REQUEST_METHOD"], environ["QUERY_STRING"]
        self.requests.append((method, environ["PATH_INFO"], query, len(body)))
        fault = self.faults.pop(0) if self.faults and method == "GET" and not query else None
        fault = fault or next((status for text, status in self.unlisted.items() if text in query), None)
        if fault == "cut":  # The connection ends before the promised bytes have come.
            response.response = [body[: len(body) // 2]]
        elif fault == "short":  # A whole answer, of too few bytes.
            response.set_data(body[: len(body) // 2])
        elif fault:
            response = Response(status=fault)
        return response(environ, start_response)

    def downloaded(self):
        return sum(size for method, _, query, size in self.requests if method == "GET" and not query)


@contextlib.contextmanager
def serving(app):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(app)
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    server.endpoint = f"http://127.0.0.1:{listener.port}"
    thread = threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        listener.shutdown()
        thread.join()


@dataclass
class Bucket:
    server: Server
    url: str
    system: object

    def put(self, name, content):
        self.system.pipe(f"{self.url}/{name}", content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{name}"

    def put_folder(self, folder):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(str(file.relative_to(folder)), file.read_bytes())
        return self.url


@pytest.fixture(scope="module")
def s3_server():
    """moto's. The environment leads every client there, also those of child processes."""
    import s3fs
    from moto.moto_server.werkzeug_app import create_backend_app

    with serving(create_backend_app("s3")) as server, pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": server.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(s3_server):
    """An empty bucket."""
    import s3fs

    s3_server.faults.clear()
    s3_server.unlisted.clear()
    bucket = Bucket(s3_server, f"s3://b{uuid.uuid4().hex[:12]}", s3fs.S3FileSystem())
    bucket.system.mkdir(bucket.url)
    s3_server.requests.clear()
    return bucket


@pytest.fixture
def web(tmp_path):
    """Serves tmp_path/site. With `ranges` off it ignores them, as `python -m http.server` does."""
    from werkzeug.exceptions import NotFound
    from werkzeug.utils import send_from_directory

    def app(environ, start_response):
        try:
            name = environ["PATH_INFO"][1:]
            response = send_from_directory(tmp_path / "site", name, environ, conditional=server.ranges)
        except NotFound as error:
            response = error
        return response(environ, start_response)

    with serving(app) as server:
        server.ranges = True
        yield server
