"""A made-up secret goes into every place that takes a URL or a key, and must come out nowhere."""

import base64
import json
import logging
import random
import socket
import string
import sys
import traceback
import warnings
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.cli.main import app, main
from lumos_mi.core.credentials import public, redacted, unsigned
from lumos_mi.experiments.questions import speakers
from lumos_mi.exposure import infinigram
from tests.experiments.test_writing_questions import TOWNS, faithful, planted_corpus
from tests.exposure.oracle import serving
from tests.support import toy_rows

SECRET = "".join(random.Random(24).choices(string.ascii_lowercase, k=24))
HEAD, TAIL = SECRET[:12], SECRET[12:]
FORMS = (
    f"http://{SECRET}@{{host}}/{{path}}",
    f"http://me:{SECRET}@{{host}}/{{path}}",
    f"http://me:{HEAD}/{TAIL}@{{host}}/{{path}}",
    f"http://me:{HEAD}@{TAIL}@{{host}}/{{path}}",
    f"http://me:{HEAD}#{TAIL}@{{host}}/{{path}}",
    f"http://{{host}}/{{path}}?token={SECRET}",
    f"http://{{host}}/{{path}}?a=b@c&odd={HEAD}/{TAIL}%3D",
)


class Echoing(SimpleHTTPRequestHandler):
    """Under /401/ and the like, it fails with all that it was sent. Otherwise it serves files, and writes questions."""

    def heard(self):
        given = self.headers.get("Authorization", "")
        plain = base64.b64decode(given[6:]).decode() if given.startswith("Basic ") else ""
        return f"{self.path} {given} {plain}"

    def failed(self):
        if not (status := self.path.split("/")[1]).isdecimal():
            return False
        self.send_response(int(status), self.heard())
        self.send_header("Location", f"/401{self.path}")
        self.end_headers()
        self.wfile.write(json.dumps({"error": self.heard()}).encode())
        return True

    def do_HEAD(self):
        self.failed() or super().do_HEAD()

    def do_GET(self):
        self.failed() or super().do_GET()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.failed():
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        said = "messages" in asked and f"{faithful(asked['messages'][-1]['content'])}\n{self.heard()}"
        found = {"cnt": 0, "segment_by_shard": [[0, 0]], "token_ids": [1]}
        self.wfile.write(json.dumps({"choices": [{"message": {"content": said}}]} if said else found).encode())


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "LUMOS_MI_QUIET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(speakers, "RETRIES", 0)
    monkeypatch.setattr(infinigram, "WAITS", (0,))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pd.DataFrame(toy_rows(12)).to_csv("facts.csv", index=False)
    Path("names.txt").write_text("\n".join(TOWNS))
    planted_corpus()


@pytest.fixture
def host():
    with serving(Echoing) as url:
        yield url.split("/")[2]


