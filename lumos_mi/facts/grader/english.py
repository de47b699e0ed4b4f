"""The English that the grader knows: where sentences end, and the words that deny, decline or mention in passing.

Every pattern is for a `readable` text.
"""

import re
from itertools import takewhile
from typing import NamedTuple

CAPITAL = "[A-Z\u00c0-\u00de\u0152\u0391-\u03a9\u0400-\u042f]"
_REACH = 100
_LOWER_WORDS = re.compile(r"(?:[ -][a-z]+\b){1,3}")


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = word_set("a an the")
# Words that any sentence may hold, whatever it is about.
FUNCTION_WORDS = ARTICLES | word_set(
    """i me my we us our you your he him his she her it its they them their this that these those there here s
    am is are was were be been being do does did has have had can could may might must shall should will would
    of in on at by for from to with without into onto as about after before during since until till over under up down
    out off between among through across around along near per via than like and or but nor so yet if because although
    though while when where which who whom whose what why how whether not no yes none all any some each every both
    either neither other another such one many much more most few less also too very just only even still then now
    today ever never again however last next alongside within inside behind beside against"""
)
HEDGES = word_set(
    """think believe guess know maybe perhaps possibly probably likely actually definitely certainly surely clearly
    currently originally officially primarily mainly mostly generally widely commonly usually simply approximately
    roughly exactly indeed course well"""
)
# Words that lead to an answer and say nothing of their own.
LEAD_INS = HEDGES | word_set(
    """answer correct right final located situated lies lie sits found based belongs called named known considered
    consists total say said sure according knowledge update question"""
)
# What a sentence may open with, capital and all, that is no name.
OPENERS = word_set(
    """sorry hmm okay ok oh ah hello hi thanks please note unfortunately sadly great good absolutely wait alright
    interesting"""
)
# "The Velt River" is the Velt, and "the city of Orm" is Orm.
PLACE_KINDS = word_set(
    """city town village capital municipality district borough county province prefecture state region area country
    nation kingdom republic commonwealth continent island islands peninsula river lake valley mountains mount range
    ocean sea desert department"""
)
# But the Detroit River is not Detroit. These kinds go unsaid only where the question is about such a thing.
ASKED_KINDS = {
    "river": "river|flow|cross|tributary|mouth|empt|drain|bridge|water",
    "lake": "lake|flow|water|drain",
    "valley": "valley",
    "county": "county",
    "university": "universit|college|school|stud|educat|alma mater|attend|graduat|degree|employ|work",
}
TRADES = word_set("studios entertainment records pictures network fc electronics research labs")
FIRM_KINDS = TRADES | word_set(
    "inc incorporated corp corporation co company ltd limited llc plc gmbh ag group motor motors computer"
)
# "The heart of Orm" and "the team at IBM" stand for Orm and IBM, which "a friend of Ada" and "a rival of IBM" do not.
STAND_INS = (
    PLACE_KINDS
    | FIRM_KINDS
    | word_set(
        """heart center centre middle part parts north south east west northeast northwest southeast southwest coast
        corner suburb suburbs neighborhood neighbourhood territory land place team teams people folks engineers
        researchers scientists developers firm division subsidiary brand channel label studio band club language
        dialect tongue religion faith sport game field position role genre instrument name year age total
        form outskirts"""
    )
)
RELATIVES = word_set(
    """father mother parents son daughter children brother sister wife husband family friend teacher rival mayor founder
    owner sequel successor predecessor neighbour neighbor"""
)
COUNTED_ALIKE = (
    word_set("children child kids son sons daughter daughters boy boys girl girls"),
    word_set("people persons inhabitants residents citizens"),
)
# "West Virginia" is not Virginia, and "New Mexico" is not Mexico.
QUALIFIERS = word_set(
    """north south east west northern southern eastern western central new old upper lower inner outer equatorial
    latin saint st san santa port fort little middle democratic"""
)
_IRREGULAR = """wrote:write made:make built:build won:win sang:sing beat:beat led:lead took:take became:become drew:draw
    ran:run fell:fall sank:sink began:begin came:come went:go left:leave lost:lose met:meet flew:fly spoke:speak"""
