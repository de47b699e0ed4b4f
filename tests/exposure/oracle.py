"""Counting with regular expressions, one fact and one document at a time; and small corpora to count in."""

import json
import re
import threading
import unicodedata
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np

import lumos_mi as mi

COLUMNS = ["subject_docs", "object_docs", "joint_docs", "joint_window"]
PAIRS = [("Kuwait City", "Kuwait"), ("Reading", "England"), ("Łódź", "Poland"), ("Lima", "Peru"), ("Atlantis", "Peru")]


def facts_of(pairs=PAIRS):
    return mi.load_facts([mi.Fact(s, "in", o, templates=("{subject} is in {object}",)) for s, o in pairs])


def spans(text, names, ignore_case):
    word = r"[\w\u0300-\u036f]"
    patterns = [r"\s+".join(map(re.escape, unicodedata.normalize("NFC", name).split())) for name in names]
    return [
        match.span(1)
        for pattern in patterns
        for match in re.finditer(rf"(?=({pattern})(?!{word}))(?<!{word})", text, re.IGNORECASE * ignore_case)
    ]


def naive_counts(facts, texts, *, window=400, ignore_case=False):
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    table = np.zeros((len(facts), 4), dtype=int)
    for row, fact in zip(table, facts, strict=True):
        for text in texts:
            subjects = spans(text, (fact.subject, *fact.subject_aliases), ignore_case)
            objects = spans(text, (fact.object, *fact.aliases), ignore_case)
            row[:2] += bool(subjects), bool(objects)
            objects = [(c, d) for c, d in objects if not any(a <= c and d <= b for a, b in subjects)]
            subjects = [(a, b) for a, b in subjects if not any(c <= a and b <= d for c, d in objects)]
            gaps = [max(c - b, a - d) for a, b in subjects for c, d in objects]
            row[2:] += bool(gaps), any(gap <= window for gap in gaps)
    return table.tolist()


def counts(run):
    return run.to_frame()[COLUMNS].to_numpy().tolist()


def some_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    words = [*sorted({name for pair in PAIRS[:4] for name in pair}), "reading", "Limassol"]
    return [
        " ".join(rng.choice(words) if rng.random() < 0.03 else f"w{rng.integers(10**6)}" for _ in range(120))
        for _ in range(count)
    ]


def json_lines(texts):
    return "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts)).encode()


def write(name, data):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json_lines(data))
    return path


@contextmanager
def serving(handler):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
