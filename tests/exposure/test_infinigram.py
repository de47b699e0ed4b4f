"""The infini-gram client, against a loopback server that follows the service's documented behaviour."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

import lumos_mi as mi
from lumos_mi.exposure import infinigram
from lumos_mi.exposure.infinigram import choose_index
from tests.exposure.oracle import facts_of, serving

PILE = "v4_piletrain_llama"
DOCUMENTS = [
    "Lima is in Peru and Lima is big",
    "Lima " + "far " * 150 + "Peru",
    "Kuwait City is hot",
    "Rock AND Roll OR Not came from Memphis",
    "Rock came from Memphis with Roll",
    "Oslo is in Norge and New York City is in America",
]


class Service(BaseHTTPRequestHandler):
    """Words are tokens. `script` holds replies to send first, and `sizes` fakes a word's count in each shard."""

    @classmethod
    def reset(cls):
        cls.requests, cls.script, cls.sizes, cls.words = [], [], {}, {}
        cls.documents = [cls.ids(text) for text in DOCUMENTS]

    @classmethod
    def ids(cls, text):
        return [cls.words.setdefault(word, len(cls.words)) for word in text.split()]

    def places(self, document, terms):
        return [
            start for term in terms for start in range(len(document)) if document[start : start + len(term)] == term
        ]

    def answer(self, request):
        if request["index"] not in (PILE, "v4_olmo-mix-1124_llama") or ("query" in request) == ("query_ids" in request):
            return 400, {"error": "[Flask] Invalid index or query"}
        query = request.get("query_ids")
        if query is None:
            if len(request["query"]) > 1000:
                return 200, {"error": "Please limit your input to <= 1000 characters!"}
            query = [[self.ids(term) for term in part.split(" OR ")] for part in request["query"].split(" AND ")]
            query = query[0][0] if len(query) == len(query[0]) == 1 else query
        is_cnf = isinstance(query[0], list)
        options = set(request) - {"index", "query_type", "query", "query_ids"}
        if options - ({"max_clause_freq", "max_diff_tokens"} if is_cnf else set()):
            return 500, {"error": "[Flask] Internal server error"}
        if request["query_type"] == "find" and not is_cnf:
            count = sum(len(self.places(document, [query])) for document in self.documents)
            sizes = next((own for word, own in self.sizes.items() if self.ids(word) == query), [count, 0, 0, 0])
            return 200, {"cnt": sum(sizes), "segment_by_shard": [[9, 9 + n] for n in sizes], "token_ids": query}
        if max(map(len, query)) > 4 or not 1 <= request["max_clause_freq"] <= 500_000:
            return 200, {"error": "Please enter at most 4 terms in each disjunctive clause!"}
        rarer, other = sorted(query, key=lambda terms: sum(len(self.places(d, terms)) for d in self.documents))
        count = sum(
            any(abs(a - b) <= request["max_diff_tokens"] for b in self.places(document, other))
            for document in self.documents
            for a in self.places(document, rarer)
        )
        return 200, {"count": count, "approx": False, "token_ids": query}

    def do_POST(self):
        self.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, reply = (self.script and self.script.pop(0)) or self.answer(self.requests[-1])
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())


@pytest.fixture
def ask(monkeypatch):
    Service.reset()
    waits = []
    monkeypatch.setattr(infinigram, "sleep", waits.append)
    with serving(Service) as url:

        def ask(facts, **keywords):
            facts = facts_of(facts) if isinstance(facts[0], tuple) else facts
            return mi.query_infinigram(facts, **{"model": "pythia-70m"} | keywords, url=url, cache="cache.sqlite")

        ask.waits = waits
        yield ask


def results(run):
    return run.to_frame().fillna({"count": -1})[["count", "standing"]].to_numpy().tolist()


