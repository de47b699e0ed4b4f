"""Every shard that a corpus names is read once, or else the counts are not exact."""

import bz2
import glob
import os
import random
import tarfile
import zipfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import lumos_mi as mi
from lumos_mi.exposure import documents
from lumos_mi.exposure.shards import find_shards
from tests.exposure.oracle import facts_of, json_lines, serving, write

FACTS = facts_of([("Lima", "Peru"), ("Reading", "England")])
LIMA, READING = ["Lima is in Peru"] * 2, ["Reading is in England"] * 3
LOGIN = b'<!DOCTYPE html>\n<html><a href="help">Help</a><form><input type="password"></form></html>'


@pytest.fixture(autouse=True)
def _two_shards(monkeypatch):
    write("c/a/0.jsonl", LIMA), write("c/b/0.jsonl", READING)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def scanned(corpus, **keywords):
    table = mi.count_exposure(FACTS, corpus, share=1, workers=1, **keywords).to_frame()
    return table["count"].tolist(), *set(table["standing"])


def server(answers=(), fetched=None):
    """The working folder, but for the statuses or bodies in `answers`. ?id= or ?token= may name a file."""

    class Files(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            query = parse_qs(urlsplit(path).query)
            return (query.get("id") or query["token"])[0] if path.startswith("/get?") else super().translate_path(path)

        def do_GET(self):
            if fetched is not None:
                fetched.append(urlsplit(self.path).path)
            if (answer := dict(answers).get(self.path)) is None:
                return super().do_GET()
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(b"" if isinstance(answer, int) else answer)

    return serving(Files)


@pytest.mark.parametrize("seed", range(5))
def test_globs_find_what_pythons_own_finds(seed):
    rng, folders = random.Random(seed), [Path("c")]
    for number in range(12):
        folder = rng.choice(folders) / rng.choice(["x", "y", "x y", "é"])
        if not folder.exists() and rng.random() < 0.4:
            folder.symlink_to(write(f"elsewhere/{number}/far.jsonl", LIMA).parent.resolve())
        write(folder / f"{number}.{rng.choice(['jsonl', 'txt'])}", LIMA)
        folders.append(folder)
    with server() as url:
        for pattern in ("c/*/*.jsonl", "c/**/*.jsonl", "c/**/[ax]*/**/*.*", "c/**", "*/[ab]/0.jsonl"):
            expected = {os.path.realpath(own) for own in glob.glob(pattern, recursive=True) if Path(own).is_file()}  # noqa: PTH207
            assert sorted(os.path.realpath(shard.name) for shard in find_shards([pattern])[0]) == sorted(expected)
            assert len(find_shards([url + pattern])[0]) == len(expected)


def test_links_loops_and_second_names_count_once():
    Path("c/b").rename("elsewhere")
    Path("c/b").symlink_to(Path("elsewhere").resolve())
    Path("c/a/loop").symlink_to(Path("c").resolve())
    os.link("c/a/0.jsonl", "c/hard.jsonl")
    for corpus in ("c", "c/*/*.jsonl", "c/**/*.jsonl", ["c", f"file://{Path('c/a').resolve()}", "c/../c/b/0.jsonl"]):
        assert scanned(corpus) == ([2, 3], "exact")


@pytest.mark.parametrize("corpus", ["c", "c/*/*.jsonl", "c/**/*.jsonl"])
def test_a_broken_link_or_a_closed_folder_may_hold_shards(corpus, monkeypatch):
    Path("c/disk").symlink_to("not-mounted")
    with pytest.warns(mi.LumosWarning, match="disk: it is a broken link"):
        assert scanned(corpus) == ([2, 3], "estimated")
    Path("c/disk").unlink()
    usual = Path.iterdir

    def closed(folder):
        if folder.name == "b":
            raise PermissionError(13, "Permission denied")
        return usual(folder)

    monkeypatch.setattr(Path, "iterdir", closed)
    with pytest.warns(mi.LumosWarning, match="b: the folder could not be listed .Permission denied"):
        assert scanned(corpus) == ([2, 0], "estimated")


@pytest.mark.parametrize("name", ["licensed/x.dat", "a/paper.pdf", "a/train-00000-of-00002.txt"])
def test_a_file_of_unknown_kind_or_a_gap_in_a_series_is_doubted(name):
    write(f"c/{name}", b"Hello")
    assert scanned("c") == ([2, 3], "estimated")


def test_only_dolmas_attributes_are_set_aside():
    Path("c/b").rename("c/attributes")
    assert scanned("c") == ([2, 3], "exact")
    Path("c/a").rename("c/documents")
    write("c/.old/0.jsonl", LIMA)
    run = mi.count_exposure(FACTS, "c", workers=1)
    assert run.to_frame()["count"].tolist() == [2, 0] and ".old" in run.notes[0] and "attributes" in run.notes[0]


def test_a_web_folder_is_listed_and_not_scanned():
    Path("c/b").rename("c/b é")
    (Path("c") / "empty").mkdir()
    with server() as url:
        for corpus in ("c/", "c", "c/*/*.jsonl", "c/**/*.jsonl?token=abc"):
            assert scanned(url + corpus) == ([2, 3], "exact")
        assert scanned([f"{url}c/", f"{url}c/b é/0.jsonl", f"{url}c/a/0.jsonl?sig=1"]) == ([2, 3], "exact")
        assert scanned(f"simplecache::{url}c/") == ([2, 3], "exact")
        Path("c/a/loop").symlink_to(Path("c").resolve())
        with pytest.warns(mi.LumosWarning, match="loop of links"):
            assert scanned(f"{url}c/") == ([2, 3], "estimated")


def test_an_index_in_apaches_style():
    page = b"""<title>Index of /c</title><a href="?C=N;O=D">Name</a><a href="/">Parent</a><a href="#top">Top</a>
    <a href="a/"><img></a><a href="a/">a/</a><a href="/c/b">b</a><a href="../">..</a>"""
    with server({"/c/": page}) as url:
        assert scanned(f"{url}c/") == ([2, 3], "exact")
    with (
        server({"/c/": page + b'<a href="?page=2">Next</a>'}) as url,
        pytest.raises(mi.LumosError, match="several pages"),
    ):
        scanned(f"{url}c/")


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/c/b/", 404, "could not be listed .not found"),
        ("/c/b/", 403, "HTTP 403"),
        ("/c/b/", 503, "HTTP 503"),
        ("/c/b/", LOGIN, "login page"),
        ("/c/b/0.jsonl", 503, "HTTP 503"),
        ("/c/b/0.jsonl", LOGIN + b" " * 200, "web page"),
        ("/c/b/0.jsonl", b'{"error": "quota"}'.ljust(200), "no text in the field"),
        ("/c/b/0.jsonl", json_lines(["Nothing"]), "cut short"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_what_a_server_withholds_is_named_and_is_all_that_the_next_run_reads(path, answer, message):
    answers, fetched = {path: answer}, []
    with server(answers, fetched) as url:
        with pytest.warns(mi.LumosWarning, match=message):
            assert scanned(f"{url}c/*/*.jsonl", out="out") == ([2, 0], "estimated")
        answers.clear(), fetched.clear()
        assert scanned(f"{url}c/*/*.jsonl", out="out") == ([2, 3], "exact")
    assert [path for path in fetched if path.endswith(".jsonl")] == ["/c/b/0.jsonl"]


@pytest.mark.parametrize("field", ["id", "token"])
def test_urls_that_differ_in_their_query_are_two_shards_even_at_one_size_and_time(field):
    for name, text in (("x", "Lima is in Peru......"), ("y", "Reading is in England")):
        os.utime(write(name, [text, "More"]), (0, 0))
    with server() as url:
        for _ in range(2):
            assert scanned([f"{url}get?{field}={name}" for name in "xyx"], out="out") == ([1, 1], "exact")
    assert mi.load_run("out").to_frame("shards")["file"].tolist() == [f"{url}get (1)", f"{url}get (2)"]


def test_a_renewed_token_resumes_and_another_file_does_not():
    fetched = []
    with server(fetched=fetched) as url:
        for token in ("old", "new"):
            signed = f"{url.replace('//', f'//me:{token}@')}get?id=c/a/0.jsonl&X-Amz-Signature={token}&Expires={token}"
            assert scanned(signed, out="out") == ([2, 0], "exact")
        assert len(fetched) == 1
        assert scanned(f"{url}get?id=c/b/0.jsonl", out="out") == ([0, 3], "exact")


def test_a_shard_is_read_again_though_its_size_and_time_are_the_same():
    class Timeless(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)

    with serving(Timeless) as url:
        for text, expected in (("Lima is in Peru", 2), ("Lima is in Perv", 0)):
            os.utime(write("c/a/0.jsonl", [text] * 2), (0, 0))
            assert scanned(f"{url}c/a/0.jsonl", out="web")[0][0] == scanned("c/a", out="local")[0][0] == expected


def test_archives_with_one_inner_name():
    for name in "ab":
        with zipfile.ZipFile(f"{name}.zip", "w") as packed, tarfile.open(f"{name}.tar", "w") as tar:
            packed.write(f"c/{name}/0.jsonl", "in/data.jsonl"), tar.add(f"c/{name}/0.jsonl", "in/data.jsonl")
    with server() as url:
        for corpus in (
            ["zip://in/data.jsonl::a.zip", "zip://in/data.jsonl::b.zip", "zip://*/*.jsonl::./a.zip"],
            ["tar://in::a.tar", "tar://**::b.tar"],
            [f"zip://::simplecache::{url}{name}.zip" for name in "ab"],
        ):
            assert scanned(corpus) == ([2, 3], "exact")
    with pytest.raises(mi.LumosError):
        scanned("zip://in/data.jsonl::*.zip")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("saved.txt", LOGIN, "web page"),
        ("denied.txt", b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "web page"),
        ("array.txt", b'[{"text": "Lima, Peru"}, {"text": "Lima"}]', "one JSON array"),
        ("pointer.parquet", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("streams.txt.bz2", bz2.compress(b"One\n") + b"BZx" + random.Random(0).randbytes(600_000), "corrupt"),
        ("line.txt", b"word " * 100, "the limit"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_what_only_looks_like_a_shard(name, data, message, monkeypatch):
    monkeypatch.setattr(documents, "MOST_BYTES", 400)
    write(f"c/{name}", data)
    with pytest.warns(mi.LumosWarning, match=message):
        assert scanned("c") == ([2, 3], "estimated")


@pytest.mark.parametrize(("corpus", "repeats"), [(["line.txt"], 1000), (["line.txt", "c"], 70_000)])
def test_no_strata_are_cut_from_one_long_line(corpus, repeats):
    write("line.txt", b"Lima is in Peru. " * repeats)
    with pytest.warns(mi.LumosWarning, match="0 or 1"):
        run = mi.count_exposure(FACTS, corpus, share=1, workers=1, out="out")
    table = run.to_frame()
    assert set(table["stratum"]) == set(table["standing"]) == {"unknown"} and table["subject_mentions"][0] >= repeats
    with pytest.raises(mi.LumosError):
        mi.load_facts(FACTS, counts="out")
