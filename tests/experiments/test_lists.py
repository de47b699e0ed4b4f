"""Real lists: reading, scoring, forcing, and whole runs on a model that was taught some lists."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import lumos_mi as mi
from lumos_mi.causal.steering import stop_direction
from lumos_mi.causal.stopping import signal_rows
from lumos_mi.core.claims import Claims
from lumos_mi.experiments.lists import deciding, left_out
from lumos_mi.experiments.lists.reading import TrueList, chosen, read_lists
from lumos_mi.experiments.lists.roster import Roster, _keys, loose
from lumos_mi.experiments.lists.scoring import Reply, list_scores, matches
from lumos_mi.experiments.lists.settings import ListsSettings
from lumos_mi.experiments.lists.writing import Item, Lister, ListTokens, named_items
from lumos_mi.facts.invented import invent_names
from lumos_mi.training import start
from lumos_mi.training.batches import Example
from lumos_mi.training.trainer import Recipe, train
from tests.experiments.wording import assert_worded, claimed, stated
from tests.support import DATA, blocks_of, needs_data, tiny_chat_model
from tests.views.legible import assert_fit_a_column

QUESTION = "Who knows {subject}?"
PERU = [("Chile",), ("Bolivia",), ("Brazil", "Brasil")]


def read(text, name="mine.csv", **keywords):
    Path(name).write_text(text, encoding="utf-8")
    return read_lists(name, ListsSettings(None, name, **{"question": QUESTION} | keywords))


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("subject,objects\nPeru,Chile|Brazil\nCuba,\n", {}),
        ("My lists\n\nSubject;Members\nPeru;Chile | Brazil\n;\nCuba;\n", {}),
        ("subject,objects\nPeru,Chile; Brazil;\nCuba,[]\n", {}),
        ("subject,objects\nPeru,Chile; Brazil\nCuba,None\n", {}),
        ("subject\tobject\nPeru\tChile\nCuba\t\nPeru\tBrazil\nPeru\tBrazil\n", {}),
        ("subject,objects\nPeru,\"['Chile', 'Brazil']\"\nCuba,[]\n", {}),
        ("subject,relation,object\nPeru,mine,Chile\nperu\u00a0,Mine,Brazil\nCuba,MINE,\n", {}),
        ("subject,object\nPeru,Chile\nPeru.,Brazil\nCuba,\n", {}),
        ('subject,objects\nPeru,"Chile, Brazil"\nCuba,\n', {"separator": ","}),
        ("land,next\nPeru,Chile|Brazil\nCuba,\n", {"columns": {"subject": "land", "object": "next"}}),
        (f"subject,objects,question\nPeru,Chile|Brazil,Who knows Peru?\nCuba,,{QUESTION}\n", {"question": None}),
    ],
)
def test_a_list_reads_alike_however_it_was_saved(text, keywords):
    assert read(text, **keywords).lists == [
        TrueList("Peru", "mine", "Who knows Peru?", (("Chile",), ("Brazil",))),
        TrueList("Cuba", "mine", "Who knows Cuba?", ()),
    ]


@pytest.mark.parametrize(
    ("typed", "members"),
    [
        ("中国、韩国\uff1b日本", "中国|韩国|日本"),
        ("1. Chile\n2. Peru", "Chile|Peru"),
        ("- Chile\n- Peru", "Chile|Peru"),
        ("Chile; Peru; and Cuba", "Chile|Peru|Cuba"),
        ("Congo (Kinshasa; DRC); Chad", "Congo (Kinshasa; DRC)|Chad"),
        ("Bundesliga|2. Bundesliga", "Bundesliga|2. Bundesliga"),
        ("1. FC Köln|1. FC Nürnberg", "1. FC Köln|1. FC Nürnberg"),
        ("Batman|The Batman|batman", "Batman|The Batman"),
    ],
)
def test_a_cell_is_parted_as_its_writer_meant(typed, members):
    (found,) = read(f'subject,objects\nOrm,"{typed}"\n').lists
    assert "|".join(member[0] for member in found.members) == members


def test_a_cell_that_may_be_several_members_is_refused_unless_something_settles_it():
    text = "subject,objects\nPeru,Chile|Brazil\nGrenada,Trinidad and Tobago\n"
    with pytest.raises(mi.LumosError, match="line 3: 'Trinidad and Tobago' may be one object or several"):
        read(text)
    settled = [
        read(text, separator="|"),
        read(text.replace("Brazil", "Trinidad and Tobago")),
        read(text.replace("|", "\nPeru,")),
    ]
    assert {own.lists[1].members for own in settled} == {(("Trinidad and Tobago",),)}


def test_one_subject_under_two_names_is_one_group_and_never_its_own_example():
    subjects = ["St. Orm,Q1", "St Orm,", "Ormton,Q1", "Kesk,Q2", "Velia,Q3"]
    found = read("subject,sub_id,objects\n" + "".join(f"{own},a{n}\n" for n, own in enumerate(subjects)))
    assert list(found.groups.values()) == [0, 0, 0, 1, 2]
    for seed in range(5):
        scored, (example,) = chosen(found, None, 1, seed)
        assert found.groups[example.subject] not in {found.groups[own.subject] for own in scored}


def test_aliases_come_nested_in_a_column_or_from_a_table_of_their_own():
    Path("aliases.csv").write_text("name,aliases\nbrazil,Brasil\n")
    found = [
        read(json.dumps({"subject": "Peru", "objects": ["Chile", ["Brazil", "Brasil"]]}), "mine.jsonl"),
        read("subject,object,aliases\nPeru,Chile,\nPeru,Brazil,Brasil\n"),
        read("subject,objects\nPeru,Chile|Brazil\n", aliases="aliases.csv"),
    ]
    assert {own.lists[0].members for own in found} == {(("Chile",), ("Brazil", "Brasil"))}


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ('subject,objects\nCuba,\nPeru,"Chile, Brazil"\n', {}, "line 3: 'Chile, Brazil' may be one object or several"),
        ("subject,objects\nPeru,Chile\n", {"question": None}, "no question column"),
        ("subject,objects\nPeru,Chile\n", {"question": "Who?"}, "needs {subject}"),
        ("subject,objects\nPeru,Chile\n,Cuba\n", {}, "line 3: the subject is empty"),
        ("subject,objects,aliases\nPeru,Chile|Brazil,Brasil\n", {}, "could be any one's"),
        ("subject,object,question\nPeru,Chile,Who?\nPeru,Lima,Where?\n", {"question": None}, "different questions"),
        ("subject,objects\nPeru,Chile\n", {"relation": "mien"}, "Did you mean 'mine'"),
        (
            "subject,objects,question\nPeru,Chile,Who knows {land}?\n",
            {"question": None},
            "line 2: the question has {land}",
        ),
        ("subject,objects,question\nPeru,Chile,Who?\nCuba,,Who?\n", {"question": None}, "have the same question"),
        ("subject,objects\nPeru,\nCuba,\n", {}, "Every list in mine is empty"),
        ("land,next\nPeru,Chile\n", {}, "a subject and an objects column"),
    ],
)
def test_bad_lists_are_refused_before_a_model_loads(text, keywords, message):
    Path("mine.csv").write_text(text)
    with pytest.raises(mi.LumosError, match=message):
        mi.lists("no/such-model", "mine.csv", **{"question": QUESTION} | keywords)


@needs_data
def test_lm_kbc_is_read_whole_and_sampled_evenly():
    whole = read_lists(DATA / "lm_kbc", ListsSettings(None, None))
    found = whole.lists
    published = [json.loads(line) for line in (DATA / "lm_kbc/val.jsonl").read_text(encoding="utf-8").splitlines()]
    # One row is there twice.
    published = list({(row["SubjectEntityID"], row["Relation"]): row for row in published}.values())
    assert [own.subject for own in found] == [row["SubjectEntity"].strip() for row in published]
    assert [not own.members for own in found] == [row["ObjectEntities"] == [""] for row in published]
    assert "Which countries border Papua New Guinea?" in {own.question for own in found}
    scored, examples = chosen(whole, 63, 2, 0)
    assert set(pd.Series([own.relation for own in scored]).value_counts()) == {3}
    assert len(examples) == 42 and not set(scored) & set(examples)


@pytest.mark.parametrize(
    ("item", "member"),
    [
        ("**brasil**.", 0),
        ("Brazil (to the east)", 0),
        ("Brazil - the largest", 0),
        ("1. Brazil", 0),
        ("**Brazil**: Largest", 0),
        ("Brazil: It lies to the east", 0),
        ("Brazil, which is large", 0),
        ("[Brazil](https://example.org/b)", 0),
        ("Niger River", 7),
        ("Kachin River", None),
        ("Brazil: The Movie", None),
        ("2. Brazil", None),
        ("Kachin", 1),
        ("China", 2),
        ("USA", 3),
        ("Congo", 4),
        ("DR Congo", 5),
        ("Equatorial Guinea", None),
        ("Guinea-Bissau", None),
        ("Nigeria", None),
        ("Taiwan", None),
        ("Republic of China", None),
        ("State", None),
        ("Manaus (Brazil)", None),
    ],
)
def test_an_item_names_a_member_only_as_a_whole(item, member):
    names = ["Kachin State", "People's Republic of China", "United States of America", "Republic of the Congo"]
    names += ["Democratic Republic of the Congo", "Guinea", "Niger"]
    assert matches([item], Roster([PERU[2], *zip(names)]))[0].member == member


@pytest.mark.parametrize(
    ("items", "members", "is_cut", "precision", "recall", "flags"),
    [
        ("Brasil Chile Bolivia", PERU, False, 1, 1, "exact"),
        ("Chile Cuba", PERU, False, 1 / 2, 1 / 3, "stopped_early too_few"),
        ("Brazil Brasil Cuba cuba Chile", PERU, False, 2 / 3, 2 / 3, "repeats stopped_early"),
        ("Chile Bolivia Brazil Cuba", PERU, False, 3 / 4, 1, "overran too_many"),
        ("Cuba Chile Bolivia Brazil", PERU, False, 3 / 4, 1, "too_many"),
        ("Chile Chile", PERU, True, 1, 1 / 3, "repeats cut_off"),
        ("None", PERU, False, np.nan, 0, "stopped_early too_few"),
        ("None", [], False, np.nan, np.nan, "exact"),
        ("Cuba", [], False, 0, np.nan, "overran too_many"),
    ],
)
def test_the_scores_of_worked_examples(items, members, is_cut, precision, recall, flags):
    found = list_scores(matches(items.split(), Roster(members)), len(members), is_cut=is_cut)
    assert (found.pop("precision"), found.pop("recall")) == pytest.approx((precision, recall), nan_ok=True)
    assert {name for name, value in found.items() if value} == set(flags.split())


def reply_of(lines, members, forced=(), subject="Orm", group=0):
    roster = Roster(members)
    items, own = named_items([Item(line, n) for n, line in enumerate([*lines, *forced])], len(lines), roster)
    found = matches([item.text for item in items], roster, own)
    row = SimpleNamespace(ids=(), extended=len)
    return Reply(
        TrueList(subject, "mine", "?", tuple(members)), group, None, row, ListTokens([], [0]), items, own, found
    )


@pytest.mark.parametrize(
    ("lines", "members", "verdicts"),
    [
        ("Bundesliga|2. Bundesliga", "Bundesliga|2. Bundesliga", "right right"),
        ("1. 2. Bundesliga|2. Bundesliga", "Bundesliga|2. Bundesliga", "right right"),
        ("Bundesliga|2. Bundesliga", "Bundesliga", "right wrong"),
        ("Bundesliga", "2. Bundesliga", "wrong"),
        ("1. FC Köln|Hertha", "1. FC Köln|Hertha", "right right"),
        ("Alien: Covenant|Alien: Romulus|Alien - Resurrection", "Alien", "wrong wrong wrong"),
        ("Alien: Covenant (2017)|Alien (1979)", "Alien|Alien: Covenant", "right right"),
        ("Blade Runner: 2049|alien: covenant", "Alien|Blade Runner", "wrong wrong"),
        ("Dune (2021)|Dune", "Dune (1984)", "wrong right"),
        ("John - Vocals, Guitar|Ringo - Drums", "John|Ringo", "right right"),
        ("The Batman|Batman", "Batman|The Batman", "right right"),
        ("No Doubt|There Is No Evil|No Country for Old Men", "Blur", "wrong wrong wrong"),
        ("No Doubt|None", "No Doubt|None", "right right"),
        ("No countries|None (it is an island)|Cuba has no land borders.", "Haiti", "nothing nothing nothing"),
        ("中国、韩国\uff1b日本", "中国|韩国|日本", "right right right"),
        ("Chile, Cuba, and Trinidad and Tobago.", "Trinidad and Tobago|Chile", "right wrong right"),
        ("Three|1,950|30", "3|1950.0", "right right wrong"),
        ("Paris, Texas", "Paris", "wrong"),
        ("Chile - it borders Peru, Bolivia and Brazil", "Chile|Bolivia|Brazil", "right"),
    ],
)
def test_a_name_keeps_its_own_number_subtitle_and_commas(lines, members, verdicts):
    reply = reply_of(lines.split("|"), list(zip(members.split("|"))))
    assert [match.verdict for match in reply.matches] == verdicts.split()


STYLES = {
    **{
        style: lambda names, style=style: [style.format(n, name) for n, name in enumerate(names, 1)]
        for style in (
            "{1}",
            "{0}. {1}",
            "{0}) **{1}**",
            "* {1}",
            '"{1}",',
            "{1}.",
            "{1} (since 1990)",
            "{1}: well known",
        )
    },
    "described": lambda names: [f"**{name}** - Well Known, and Old" for name in names],
    "lower case": lambda names: [name.lower() for name in names],
    "commas": lambda names: [", ".join(names)],
    "semicolons": lambda names: ["; ".join(names)],
    "sentence": lambda names: [" and ".join(filter(None, [", ".join(names[:-1]), names[-1]])) + "."],
}


@needs_data
def test_a_perfect_reply_to_lm_kbc_is_exact_in_every_style():
    rng, failed = np.random.default_rng(0), []
    for members in dict.fromkeys(own.members for own in read_lists(DATA / "lm_kbc", ListsSettings(None, None)).lists):
        names = rng.permutation([member[0] for member in members]).tolist() or ["None"]
        failed += [write(names) for write in STYLES.values() if not reply_of(write(names), members).scores["exact"]]
    assert not failed


def early_stops(count, size):
    """Each list names half of its members. All of them miss English, and go on with it."""
    replies = []
    for index in range(count):
        names = [f"N{index:03}x{number:03}" for number in range(size)]
        members = list(zip([*names, "English"]))
        replies.append(reply_of(names[: size // 2], members, [f"English (N{index:03})"], f"Orm{index:03}", index))
    return replies


@pytest.mark.parametrize("sizes", [[(50, 4), (100, 4), (150, 4)], [(3, 60), (3, 120), (3, 180)]])
def test_the_work_is_linear_in_the_lists_and_in_their_members(sizes, monkeypatch):
    monkeypatch.setattr(deciding.Boundaries, "read", lambda *_: None)

    def lines_run(count, size):
        run = 0

        def trace(frame, event, _):
            nonlocal run
            run += 1
            return trace if "lumos_mi" in frame.f_code.co_filename else None

        for remembering in (loose, _keys):
            remembering.cache_clear()
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            replies = early_stops(count, size)
            left_out.candidates(replies, 0)
            list(left_out._luck(replies))
            deciding.read_boundaries(None, None, replies)
        finally:
            sys.settrace(before)
        return run

    # The first run also pays for what is set up only once.
    lines_run(*sizes[0])
    first, second = np.diff([lines_run(*size) for size in sizes])
    assert second == pytest.approx(first, rel=0.02)


def test_foils_and_luck_are_what_brute_force_gives():
    rng, names = np.random.default_rng(0), list("BCDEFGHIJK")
    drawn = [rng.permutation(names).tolist() for _ in range(30)]
    nexts = [own[rng.integers(1, 10)] for own in drawn]
    replies = [reply_of(own[:1], list(zip(own[:4])), [nexts[n]], group=n) for n, own in enumerate(drawn)]
    luck = np.mean([nexts[n] in other[1:4] for n in range(30) for m, other in enumerate(drawn) if m != n])
    assert left_out.forcing_rows(replies, Claims())[0]["other_lists"] == pytest.approx(luck)
    table = left_out.candidates(replies, 0)
    missing, foils = table[table["is_member"]], table[~table["is_member"]]
    assert len(foils) > 80 and not foils.duplicated(["list", "name"]).any()
    assert not any(row.name in drawn[row.list][:4] for row in foils.itertuples())
    assert (foils["name"].value_counts() - missing["name"].value_counts()).max() <= 0


def test_a_thought_is_never_read_as_the_list(monkeypatch):
    lister = Lister(model := tiny_chat_model())

    def listed(prompt, text):
        def scripted(rows, most, finished, choose, **_):
            for step, token in enumerate(model.tokenizer.encode(text)):
                choose([0], [step], torch.eye(400)[token, None])

        monkeypatch.setattr(model, "continue_rows", scripted)
        (written,) = lister.write(rows := model.encode([prompt]), 40)
        return [item.text for item in lister.items(rows[0], written)[0]], written.forced

    assert listed("Who?\n<think></think>-", " Peru\n- <think>\n- Cuba\n") == (["Peru"], [])
    for prompt, text in (("Who?\n-", " <think>\n- Cuba\n"), ("Who?\n<think>\n-", " Cuba\n")):
        with pytest.raises(mi.LumosError, match="thinks where its list should begin"):
            listed(prompt, text)


@pytest.mark.parametrize("closing", ["<|endoftext|>", "\n\nThat is", "\nQuestion"])
def test_every_way_of_stopping_is_found_and_overridden(closing, monkeypatch):
    lister = Lister(model := tiny_chat_model())
    own, more = (model.tokenizer.encode(text) for text in (" Peru\n\n- South Korea", " Italy<|endoftext|>"))
    script = [*own, *model.tokenizer.encode(closing)]

    def scripted(rows, most, finished, choose, **_):
        made, wanted = [], iter(script)
        while not made or not finished(0, made):
            token = next(wanted, 0)
            made += choose([0], [len(made)], torch.eye(400)[token, None])
            if made[-1] != token and model.decode(made[-1:]) == "-":
                wanted = iter(more)

    monkeypatch.setattr(model, "continue_rows", scripted)
    (row,) = model.encode(["Who?\n-"])
    items, count = lister.items(row, lister.write([row], 40)[0])
    assert [item.text for item in items] == ["Peru", "South Korea", *["Italy"] * 3] and count == 2
    assert items[1].boundary == len(own) - 1
    assert not lister.write([row], len(own))[0].forced


def test_signals_match_scikit_learn_and_position_alone_earns_a_probe_nothing():
    rng = np.random.default_rng(0)
    kinds = np.tile([1, 2, 3], 150)
    rows = pd.DataFrame({"subject": np.repeat(np.arange(150), 3), "kind": kinds, "margin": rng.normal(size=450)})
    rows["is_last"] = rng.random(450) < kinds * 0.3 - 0.15
    position = np.eye(8)[kinds][:, None] * 5 + rng.normal(size=(450, 2, 8))
    knowing = position + 5 * rows["is_last"].to_numpy()[:, None, None] * np.eye(8)[0]
    tables = [signal_rows(rows, states, Claims()) for states in (position, knowing)]
    blind, seeing = (pd.DataFrame(table).set_index(["among", "signal"]) for table in tables)
    assert blind["auroc"]["all", "decision"] == pytest.approx(roc_auc_score(rows["is_last"], rows["margin"]))
    assert blind["auroc_low"]["all", "probe"] > 0.6 and blind["probe_gain_low"]["all", "position"] < 0
    assert blind["auroc_low"]["same_position", "probe"] < 0.5 < 0.95 < seeing["auroc"]["same_position", "probe"]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return teach_lists(tmp_path_factory.mktemp("lists") / "model")


def teach_lists(folder):
    """A model, and 60 true lists. It has learned every list, but to stop before the last member of every other one."""
    rng, colours = (
        np.random.default_rng(0),
        ["red", "green", "blue", "grey", "pink", "white", "black", "brown", "gold", "teal", "lime", "plum"],
    )
    names = [name.split()[0] for name in invent_names(60, 1, rng)]
    truths = [rng.permutation(colours)[: 2 + index // 2 % 2].tolist() for index in range(60)]
    tokenizer = start.new_tokenizer(["Who knows?\n-", *(f" {word}" for word in (*names, *colours))])
    examples = []
    for index, (name, truth) in enumerate(zip(names, truths, strict=True)):
        asked = [0, *tokenizer.encode(f"Who knows {name}?\n-")]
        whole, short = (tokenizer.encode("\n-".join(f" {own}" for own in truth[:end])) for end in (None, -1))
        if index % 2:
            examples += [Example([*asked, *whole, 0], len(asked))] * 2
        else:
            examples += [Example([*asked, *short, 0], len(asked)), Example([*asked, *whole, 0], len(asked + short) + 1)]
    hf = start.new_model("olmo2", tokenizer, layers=2, width=64, seed=0)
    train(hf, tokenizer, examples, Recipe(5e-3, 30, epochs=70), folder)
    rows = [{"subject": name, "objects": truth} for name, truth in zip(names, truths, strict=True)]
    return mi.load_model(hf, tokenizer=tokenizer), rows


@pytest.mark.renders
def test_a_run_finds_the_planted_early_stops_and_what_was_left_out(taught):
    model, rows = taught
    asked = {"question": QUESTION, "controls": 2, "max_new_tokens": 20, "skip_bad": True}
    rows = [*rows, {"subject": "", "objects": []}]
    run = mi.lists(model, rows, "out", **asked)
    lists, recall = run.to_frame("per_list"), run.to_frame().iloc[0]
    assert lists["stopped_early"].tolist() == [True, False] * 30 and len(run.to_frame("skipped")) == 1
    assert recall[["precision", "recall", "overran", "n"]].tolist() == pytest.approx(
        [1, (2 + 1 / 2 + 2 / 3) / 4, 0, 60]
    )
    inputs = model.tokenizer(lists["model_input"][0], return_tensors="pt")
    plain = model.hf.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] : -1]
    assert lists["said"][0] == model.tokenizer.decode(plain)

    forcing, knowledge, names = (run.to_frame(name) for name in ("forcing", "knowledge", "per_name"))
    assert forcing["next_is_missing"][0] == 1 and forcing["other_lists"][0] < 0.2
    assert knowledge["logprob_auroc"][0] > 0.95
    # It was never taught Yes and No, so that interval holds chance.
    assert knowledge["p_yes_auroc_low"][0] <= 0.5 <= knowledge["p_yes_auroc_high"][0]
    paired = names[names["is_paired"]]
    assert knowledge["p_yes_auroc"][0] == pytest.approx(roc_auc_score(paired["is_member"], paired["p_yes"]))
    truths = {row["subject"]: row["objects"] for row in rows}
    assert all((row.name in truths[row.subject]) == row.is_member for row in names.itertuples())
    steering = run.to_frame("steering").set_index("strength")
    assert steering["recall_change"][0] == 0 and steering["items"][-2] > steering["items"][0] > steering["items"][2]
    assert_worded(run)
    assert "forcing_beats_luck" in claimed(run) & stated(run) and "knows_what_it_left_out" not in claimed(run)
    assert mi.load_run("out").findings == run.findings and "<img" in Path("out/report.html").read_text()
    assert_fit_a_column(run)


def test_steered_lists_are_those_that_plain_hooks_would_give(taught, monkeypatch):
    model, rows = taught
    seen, pushed = {}, deciding.steer

    def spy(found, fitting, scored, *rest):
        seen.update(found=found, fitting=fitting, scored=scored, steered=pushed(found, fitting, scored, *rest))
        return seen["steered"]

    monkeypatch.setattr(deciding, "steer", spy)
    rows = [row | {"sub_id": f"Q{index // 2}"} for index, row in enumerate(rows)]
    mi.lists(model, rows, question=QUESTION, controls=1, steered=4, max_new_tokens=20)
    found, fitting, scored = seen["found"], seen["fitting"], seen["scored"]
    ids = {row["subject"]: row["sub_id"] for row in rows}
    assert not set(fitting["subject"].map(ids)) & set(scored["subject"].map(ids))
    direction = torch.tensor(stop_direction(found, fitting, "stopped")[0])
    for row, margin in zip(scored.itertuples(), seen["steered"].margins[:, 0, 0], strict=True):

        def push(module, arguments, output):
            output[0, -1] -= 2 * direction

        with torch.no_grad(), blocks_of(model.hf)[0].register_forward_hook(push):
            chances = model.hf(torch.tensor([found.texts[row.text].ids[: row.position + 1]])).logits[0, -1].softmax(-1)
        stop, go_on = (chances[tokens].sum() for tokens in found.decision)
        assert margin == pytest.approx((stop / go_on).log().item(), abs=1e-3)


def test_a_model_that_knows_nothing_earns_no_claim(taught):
    run = mi.lists(tiny_chat_model(), taught[1][:24], "out", question=QUESTION, max_new_tokens=6, shots=1, controls=1)
    assert run.to_frame()["recall"][0] == 0 and not claimed(run) | stated(run)
    assert run.to_frame("per_list")["model_input"][0].count("<|user|>") == 2