def test_counts_operators_aliases_and_names_that_overlap(ask):
    facts = [
        *facts_of(
            [("Lima", "Peru"), ("Rock AND Roll OR Not", "Memphis"), ("Kuwait City", "Kuwait"), ("Memphis", "Oslo")]
        ),
        mi.Fact("Atlantis", "in", "Peru"),
        mi.Fact("Oslo", "in", "Norway", aliases=("Norge",)),
        mi.Fact("New York City", "in", "America", subject_aliases=("New York",)),
    ]
    with pytest.warns(mi.LumosWarning, match="1 of 7 facts have no count"):
        run = ask(facts, out="out")
        joined = mi.load_facts(facts, counts="out")
    assert results(run) == [[1, "exact"], [1, "exact"], [-1, "unknown"], *[[0, "exact"]] * 2, *[[1, "exact"]] * 2]
    assert run.to_frame()["subject_mentions"].tolist() == [3, 1, 1, 2, 0, 1, 1]
    assert not any(op in request.get("query", "") for request in Service.requests for op in (" AND ", " OR "))
    assert "unseen" not in {fact.stratum for fact in joined} and joined[2].stratum == "unknown"
    assert (joined.source.corpus, joined.source.standing) == (f"infini-gram's {PILE}", "exact")
    assert results(ask([("Lima", "Peru")], window=1000)) == [[2, "exact"]]


@pytest.mark.parametrize("sizes", [[70_000] * 4, [130_000, 0, 0, 0]])
def test_a_zero_that_may_be_subsampled_is_unknown_though_the_service_does_not_say_so(ask, sizes):
    Service.sizes["Peru"] = sizes
    assert results(ask([("Lima", "Peru"), ("Oslo", "Peru")])) == [[1, "estimated"], [-1, "unknown"]]


def test_an_approximate_zero_and_too_many_aliases(ask):
    Service.script += [None, None, (200, {"count": 0, "approx": True})]
    many = mi.Fact("Memphis", "in", "Rock", aliases=("Roll", "came", "from", "with"))
    assert results(ask([mi.Fact("Lima", "in", "Peru"), many])) == [[-1, "unknown"], [2, "estimated"]]


def test_it_backs_off_and_then_resumes_from_its_cache(ask):
    pairs = [("Lima", "Peru"), ("Oslo", "Norge")]
    Service.script += [(429, "slow"), (403, "Forbidden"), (502, "<html>"), (200, "<html>"), None, None, None]
    Service.script += [(503, "down")] * 8
    with pytest.raises(mi.LumosError, match=r"HTTP 503.*run the same command again"):
        ask(pairs)
    assert ask.waits[:4] == [7, 2, 4, 8]
    Service.requests.clear()
    assert results(ask(pairs)) == results(ask(pairs)) == [[1, "exact"]] * 2
    assert [request.get("query") for request in Service.requests] == ["Oslo", "Norge", None]


@pytest.mark.parametrize("script", [[(200, {"error": "Busy"})], [(500, {"error": "Busy"})] * 8])
def test_a_refused_query_is_unknown_and_is_asked_again(ask, script):
    pairs = [("Lima", "Peru"), ("Oslo", "Norge")]
    Service.script += script
    with pytest.warns(mi.LumosWarning, match="1 of 2 facts have no count.*Busy"):
        run = ask(pairs)
    assert results(run) == [[-1, "unknown"], [1, "exact"]] and run.to_frame()["complete"].tolist() == [False, True]
    assert results(ask(pairs)) == [[1, "exact"]] * 2


def test_a_wrong_index_fails_at_once_and_the_closest_is_a_proxy(ask):
    with pytest.raises(mi.LumosError, match=r"index v4_typo .HTTP 400"):
        ask([("Lima", "Peru")], index="v4_typo")
    assert len(Service.requests) == 1
    run = ask([("Lima", "Peru"), ("Memphis", "Oslo")], model="olmo2-7b")
    assert results(run) == [[1, "proxy"], [0, "proxy"]] and "only the closest" in run.findings[-1]


@pytest.mark.parametrize(
    ("index", "model", "expected", "is_own"),
    [
        ("auto", "EleutherAI/pythia-1b", PILE, True),
        ("auto", "pythia-1b-deduped", PILE, False),
        ("auto", "olmo2-13b-instruct", "v4_olmo-2-1124-13b-instruct_llama", True),
        ("auto", "olmo2-13b", "v4_olmo-mix-1124_llama", False),
        ("auto", "olmo2-7b-instruct", "v4_olmo-mix-1124_llama", False),
        (PILE, "olmo2-1b", PILE, False),
        (PILE, None, PILE, False),
    ],
)
def test_choosing_the_index(index, model, expected, is_own):
    chosen, shortfall = choose_index(index, model)
    assert (chosen, not shortfall) == (expected, is_own)
    with pytest.raises(mi.LumosError, match="No index is known to fit gpt2"):
        choose_index("auto", "gpt2")