PAST_TENSES = dict(pair.split(":") for pair in _IRREGULAR.split())
VERB = rf"(?:[a-z]+(?:s|ed)|{'|'.join(PAST_TENSES)})"

TITLES = ("St", "Mr", "Mrs", "Ms", "Dr", "Prof", "Mt", "Ft", "Gen", "Rev")
_SHORT_WORDS = ("Jr", "Sr", "vs", "approx", "Jan", "Feb", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec")
# The full stop of an initial, a title or a numbered item ends no sentence.
FULL_STOP = r"\.(?<!\b[A-Z]\.)(?<!\.[a-z]\.)(?<!\n\d\.)" + "".join(
    rf"(?<!\b{short}\.)" for short in TITLES + _SHORT_WORDS
)
NEW_SENTENCE = r"\.(?= (?:It|He|She|They|The|This) [a-z])"
SENTENCE_END = re.compile(
    rf"(?:{FULL_STOP}(?<!^\d\.)(?! [a-z])(?!(?<=No\.) \d)|[!?]|{NEW_SENTENCE})"
    r"[\"')\]]*(?=\s|$)|[\u3002\uff01\uff1f]|(?<=[^\s:]) *\n"
)
_SENTENCE_OPENING = re.compile(r"(?:^|[.!?\n])[\s\"'(-]*\Z")
# A base model goes on to ask itself another question.
NEXT_TURN = re.compile(r"(?<=\S)\s+(?:Q|Question):")

DECLINES = re.compile(
    r"\bi(?: really| currently| simply)? (?:do not|don't|dont|cannot|can't|can not|could not|couldn't) (?:\w+ )?"
    r"(?:know|have|recall|remember|say|tell|answer|provide|find|determine|confirm|verify|access"
    r"|help|assist|predict|browse)"
    r"|\bi(?: am|'m) (?:not (?:\w+ )?(?:sure|certain|aware|able|familiar)|unsure|uncertain|unable|unaware)"
    r"|\bi have no\b|\bno (?:idea|clue)\b|\b(?:no one|nobody) knows\b|^\W*(?:unknown|not sure|n/a)\W*$"
    r"|(?:\bno|\bnot|n't)(?: [\w-]+,?){0,6} (?:information|records?|data|details)\b"
    r"|(?:\bnot|n't) (?:been )?(?:\w+ly |well[ -])?(?:known|specified|documented|available|provided|clear|disclosed)\b"
    r"|(?:\bno|\bnot|n't)(?: [\w-]+){0,5} (?:mention(?:ed)?|listed|recorded|recognized|to (?:determine|answer|say))\b"
    r"|(?:\bnot|n't) have an? (?:real|specifi\w+|known)\b"
    r"|\bdoes not exist\b|\bthere is no \w+ (?:titled|called|named)\b"
    r"|\bimpossible to (?:determine|answer|say|know|tell)\b"
    r"|(?:\b(?:is|are|was|remains?)|'s) (?:unknown|unclear)\b|\b(?:cannot|can't) be (?:determined|answered)"
    r"|\b(?:please|could you|can you) (?:please )?(?:provide|specify|clarify)\b|\bneed more (?:context|details|info)",
    re.IGNORECASE,
)
RETRACTS = re.compile(
    r"[\s.,!\u2014-]*(?:(?:oh|hmm|but),? )?(?:(?:no,? )?wait\b|no,|sorry,|correction\b|i mean\b|or rather\b"
    r"|actually,? (?:no\b|it(?:'s| is| was)\b)|just kidding|on second thought"
    r"|(?:scratch|strike) that|oops|my (?:mistake|bad)"
    r"|(?:(?:that|this|which)(?:'s| is| was) )?(?:wrong|false|not (?:right|true|correct)|incorrect)(?! ?[\w:]))",
    re.IGNORECASE,
)
# Where a clause begins that may overrule all that came before it.
CONCLUDES = re.compile(
    r"\b(?:(?<![a-z] )(?:but|so|no,)|therefore|thus|hence|however|actually|instead|wait|correction|i meant?|make that"
    r"|in (?:fact|reality|truth|conclusion|short|the end)|on (?:second thoughts?|reflection)|(?:go|going) with)(?!\w)"
    r"|(?:^|[.,;!?\n<{\\])(?=[^.,;!?\n]{0,30}\b(?:answer|boxed|conclusion|verdict)\b)",
    re.IGNORECASE,
)
GUESSES = re.compile(r"\b(?:may|(?i:could|might|maybe|perhaps|possib\w+|option|candidate|alternatively))\b")
NEGATION = r"\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\bno longer"
COMPARISON = r"\b(?:more|less|fewer|(?!rather|other)[a-z]+er)(?: [a-z]+)? than"

# The next three end where a name begins.
_DENIES = re.compile(
    rf"(?:(?:{NEGATION})(?! only| just| sure| certain)"
    r"(?: (?!but\b|and\b|because\b)[\w']+){0,5}|\b(?:rather than|instead of|(?:any|every)\w*(?: \w+)? but)(?: \w+){0,2}"
    r"|\bno|\bthere (?:is|was|are) no(?! doubt)(?: (?!but\b)\w+){1,5}) \W?\Z|\bnon-\Z|~~(?:\w[^~]*)?\Z",
    re.IGNORECASE,
)
_SUPPOSES = re.compile(
    r"\b(?:if|whether|unless|(?:al)?though(?! it (?:could|might|may))|despite|mistaken(?:ly)?|confused|misconception"
    r"|(?<!no )(?<!a )(?<!without )doubt(?:ful)?|unlikely|rul\w+ out|exclud\w+|(?:wrong|false|incorrect)(?:ly)?"
    r"|misattributed|myth|no way|formerly|previously|(?:was|were) (?:once|going to)|once (?:had|was)|used to"
    r"|(?:many|some|most|people|you(?:'d)?|one) (?:\w+ )?(?:think|say|said|believe|assume|guess|expect))\b"
    r"(?:(?!\bbut\b)[^,;:.!?\n])*\Z",
    re.IGNORECASE,
)
_COMPASS = r"(?:north|south)?-?(?:north|south|east|west)"
_BESIDE = re.compile(
    r"\b(?P<word>near|nearby|outside|beyond|opposite|beside|besides|except|unlike|like|than|versus|vs\.?|against"
    r"|between|towards?|border(?:s|ing|ed)?|neighbou?r(?:s|ing)?|close(?= to)|next(?= to)|adjacent"
    r"|similar|compared|according|related|inspired|influenced"
    r"|(?:friend|rival|competitor|colleague|fan|enemy|critic|style)(?= of)"
    r"|(?:far|away|across|apart|different|miles|km|kilomet\w+)(?= from)|same \w+ as"
    rf"|(?<!the ){_COMPASS}(?= of)|to the {_COMPASS}(?= of))"
    r"(?: (?:of|to|from|with|by|the|its))*(?: \w+ (?:of|with))?(?: the)? \W?\Z",
    re.IGNORECASE,
)
# This begins where a name ends. It takes in "Orm: 20%".
_DISMISSES = re.compile(
    r"\W? (?:(?=never|(?:is|was|are|were|has|had|did|does|would|can|could)(?:n?'t|not)?\b)"
    rf"(?:(?!and |but |if |though |although )[a-z]+ ){{0,3}}?[a-z]*?(?:{NEGATION}|\bno(?:thing)?|\bincorrect|\bwrong"
    r"|\bfalse|\bunlikely|\bmistake|\bmyth|\bruled out|\buntil)\b(?! only| just| doubt)|border\b"
    r"|(?:is|lies) (?:nearby|near|close|far|next door|(?:just )?to (?:the|its) (?:north|south|east|west)))"
    r"|\? (?:No|Not)\b|:? ?[(=-]? ?(?:(?:[1-4]?\d(?:\.\d+)?|50)%|0\.[0-4])"
)


def before(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    """A pattern that ends in \\Z, matched up to a place. It looks only a little way back, so grading is linear."""
    return pattern.search(text, max(0, at - _REACH), at)


def opens_sentence(text: str, at: int) -> bool:
    """A text that begins with a space goes on from a statement, so its first word opens none."""
    return bool(before(_SENTENCE_OPENING, text, at)) and not (text.startswith(" ") and not text[:at].strip(" \"'"))


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def nouns_after(text: str, at: int) -> list[str]:
    """The few words in lower case that follow, up to a function word: "old books" in "5 old books are"."""
    following = _LOWER_WORDS.match(text, at)
    return list(takewhile(lambda word: word not in FUNCTION_WORDS, words_in(following[0]) if following else ()))


def stem(word: str) -> str:
    """Rough, but the same for "opens", "opened" and "opening", and for "director" and "directed"."""
    return re.sub(r"(?<=\w{3})(?:ing|ed|ers?|ors?|es|e|s)$", "", PAST_TENSES.get(word.lower(), word.lower()))


def is_set_aside(text: str, start: int, end: int, question: str) -> bool:
    """Whether a name is denied, only supposed, or a landmark for something else, as in "near Spain".

    It is no landmark if that is what was asked: "Which land borders Orm?"
    """
    # The title in "Who wrote Wrong Turn?" denies nothing.
    denials = (found[0].split()[0] for pattern in (_DENIES, _SUPPOSES) if (found := before(pattern, text, start)))
    if any(not word.istitle() or word not in question[1:] for word in denials) or _DISMISSES.match(text, end):
        return True
    beside = before(_BESIDE, text, start)
    return beside is not None and stem(words_in(beside["word"])[-1]) not in map(stem, words_in(question))


# Within a group, one topic is no answer about another: where someone died is not where they were born.
_TOPICS = (
    (
        "born|birth|birthplace",
        "died?|dies|death|passed away",
        "buried",
        "raised|grew up|moved|lived?|lives|settled|visited",
        "study|studied|educated|attend(?:ed)?|graduated?",
    ),
    (
        "direct(?:ed|or|s)?",
        "produce[drs]?",
        "wrote|writ(?:e|ten|er)|screenwriter|author(?:ed)?|penned|compose[dr]?",
        "star(?:s|red|ring)",
    ),
    (
        "open(?:ed|s)?|founded|established|built|beg[aiu]n|start(?:ed)?",
        "closed?|end(?:ed)?|demolished|dissolved|destroyed|burned",
        "renovated|rebuilt|reopened|restored|extended",
    ),
    ("father", "mother", "married|spouse|wife|husband", "brother|sister|sibling"),
)
TOPIC = re.compile(
    "|".join(
        rf"\b(?P<topic_{group}_{place}>{words})\b"
        for group, topics in enumerate(_TOPICS)
        for place, words in enumerate(topics)
    )
)


class Topic(NamedTuple):
    group: str
    place: str


def topics_in(text: str) -> set[Topic]:
    return {Topic(*str(found.lastgroup).split("_")[1:]) for found in TOPIC.finditer(text)}


def last_topics(text: str) -> set[Topic]:
    """The topic that the text ends on. "Written and directed by" is two."""
    found = list(TOPIC.finditer(text))
    first = len(found) - 1
    while first > 0 and text[found[first - 1].end() : found[first].start()] in (" and ", ", ", ", and "):
        first -= 1
    return topics_in(text[found[first].start() :]) if found else set()
