"""Corpus files as they are distributed, whole and damaged; resuming; and scanning on several processes."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import aiohttp
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lumos_mi as mi
from lumos_mi.exposure import scan
from lumos_mi.exposure.documents import zstd
from tests.exposure.oracle import counts, facts_of, json_lines, naive_counts, serving, some_texts, write

TEXTS = some_texts(400)
DATA = json_lines(TEXTS)
EXPECTED = naive_counts(facts_of(), TEXTS)
HALVES = json_lines(TEXTS[:200]), json_lines(TEXTS[200:])


def parquet(texts, column="text"):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), column: texts}), buffer, row_group_size=150)
    return buffer.getvalue()


WHOLE = {
    "pile.jsonl.zst": zstd.compress(DATA),
    "dclm_processed.jsonl.zstd": b"".join(map(zstd.compress, HALVES)),
    "parallel.json.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(DATA),
    "dolma.json.gz": b"".join(map(gzip.compress, HALVES)),
    "unpacked.json.gz": DATA,
    "misnamed.jsonl": gzip.compress(DATA),
    "no-extension": DATA,
    "c.jsonl.bz2": bz2.compress(DATA),
    "c.jsonl.xz": lzma.compress(DATA),
    "windows [1].jsonl": codecs.BOM_UTF8 + DATA.replace(b"\n", b"\r\n\r\n").rstrip(),
    "lenient.jsonl": DATA.replace(b'"id": 7,', b'"id": NaN, "title": "\\ud83d",'),
    "deduplicated.parquet": parquet(TEXTS),
    "json.txt": DATA,
    "old-mac.txt": "\r".join(TEXTS).encode(),
    "lines.txt": "\n".join(TEXTS).encode(),
    "notepad.txt": "\r\n".join(TEXTS).encode("utf-16"),
    "lines.txt.gz": gzip.compress("\n\n".join(TEXTS).encode()),
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_format_gives_the_same_counts(name):
    run = mi.count_exposure(facts_of(), write(name, WHOLE[name]))
    assert counts(run) == EXPECTED and run.to_frame()["complete"].all()


def test_what_a_document_is():
    path = write("book.txt", b"Lima\nPeru\n\nLima\n\n\nPeru, Lima\n")
    found = {u: mi.count_exposure(facts_of(), path, text_unit=u) for u in ("line", "paragraph", "file")}
    assert [counts(run)[3][:3] for run in found.values()] == [[3, 2, 1], [3, 2, 2], [1, 1, 1]]
    assert found["paragraph"].to_frame("passages")["line"].tolist() == [1, 7]
    assert (
        counts(mi.count_exposure(facts_of(), write("c.parquet", parquet(TEXTS, "body")), text_field="body")) == EXPECTED
    )


def test_a_name_is_found_where_plain_text_wraps():
    path = write("book.txt", b"  It is in Kuwait \r\n  City, Kuwait.\r\n")
    assert counts(mi.count_exposure(facts_of(), path, text_unit="paragraph"))[0] == [1, 1, 1, 1]


def test_no_text_is_left_out_or_doubled_in_silence():
    write("data/parts/a.jsonl", DATA), write("data/README.md", b"Hello"), write("data/SHA256SUMS", b"0")
    for _ in range(2):
        run = mi.count_exposure(facts_of(), "data", share=1, out="data")
        assert counts(run) == EXPECTED and set(run.to_frame()["standing"]) == {"exact"}
    write("data/b.jsonl.part", ["Atlantis, Peru"])
    table = mi.count_exposure(facts_of(), "data", share=1, out="data").to_frame()
    assert set(table["standing"]) == {"estimated"} and "b.jsonl.part" in table["caveat"][0]
    write("data/parts/a.jsonl.gz", gzip.compress(DATA))
    with pytest.raises(mi.LumosError, match="would count twice"):
        mi.count_exposure(facts_of(), "data/parts")


def flipped(data):
    return data[:5000] + bytes([data[5000] ^ 0x55]) + data[5001:]


DAMAGED = {
    "cut.jsonl.zst": (zstd.compress(DATA)[:90000], "cut short"),
    "last-byte.jsonl.zst": (zstd.compress(DATA)[:-1], "cut short"),
    "cut.json.gz": (gzip.compress(DATA)[:90000], "cut short"),
    "no-trailer.json.gz": (gzip.compress(DATA)[:-4], "cut short"),
    "flipped.json.gz": (flipped(gzip.compress(DATA)), "corrupt"),
    "flipped.jsonl.zst": (
        flipped(zstd.compress(DATA, options={zstd.CompressionParameter.checksum_flag: 1})),
        "corrupt",
    ),
    "cut.jsonl": (DATA[:-20], "line 400 is not one whole JSON object"),
    "middle.jsonl": (HALVES[0] + b"oops\n[1]\n" + HALVES[1], "line 201 .* and 1 more"),
    "field.jsonl": (DATA.replace(b'"text"', b'"content"'), "no text in the field 'text' .it has id, content"),
    "cut.parquet": (parquet(TEXTS)[:-100], "could not be read"),
    "null.parquet": (parquet(["Lima", None]), "line 2 has no text"),
    "empty.jsonl": (b"", "no documents"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    "latin.txt": ("Łódź, Poland".encode("cp1250"), "not UTF-8"),
    "texts.zip": (b"PK\x03\x04....", "archive"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_shard_is_named_and_nothing_is_then_exact_or_unseen(name):
    data, message = DAMAGED[name]
    with pytest.warns(mi.LumosWarning, match=f"incomplete.*{name}: .*{message}"):
        run = mi.count_exposure(facts_of(), [write("good.jsonl", DATA), write(name, data)], share=1, workers=1)
    table = run.to_frame()
    assert not table["complete"].any() and set(table["standing"]) == {"estimated"}
    assert "unseen" not in set(table["stratum"]) and "incomplete" in run.findings[-1]
    assert "incomplete" in mi.load_facts(facts_of(), counts=run).source.caveat


def test_folders_globs_and_urls():
    write("data/documents/a/0.json.gz", gzip.compress(HALVES[0]))
    write("elsewhere/1.jsonl", HALVES[1])
    Path("data/documents/b").symlink_to(Path("elsewhere").resolve())
    Path("data/documents/again.json.gz").symlink_to(Path("data/documents/a/0.json.gz").resolve())
    for stray in ("attributes/x/0.json.gz", ".cache/0.jsonl", "._0.jsonl", "README.md"):
        write(f"data/{stray}", b"Lima, Peru")
    for _ in range(2):
        run = mi.count_exposure(facts_of(), "data", out="data/counts", workers=1)
        assert counts(run) == EXPECTED and "README.md" in run.notes[0]
    memory = fsspec.filesystem("memory")
    memory.pipe({"/corpus/0.jsonl.zst": zstd.compress(HALVES[0]), "/corpus/deep/1.parquet": parquet(TEXTS[200:])})
    with serving(SimpleHTTPRequestHandler) as url:
        secret = url.replace("//", "//me:hunter2@")
        for corpus in (
            ["data/**/*.json.gz", "elsewhere/*", "./elsewhere/1.jsonl"],
            "memory://corpus",
            [f"{secret}data/documents/a/0.json.gz", f"{url}elsewhere/1.jsonl?signature=hunter2"],
        ):
            run = mi.count_exposure(facts_of(), corpus, out="out", overwrite=True, workers=1)
            assert counts(run) == EXPECTED and run.to_frame()["complete"].all()
    assert not any(b"hunter2" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("corpus", "keywords", "message"),
    [
        ("absent.jsonl", {}, "no corpus at absent.jsonl"),
        (["c.jsonl", "*.zst"], {}, r"No file matches \*.zst"),
        ([], {}, "corpus is empty"),
        ("tokens.npy", {}, "token ids"),
        ("nosuch://bucket/x", {}, "Cannot list"),
        ("c.jsonl", {"text_field": "body"}, "No document was read.*'body'"),
        ("c.jsonl", {"sample": 10}, "sample must be above 0 and at most 1"),
        ("c.jsonl", {"bins": "10,1"}, "rising edges"),
    ],
)
def test_bad_requests(corpus, keywords, message):
    write("c.jsonl", DATA), write("tokens.npy", b"\0")
    with pytest.raises(mi.LumosError, match=message):
        mi.count_exposure(facts_of(), corpus, **keywords)


def test_a_scan_resumes_and_reads_again_only_what_changed(monkeypatch):
    for number in range(4):
        write(f"c/{number}.jsonl", TEXTS[number::4])
    read, real = [], scan.scan_shard

    def spy(job, shard):
        read.append(Path(shard.name).stem)
        if len(read) == 3:
            raise KeyboardInterrupt
        return real(job, shard)

    monkeypatch.setattr(scan, "scan_shard", spy)
    with pytest.raises(KeyboardInterrupt):
        mi.count_exposure(facts_of(), "c", out="out", workers=1)
    resumed = mi.count_exposure(facts_of(), "c", out="out", workers=1)
    assert counts(resumed) == EXPECTED and len(read) == 5
    write("c/0.jsonl", [*TEXTS[0::4], "Atlantis, Peru"])
    changed = mi.count_exposure(facts_of(), "c", out="out", workers=1)
    assert read[5:] == ["0"] and counts(changed)[4][2] == 1
    for part in Path("out/parts").rglob("*.gz"):
        part.write_bytes(part.read_bytes()[:30])
    assert (
        mi.count_exposure(facts_of(), "c", out="out", workers=1)
        .to_frame("passages")
        .equals(changed.to_frame("passages"))
    )
    folded = mi.count_exposure(facts_of(), "c", True, out="out", workers=1, overwrite=True)
    assert counts(folded)[1][0] > EXPECTED[1][0]


def test_a_download_may_outlast_aiohttps_limit_on_a_whole_request(monkeypatch):
    class Slow(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            for part in (source.read(100), source.read()):
                output.write(part)
                output.flush()
                time.sleep(1.2)

    write("slow.jsonl", DATA)
    monkeypatch.setattr("aiohttp.client.DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=1))
    fsspec.get_filesystem_class("http").clear_instance_cache()
    with serving(Slow) as url:
        run = mi.count_exposure(facts_of(), f"{url}slow.jsonl", workers=1)
    fsspec.get_filesystem_class("http").clear_instance_cache()
    assert counts(run) == EXPECTED and run.to_frame()["complete"].all()


class Gate(SimpleHTTPRequestHandler):
    """Serves the working folder, but holds every download until it is opened."""

    waiting, opened = threading.Semaphore(0), threading.Event()

    def do_GET(self):
        self.waiting.release()
        self.opened.wait(120)
        super().do_GET()


def test_local_processes_and_dask_agree_even_when_a_worker_is_killed():
    distributed = pytest.importorskip("distributed")
    files = [write(f"c/{number}.json.gz", gzip.compress(json_lines(TEXTS[number::8]))) for number in range(8)]
    local = mi.count_exposure(facts_of(), "c", workers=2)
    assert counts(local) == EXPECTED
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_port=0
        )
        address = stack.enter_context(cluster).scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1", "--no-nanny"]
        command += [
            "--nthreads",
            "1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--local-directory",
            "dask",
        ]
        workers = [stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.kill)
        cluster.wait_for_workers(2, timeout=120)
        run = mi.count_exposure(facts_of(), "c", scheduler=address)
        assert run.to_frame().equals(local.to_frame()) and run.to_frame("passages").equals(local.to_frame("passages"))

        def kill_one_once_both_are_reading():
            if Gate.waiting.acquire(timeout=120) and Gate.waiting.acquire(timeout=120):
                os.kill(workers[0].pid, signal.SIGKILL)
                time.sleep(0.2)
            Gate.opened.set()

        url = stack.enter_context(serving(Gate))
        threading.Thread(target=kill_one_once_both_are_reading, daemon=True).start()
        run = mi.count_exposure(facts_of(), [f"{url}{file}" for file in files], scheduler=address)
        assert [worker.poll() for worker in workers] == [-signal.SIGKILL, None]
        assert counts(run) == EXPECTED and run.to_frame()["complete"].all()