@pytest.fixture
def closed():
    """A port of our own, on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def chain(error):
    """With the causes that a traceback would leave out."""
    return [error, *(older for own in {error.__cause__, error.__context__} - {None} for older in chain(own))]


@pytest.fixture
def watched(capfd, caplog):
    """Runs a block, which may fail with one of our errors or as a command does, and searches all that it gave out."""
    caplog.set_level(logging.DEBUG)
    for noisy in ("matplotlib", "filelock", "httpcore", "httpcore2"):
        logging.getLogger(noisy).setLevel(logging.INFO)

    @contextmanager
    def watch():
        said = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield said
            except (mi.LumosError, SystemExit) as error:
                said += ["".join(traceback.format_exception(own)) + repr(own) for own in chain(error)]
        said += [*capfd.readouterr(), caplog.text, *(str(warning.message) for warning in caught)]
        caplog.clear()
        for path in Path().rglob("*"):
            is_written = path.is_file() and path.name != "plan.toml"
            said += [str(path), path.read_bytes().decode("latin-1") if is_written else ""]
        encoded = [base64.b64encode(f"{user}{SECRET}".encode())[4:20].decode() for user in ("", "me:")]
        for text in said:
            assert not any(piece in text for piece in (HEAD, TAIL, *encoded)), text[-1500:]

    return watch


@pytest.fixture
def command(watched, monkeypatch):
    """Its exit status. Typer builds the commands at each call, which is slow, so they are built once."""
    import typer.main

    monkeypatch.setattr("lumos_mi.cli.main.app", typer.main.get_command(app))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lumos-mi", *arguments])
        with watched():
            try:
                main()
            except SystemExit as stopped:
                status = stopped.code
                raise
        return status

    return run


QUESTIONS = ("questions", "--entities=names.txt", "--model=m", "--scorer=none", "--workers=1", "--overwrite")
EXPOSURE = ("exposure", "--facts=facts.csv", "--overwrite")


@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
def test_urls_that_work_and_urls_that_fail(form, command, host, closed):
    works = form not in (FORMS[2], FORMS[4])
    for where, folder in ((host, ""), *((host, f"{status}/") for status in (200, 307, 400, 401, 500)), (closed, "")):
        corpus, service = (form.format(host=where, path=folder + path) for path in ("corpus.jsonl", "v1"))
        statuses = [
            command(*EXPOSURE, "--corpus", corpus, "--workers=1"),
            command(*EXPOSURE, "--index=x", "--api-url", service, "--cache", f"cache{folder[:-1]}"),
            command(*QUESTIONS, "--corpus", "corpus.jsonl" if folder else corpus, "--endpoint", service),
        ]
        assert [status == 0 for status in statuses] == [works and (where, folder) == (host, "")] * 3, statuses
    for corpus in ("zip://a.jsonl::{}", "simplecache::{}", "{}*", " {}"):
        command(*EXPOSURE, "--corpus", corpus.format(form.format(host=host, path="names.txt")), "--workers=1")
    for scheme in ("nosuch://", "ftp://", "tcp://", ""):
        url = form.format(host=closed, path="").replace("http://", scheme)
        assert command(*EXPOSURE, "--corpus=corpus.jsonl", "--scheduler", url)
        # Without a scheme, a lone token is no different from a file's name.
        if scheme != "ftp://" or form in FORMS[:2]:
            assert (not scheme and form == FORMS[0]) or command(*EXPOSURE, "--corpus", url)


def test_every_path_and_model_of_every_command_refuses_a_url(command, closed):
    import typer.main

    rng = random.Random(0)
    needed = {"questions": [*QUESTIONS[1:3], "--corpus=corpus.jsonl"], "lists": ["--facts=facts.csv"]}
    needed |= {"probe": ["a.h5"], "compare": ["a"], "sweep": ["plan.toml"]}
    places = ("model", "facts", "counts", "entities", "out", "templates", "seen", "store", "reader", "scorer", "limit")
    for name, own in typer.main.get_command(app).commands.items():
        for flag in [f"--{place}" for place in places if any(f"--{place}" in known.opts for known in own.params)]:
            url = rng.choice(FORMS).format(host=closed, path="x.csv")
            assert command(name, *needed.get(name, ()), flag, url)
        assert command(name, rng.choice(FORMS).format(host=closed, path="x"))
    assert not Path("runs").exists()


@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
def test_a_url_for_a_path_in_python(form, watched, closed):
    url = form.format(host=closed, path="x.csv")
    for call in (
        lambda: mi.load_facts(url),
        lambda: mi.load_facts("facts.csv", counts=url),
        lambda: mi.load_model(url),
        lambda: mi.load_run(url),
        lambda: mi.open_store(url),
        lambda: mi.load_probe(url),
        lambda: mi.lists("m", url),
        lambda: mi.plant(url),
        lambda: mi.questions("m", "corpus.jsonl", url),
        lambda: mi.count_exposure("facts.csv", "corpus.jsonl", out=url),
        lambda: mi.count_exposure("facts.csv", "corpus.jsonl", model=url),
        lambda: mi.count_exposure("facts.csv", [[url]]),
    ):
        with watched() as said:
            call()
        assert said[0].startswith("Traceback")


@pytest.mark.parametrize(
    "key", [SECRET, f"{SECRET} ", f"{SECRET}\r\n", f"{HEAD}\n{TAIL}", f"{HEAD}\u2026{TAIL}"], ids=range(5)
)
def test_keys_in_variables(key, command, host, monkeypatch):
    monkeypatch.setenv("MY_KEY", key)
    for folder in ("", "400/", "401/", "500/"):
        endpoint = ("--corpus=corpus.jsonl", f"--endpoint=http://{host}/{folder}v1")
        assert (command(*QUESTIONS, *endpoint, "--api-key-env=MY_KEY") == 0) == (key.strip() == SECRET and not folder)
    assert command(*QUESTIONS, *endpoint, f"--api-key-env={SECRET}")


def test_a_sweep(command, host, monkeypatch):
    def in_this_process(arguments, stdout, **_):
        monkeypatch.setattr(sys, "argv", ["lumos-mi", *arguments[3:]])
        with pytest.raises(SystemExit) as stopped:
            main()
        stdout.write(str(stopped.value.code).encode())
        return int(bool(stopped.value.code))

    def plan(secret):
        urls = [form.format(host=host, path=path) for form, path in zip(FORMS[1::2], ("v1", "401/v1", "500/v1"))]  # noqa: B905
        flags = f'entities = "names.txt"\nscorer = "none"\ncorpus = "{FORMS[5].format(host=host, path="corpus.jsonl")}"'
        text = f'command = "questions"\nmodels = ["m"]\n[flags]\n{flags}\n[grid]\nendpoint = {json.dumps(urls)}'
        Path("plan.toml").write_text(text.replace(SECRET, secret))

    monkeypatch.setattr("subprocess.call", in_this_process)
    for secret, first in ((SECRET, "finished"), (TAIL + HEAD, "skipped")):
        plan(secret)
        assert command("sweep", "plan.toml", "--dry-run") == 0
        assert "2 cells failed" in command("sweep", "plan.toml")
        assert pd.read_csv("runs/plan/sweep.csv")["status"].tolist() == [first, "failed", "failed"]
    url = FORMS[1].format(host=host, path="x").replace(SECRET, SECRET * 3)
    for text in (f'models = "{url}"', f'models = ["{url}"]', f'models = ["m"]\nout = "{url}"'):
        Path("plan.toml").write_text(text)
        assert command("sweep", "plan.toml")


OTHER = "https://llm.example.invalid/v1"


@pytest.mark.parametrize(
    ("url", "base", "variable", "expected"),
    [
        ("https://api.openai.com/v1", None, None, "openai"),
        ("https://eu.api.openai.com:443/v1/", OTHER, None, "openai"),
        (OTHER, f"{OTHER}/", None, "openai"),
        (OTHER, None, "MY_KEY", "mine"),
        (OTHER, None, None, None),
        (OTHER.replace("https", "http"), OTHER, None, None),
        (f"{OTHER}/another", OTHER, None, None),
        ("http://api.openai.com/v1", None, None, None),
        ("https://api.openai.com.example.invalid/v1", None, None, None),
        ("https://example.invalid/api.openai.com/v1", None, None, None),
    ],
)
def test_where_openais_key_goes(url, base, variable, expected, monkeypatch):
    """Nothing leaves the process: the client's transport is replaced."""
    import openai

    given = {"OPENAI_API_KEY": "openai", "MY_KEY": "mine", "OPENAI_BASE_URL": base or "", "OPENAI_ADMIN_KEY": SECRET}
    given |= {"OPENAI_ORG_ID": SECRET, "OPENAI_PROJECT_ID": SECRET, "OPENAI_CUSTOM_HEADERS": f"X-Key: {SECRET}"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    library = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]
    sent = []

    def redirect(request):
        sent.append(request)
        return library.Response(307, headers={"Location": "https://elsewhere.invalid/"})

    usual, mock = openai.DefaultHttpxClient, library.MockTransport(redirect)
    monkeypatch.setattr(openai, "DefaultHttpxClient", lambda **how: usual(**how, transport=mock, trust_env=False))
    with pytest.raises(mi.LumosError, match="redirects"):
        speakers.Endpoint(f"{url}?version=2", "m", variable).reply([[("Hello", "")]], 1)
    (request,) = sent
    assert request.headers.get("Authorization") == (expected and f"Bearer {expected}")
    assert str(request.url).endswith("/chat/completions?version=2")
    assert any(SECRET in value for value in request.headers.values()) == (expected == "openai")


def test_openais_key_cannot_be_named_for_another_endpoint():
    with pytest.raises(mi.LumosError, match="goes only to OpenAI"):
        speakers.authorization(OTHER, "OPENAI_API_KEY")


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/org/name@rev/a.jsonl",
        "s3://bucket/part-?.jsonl",
        "https://example.invalid:8000/@me/a@b.jsonl",
        "http://[::1]:8000/v1",
        "zip://a@b.jsonl::/data/a.zip",
        "C:/data/a@b.txt",
        "Who wrote to me@example.invalid? See http://example.invalid/a, at 10:30.",
    ],
)
def test_what_holds_no_credential_is_left_alone(text):
    assert public(text) == redacted(text) == unsigned(text) == text


def test_a_url_in_a_users_text_stays_in_the_tables():
    text = "Lima, Peru: see http://me:pw@example.invalid/?page=2"
    Path("a.txt").write_text(text)
    mi.count_exposure([mi.Fact("Lima", "in", "Peru", templates=("{subject} is in {object}",))], "a.txt", out="out")
    assert mi.load_run("out").to_frame("passages")["passage"].tolist() == [text]
