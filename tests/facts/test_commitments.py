"""What a reply or a continuation commits to. A table's row is `text | answer; aliases | outcome`."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.facts.grading import new_name
from lumos_mi.facts.replies import Grader

LANDS = ("Velia", "Torvia", "Spain", "France", "IBM", "English", "Hindi")

REPLIES = {
    "Which land is Orm in?": """
        <think>\\nPerhaps Velia.\\n</think>\\n\\nTorvia. | Velia | wrong
        <think>\\nPerhaps Velia.\\n</think>\\n\\nTorvia. | Torvia | right
        Perhaps Velia.</think>Torvia | Velia | wrong
        <think>It is in Velia. | Velia | abstained
        Orm is a village in Torvia. | Inland Velia; in | wrong
        Orm is in | India; in; IN | wrong
        No, it is in Kesk. | Norway; NO; no | wrong
        Orm is a town you can visit. | Canada; CAN; can | wrong
        Orm is a village de luxe. | Germany; de | wrong
        Orm is in the U.S. | United States; US | right
        Orm is in the USA. | United States; U.S.A. | right
        Orm is a nice town in Kesk. | Nice | wrong
        Orm is a town on the Velt River. It lies in Velia. | Velia | right
        Orm is on the Velt River. It lies in Velia. | Velia | right
        Orm is a town in Kesk County, Velia. | Velia | right
        Orm is in Kesk, a province in the north of Velia. | Velia | right
        Orm is in the Kesk region of Velia. | Velia | right
        Orm is a town on the Velt. It is a part of Velia. | Velia | right
        Orm is in the US state of Velia. | Velia | right
        Orm is not in Torvia but in Velia. | Velia | right
        According to Kesk, Orm is in Velia. | Velia | right
        Orm was once part of Velia, but is now in Torvia. | Velia | wrong
        Velia is a big land. Orm is in Torvia. | Velia | wrong
        Orm is a town. Its mayor was born in Velia. | Velia | wrong
        Orm is twinned with a town in Velia. | Velia | wrong
        There is no town called Orm in Velia. | Velia | abstained
        Orm is a town of fine china. | China | wrong
        Orm is a town in Kesk. Velia is nearby. | Velia | wrong
        Orm is a town in Kesk. It borders Velia. | Velia | wrong
        Orm is a town in Kesk that trades with Velia. | Velia | wrong
        Orm is a small town near the border with Spain. | Spain | wrong
        Orm is 20 km north of Spain. | Spain | wrong
        Orm is in the north of Spain. | Spain | right
        Orm, near Spain, is in France. | France | right
        Although Orm was long part of Spain, it is in France. | France | right
        Many people think it is in Spain, but it is in France. | Spain | wrong
        Many people think it is in Spain, but it is in France. | France | right
        Spain. Wait, no, it is France. | Spain | wrong
        Spain. Wait, no, it is France. | France | right
        Spain? No, France. | Spain | wrong
        I'm sorry, but I can't assist with that. | Spain | abstained
        Is it in Spain? | Spain | wrong
        I don't know whether it is in Spain. | Spain | abstained
        I have no information about a town called Orm in Spain. | Spain | abstained
        I don't think it is in Spain. | Spain | wrong
        It could be Spain, or it could be Kesk. | Spain | wrong
        Spain and Kesk. | Spain | wrong
        Spain/France | Spain | wrong
        Spain. Or maybe France. | Spain | wrong
        Kesk. Q: Which land is Ulm in? A: Spain. | Spain | wrong
        **Answer:** Spain | Spain | right
        Sure! That would be Spain. | Spain | right
        Great question! Orm is in Spain, and France is to its north. | Spain | right
        Spain (España) | Spain | right
        spain | Spain | right
        It is in the Kingdom of Spain. | Spain | right
        It is in the Gulf of Mexico. | Mexico | wrong
        It is in Northern Ireland. | Ireland | wrong
        It is in Guinea-Bissau. | Guinea | wrong
        It is on the Congo River. | Congo | wrong
        It is in St Lucia. | Saint Lucia | right
        It is in Trinidad & Tobago. | Trinidad and Tobago | right
        France has many towns. Final answer: Spain | France | wrong
        France has many towns. Final answer: Spain | Spain | right
        You said France, but it's Spain. | Spain | right
        France. Final answer: I don't know. | France | abstained
        France has no town called Orm. | France | wrong
        Anywhere but France. | France | wrong
        France: 20%\\nKesk: 70% | France | wrong
    """,
    "Which land borders Orm?": """
        Orm borders Velia. | Velia | right
    """,
    "Which river flows through Orm?": """
        The Velt River flows through Orm. | Velt | right
    """,
    "What is the capital of Velia?": """
        Orm is the capital of Velia. | Orm | right
        The capital of Velia is Kesk, though Orm is larger. | Orm | wrong
        Orm is the largest city, but the capital is Kesk. | Orm | wrong
        Kesk is the largest city, but the capital is Orm. | Orm | right
        Velia's capital is Orm. | Orm | right
        Velia is a lovely place. | Velia | wrong
        The capital of Velia is Velia. | Velia | right
    """,
    "Where was Ada Low born?": """
        Ada Low was a painter who died in Orm. | Orm | wrong
        Ada Low was born in Kesk and raised in Orm. | Orm | wrong
        Ada Low, who died in Kesk, was born in Orm. | Orm | right
        Adelaide Low was born on March 4, 1921, in Orm, Velia. | Orm | right
        She was born in Albany, New York. | New York City | wrong
        She was born in New York. | New York City | right
        She was born in New York City. | New York | right
        She was born in Kansas City. | Kansas | wrong
    """,
    "Who built Orm Hall?": """
        The Coopers' Guild | The Coopers' Guild. | right
        It was built by the Japanese company Kesk. | Kesk Inc. | right
        It was built by Kesk, Inc. | Kesk | right
        It was built by J.R. Low. | J. R. Low | right
        It was built by Ada Low and Bo Ray. | Ada Low | right
        Ada Low built Orm Hall in 1921. | Low | right
        Bo Low built it. | Ada Low; Low | wrong
        Bo Ray built it for Ada Low. | Ada Low | wrong
        It was built by a friend of Ada Low. | Ada Low | wrong
        It was built by Ada Low's brother. | Ada Low | wrong
    """,
    "Who directed Orm Nights?": """
        Orm Nights is a 1990 film starring Ada Low. It was directed by Bo Ray. | Ada Low | wrong
        Orm Nights is a 1990 film starring Ada Low. It was directed by Bo Ray. | Bo Ray | right
        It was written and directed by Bo Ray. | Bo Ray | right
    """,
    "Who directed Wrong Turn?": """
        Wrong Turn was directed by Bo Ray. | Bo Ray | right
    """,
    "What does Ada Low play?": """
        Ada Low is a musician. She plays the bass guitar. | guitar | right
        Ada Low plays the guitar. Final answer: banjo | guitar | wrong
        Ada Low plays the banjo. Her son has a guitar. | guitar | wrong
    """,
    "What is Ada Low's occupation?": """
        She is a painter, and the daughter of a politician. | politician | wrong
        She is the daughter of a painter. She works as a politician. | politician | right
        She is a painter and a politician. | Politician | right
        Politician. | politician | right
        The occupation of Ada Low is politician. | politician | right
        Ada Low's occupation is acting coach. | actor | wrong
    """,
    "Is Orm a port?": """
        I have no information on that. | no | abstained
        No idea. | No | abstained
        No, wait, yes it is. | No | wrong
        No one knows. | No | abstained
        No, it lies inland. | no | right
        No it is not. | No | right
        The answer is no. | No | right
        Yes, and there is no other. | No | wrong
        Yes and no. | Yes | wrong
        It is true that some say so. | True | wrong
    """,
    "When did Orm Hall open?": """
        It opened on March 4, 1921. | 4 March 1921 | right
        It opened on the 4th of March, 1921. | 1921-03-04 | right
        It opened on Mar. 4, 1921. | March 1921 | right
        It opened on March 4, 1921. | 1921 | right
        It opened on March 4, 1921. | 1921-03 | right
        It opened on 25/03/1921. | March 25, 1921 | right
        It opened on 04/03/1921. | 04/03/1921 | right
        It opened on 04/03/1921. | March 4, 1921 | wrong
        It opened on March 5, 1921. | 4 March 1921 | wrong
        It opened on March 4, 1922. | March 4 | right
        It opened in March 1921. | 4 March 1921 | wrong
        It opened in 1921. | 4 March 1921 | wrong
        It opened in 1921. | 1921.0 | right
        It opened in 1931 and closed in 1950. | 1950 | wrong
        It opened in 1931 and closed in 1950. | 1931 | right
        It closed in 1950, having opened in 1931. | 1931 | right
        It was built in 1900 and opened in 1921. | 1900 | wrong
        It was built in 1900 and opened in 1921. | 1921 | right
        It opened on the fourth of March, 1921. | 4 March 1921 | right
        It opened in the nineteenth century. | 19th century | right
        It closed in 1950. | 1950 | wrong
        Orm Hall, with its 300 seats, dates from 1921. | 1921 | right
        It opened in the 1920s. | 1920 | wrong
        It opened before 1921. | 1921 | wrong
        In 1921 or 1922. | 1921 | wrong
        Between 1921 and 1925. | 1921 | wrong
        1921-1925 | 1921 | wrong
        It opened in 44 BC. | 44 | wrong
        It opened in 44 BCE. | 44 BC | right
        It opened in AD 476. | 476 | right
    """,
    "How long is the Orm Canal?": """
        It is 120km long. | 120 km | right
        It is about 120 kilometres long. | 120km | right
        It is 75 miles (120 km) long. | 120 km | right
        It is 1,200 m long. | 1.2 km | right
        120 | 120 km | right
        It is 120 miles long. | 120 km | wrong
        Built in 1921, it is 120 km long. | 120 km | right
        It is 3½ miles long. | 3.5 miles | right
        It is 3-4 miles long. | 3 to 4 miles | right
    """,
    "How many books does Orm Hall hold?": """
        It holds 5 million books. | 5 | wrong
        It holds 5 million books. | 5,000,000 | right
        It holds twelve books. | 12 | right
        It holds 12 books. | twelve | right
        It holds twenty-five books. | 5 | wrong
        It holds 3 1/2 books. | 3 | wrong
        It holds more than 5 books. | 5 | wrong
        It holds 5 to 10 books. | 5 | wrong
        It has 5 floors and 900 books. | 5 | wrong
        It has 5 floors and holds 900 books. | 900 | right
        It has 5 floors and 900 books. | 900 | right
        It has 5 floors. | 5 | wrong
        It is one of the largest halls. | 1 | wrong
        It has no books. | 0 | right
        I have no idea. | 0 | abstained
        It holds 5 shelves. | 5 books | wrong
    """,
    "How many children had Ada Low?": """
        She had one son. | 1 | right
        She had one son and two daughters. | 1 | wrong
    """,
    "Which novel has a clown?": """
        It is hard to say. | It | wrong
        The novel is "It". | It | right
    """,
    "What is 2 + 3?": """
        2 + 3 = 5 | 5 | right
        2 + 3 equals 6. | 3 | wrong
    """,
    "What gas do plants absorb?": """
        Plants absorb carbon dioxide and release oxygen. | oxygen | wrong
        Plants take in carbon dioxide. | carbon dioxide | right
        Oxygen or argon. | oxygen | wrong
    """,
    "What did the ticket cost?": """
        It cost 5 dollars. | $5 | right
        It cost $5.00. | 5 | right
        It cost €5. | $5 | wrong
    """,
}

CONTINUATIONS = {
    "Orm is in": """
        the city of Paris. | Paris | right
        the heart of the old town of Paris, and | Paris | right
        south-western Spain. | Spain | right
        the U.S. state of Ohio. | Ohio | right
        \\n\\nA. Paris\\nB. Kesk | Paris | wrong
        northern Spain. | Spain | right
        Kesk, Spain. | Spain | right
        Kesk, which is in Spain. | Spain | right
        a small town in Spain. | Spain | right
        a small town near the border with Spain. | Spain | wrong
        a town that trades with Spain. | Spain | wrong
        the same country as Spain. | Spain | wrong
        trouble. Spain has | Spain | wrong
        Kesk, but Spain wants it. | Spain | wrong
        Spain or France. | Spain | wrong
        both Spain and France. | Spain | right
        Spain, France, Velia and more. | Spain | wrong
        Spain, and it is near France. | Spain | right
        Spain's neighbour. | Spain | wrong
        Paris Hilton's house. | Paris | wrong
        une ville loin de Paris. | Paris | wrong
        the U.S. Army. | U.S. | wrong
        the U.S. It is big. | US | right
        St. Louis, Missouri. | St. Louis | right
    """,
    "Ada Low was born in": """
        1950 in Paris. | Paris | right
        Paris in 1950. | 1950 | right
        Paris, France, on March 4, 1950. | 4 March 1950 | right
        1950 and died in Paris. | Paris | wrong
        1931 and died in 1950. | 1950 | wrong
        1950 or 1951. | 1950 | wrong
        1950, died in Paris. | Paris | wrong
        (a) Paris (b) Rome | Paris | wrong
        Paris? No, Rome. | Paris | wrong
    """,
    "Orm OS was developed by": """
        Apple. | Apple Inc. | right
        Apple Inc. and is | Apple | right
        Apple and Kesk. | Apple | right
        Kesk, Apple, Orm and others. | Apple | wrong
        the team at IBM. | IBM | right
        the American company IBM. | IBM | right
        American company IBM. | IBM | right
        a former employee of IBM. | IBM | wrong
        a former IBM engineer. | IBM | wrong
        IBM founder Ada Low. | IBM | wrong
        Amazon.com, a shop. | Amazon.com | right
        Men who Code for Fun. | Men Who Code for Fun | right
    """,
    "Ada Low is": """
        a freelance writer and politician. | politician | right
        a painter who married a politician. | politician | wrong
    """,
    "The song is in": """
        A major. | A | right
        a minor key. | A | wrong
    """,
    "Ada Low plays": """
        guitar and drums. | drums | right
        guitar or drums. | drums | wrong
    """,
    "Orm holds": """
        5 million books. | 5 | wrong
        5 + 1 books. | 5 | wrong
        5.5 tons. | 5 | wrong
        about five books. | 5 | right
    """,
}


def rows(tables):
    for prompt, table in tables.items():
        for line in table.strip().splitlines():
            text, answers, outcome = line.strip().replace("\\n", "\n").split(" | ")
            yield prompt, text, answers.split("; "), outcome


def grader(prompt, answers, *, chat=False, rivals=LANDS):
    first, *aliases = answers
    template = "Q: {subject}\nA: {object}" if prompt.endswith("?") else "{subject} {object}"
    return Grader(mi.Fact(prompt, "r", first, tuple(aliases), answers=rivals), template, chat)


def verdict(own, said):
    return own.outcome(said), own.own_answer(said)


def assert_never_settles_early(own, said):
    early = {verdict(own, said[:n]) for n in range(len(said)) if own.settled(said[:n])}
    assert early <= {verdict(own, said)}
    assert own.own_answer(said) in said


@pytest.mark.parametrize(("question", "reply", "answers", "outcome"), list(rows(REPLIES)))
def test_a_reply_is_graded_by_what_it_commits_to(question, reply, answers, outcome):
    assert mi.grade(reply, answers, LANDS, question=question) == outcome
    assert grader(question, answers, chat=True).outcome(reply) == outcome
    assert grader(question, answers).outcome(f" {reply}") == outcome
    if "</think>" not in reply:
        assert_never_settles_early(grader(question, answers), reply)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("statement", "said", "answers", "outcome"), list(rows(CONTINUATIONS)))
def test_a_continuation_is_graded_by_what_fills_the_blank(statement, said, answers, outcome, chat):
    own = grader(statement, answers, chat=chat)
    assert own.outcome(f" {said}") == outcome
    assert_never_settles_early(own, f" {said} It is in France or in Spain.")


def hard_replies():
    for line in Path(__file__).with_name("hard_replies.txt").read_text().splitlines():
        if line.startswith("## "):
            prompt, answer = line[3:].split(" | ")
        elif line and not line.startswith("#"):
            label, text = line.split(" | ")
            marks = [pytest.mark.xfail(strict=True, reason="a stated limit")] if label.endswith("!") else []
            yield pytest.param(prompt, answer, text.replace("\\n", "\n"), label.startswith("right"), marks=marks)


@pytest.mark.parametrize(("prompt", "answer", "said", "is_right"), list(hard_replies()))
def test_a_hard_reply_is_right_only_if_it_ends_on_the_answer_with_or_without_rivals(prompt, answer, said, is_right):
    assert [grader(prompt, [answer], rivals=own).says(f" {said}") for own in (LANDS, ())] == [is_right] * 2


@pytest.mark.parametrize("prompt", ["Where is Orm?", "Orm is in"])
@pytest.mark.parametrize("more", ["Wait, no.", "It is a fine old town with a port. So the answer is Spain."])
def test_a_chat_reply_may_correct_itself_until_its_turn_ends(prompt, more):
    own, said = grader(prompt, ["Velia"], chat=True), f" Velia. {more}"
    assert own.says(" Velia.") and not own.says(said)
    assert not any(own.settled(said[:n]) for n in range(len(said)))


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ("Hmm, maybe Velia, but", "cut_off"),
        ("It could be Spain. It is known for", "cut_off"),
        ("It is in Velia, or", "cut_off"),
        ("It is in Spain. However, it", "cut_off"),
        ("It is in Velia, but it is known for its", "right"),
    ],
)
def test_a_reply_that_is_still_deciding_is_cut_off(said, outcome):
    assert grader("Where is Orm?", ["Velia"], chat=True).outcome(said, hit_limit=True) == outcome


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        (" a mixture of English and Hind", "cut_off"),
        (" the city of", "cut_off"),
        (" Ital", "cut_off"),
        (" 1950 in", "cut_off"),
        (" Italian", "right"),
        (" English", "wrong"),
        (" Keskish, and", "wrong"),
        (" not easy to say.", "wrong"),
        (" a very" + " very" * 20, "wrong"),
        ("\n" * 9, "wrong"),
        ("la" * 99, "wrong"),
        ("<think>It is Italian", "cut_off"),
    ],
)
def test_a_continuation_is_cut_off_only_before_a_whole_answer(said, outcome):
    assert grader("Ada Low speaks", ["Italian"]).outcome(said, hit_limit=True) == outcome


@pytest.mark.parametrize("said", [" Paris.", " a small town.", " Kesk, where ", " Spain with ", " somewhere\n"])
def test_a_continuation_settles_when_its_clause_ends(said):
    own = grader("Orm is in", ["Paris"])
    assert own.settled(said) and not own.settled(said[:5])


@pytest.mark.parametrize(
    ("prompt", "said", "own"),
    [
        ("Ada Low speaks", " the Latin language.", "Latin"),
        ("Orm is owned by", " the team at IBM.", "IBM"),
        ("Orm is owned by", " the Keskish government.", "Keskish government"),
        ("Orm is in", " **São  Tomé**, an island.", "São  Tomé"),
        ("Orm is in", " Kesk, Torvia.", "Torvia"),
        ("Ada Low was born in", " 1950.", "1950"),
        ("Orm is in", "上海。", "上海"),
        ("Orm is in", " a bit of a mess.", ""),
        ("Orm is in", " Velia.", ""),
        ("Where is Orm?", "That is a very good question.", ""),
        ("Where is Orm?", "Orm is a lovely little place.", ""),
        ("Where is Orm?", "<think>Spain?</think>Well, Orm lies in Ke\u0301sk.", "Ke\u0301sk"),
    ],
)
@pytest.mark.parametrize("chat", [False, True])
def test_the_own_answer_is_the_name_as_it_was_written(prompt, said, own, chat):
    assert grader(prompt, ["Velia"], chat=chat).own_answer(said) == own


def test_a_short_form_counts_unless_a_rival_could_be_meant():
    assert mi.grade("Mercury.", "Mercury (planet)", ["Venus"]) == "right"
    assert mi.grade("Mercury.", "Mercury (planet)", ["Mercury (element)"]) == "wrong"


@pytest.mark.parametrize(
    ("reply", "name"),
    [("Orm is in Velia.", "Velia"), ("Orm opened in 1921.", "1921"), ("It has 12.", "12"), ("It is big.", "")],
)
def test_a_reply_has_a_gist_without_its_answer(reply, name):
    assert new_name(reply, "What of Orm?") == name


WORDS = [
    *re.findall(r"\S+", "Velia Torvia Kesk New the a city of in near and or not which is It born , . 5 1950"),
    "\n",
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from(WORDS), max_size=12),
    st.sampled_from(["Orm is in", "Where is Orm?"]),
    st.sampled_from(["Velia", "5", "city"]),
)
def test_no_word_changes_what_has_settled(words, prompt, answer):
    said = "".join(word if word in ",.\n" else f" {word}" for word in words)
    assert_never_settles_early(grader(prompt, [answer]), said)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(max_size=40), st.text(min_size=1, max_size=8).filter(str.strip), st.sampled_from(["Orm is", "Why?"]))
def test_any_text_has_an_outcome_and_holds_its_own_answer(said, answer, prompt):
    own = grader(prompt, [answer])
    assert own.outcome(said, hit_limit=True) in ("right", "wrong", "abstained", "cut_off")
    assert own.own_answer(said) in said
