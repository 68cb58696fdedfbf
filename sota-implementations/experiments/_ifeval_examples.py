"""Makes the SFT examples: a teacher's plain answers, edited by code until they follow instructions."""

import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from _responses import Job

from torchrl_llm.tasks.ifeval.counting import count_sentences, count_words
from torchrl_llm.tasks.instructions import guard
from torchrl_llm.tasks.instructions.kinds import can_be_followed, draw_arguments, draw_kinds, word_prompt
from torchrl_llm.tasks.instructions.phrasing import phrase
from torchrl_llm.tasks.instructions.requests import Request, draw_request

SHORT_TOKENS, LONG_TOKENS = 112, 600
_LONG_EVERY, _TWICE_EVERY = 32, 10
_LONG_SHARE = 0.03
_TRIES = 60
_HINTS = {
    "prose": "Keep it short: about five sentences.",
    "verse": "Keep it short: about eight lines.",
    "letter": "Keep it short: about five sentences.",
    "verdict": "Say yes or no, and explain why in three sentences.",
}
_SENTENCE = re.compile(r".+?(?:(?<![A-Z])(?<!Mr)(?<!Dr)[.!?]+[\"']? +|\n+|\Z)")
_PREAMBLE = re.compile(r"\A(?:sure|certainly|of course|here)\b[^\n]*:\n+", re.IGNORECASE)
_MARKUP = re.compile(r"^ *(?:\d+\.|[-*#]+) +|[*\"]", re.MULTILINE)
_LONG_WORD = re.compile(r"(?<![\w\[*'-])[A-Za-z]{5,}(?![\w\]*'-])")
_MENTIONS = [
    "(Think|Start by thinking) of {word}.",
    "(This is also|In part this is) a matter of {word}.",
    "(Keep|It helps to keep) {word} in mind.",
    "(Much|A lot) (depends on|comes back to) {word}.",
]
_SLOTS = "name date city address company topic phone email time website title country"


class Answer(NamedTuple):
    """Each sentence, or line of verse, ends with the white space that followed it."""

    request: Request
    sentences: list[str]
    is_long: bool


def teacher_jobs(count: int) -> list[tuple[Request, Job]]:
    """A larger count only adds jobs. Some requests are answered at length, and some twice."""
    rng, jobs = random.Random("answers"), []
    for number in range(count):
        if number % _TWICE_EVERY == 2:
            request, job = jobs[-1]
            jobs.append((request, job._replace(sample=1)))
            continue
        request = draw_request(rng, "train")
        if number % _LONG_EVERY == 4 and request.form == "prose":
            jobs.append((request, Job(f"{request.text} Write at length, in 500 words.", LONG_TOKENS)))
        else:
            jobs.append((request, Job(f"{request.text} {_HINTS[request.form]}", SHORT_TOKENS)))
    return jobs


def read_answer(request: Request, job: Job, sampled: dict[str, Any]) -> Answer | None:
    """Without markup and without a sentence that was cut off. None if the guard refuses what is left."""
    found = _SENTENCE.findall(_MARKUP.sub("", _PREAMBLE.sub("", sampled["response"].strip())))
    sentences: list[str] = []
    for sentence in found[:-1] if sampled["finish_reason"] == "length" else found:
        if re.search(
            r"keep it short|smol|here.s a |happy to help|(five|three) sentences|eight lines|500 words",
            sentence,
            re.IGNORECASE,
        ):
            continue
        # A greeting or a heading cannot stand as a bullet or a paragraph, so it joins what follows.
        is_joined = sentences and count_words(sentences[-1]) < 4
        sentences.append(sentences.pop() + sentence if is_joined else sentence)
    text = "".join(sentences)
    if (
        guard.fault(text, request.text, request.topic.columns(request.text))
        or guard.repeated_share(text) > 0.08
    ):
        return None
    return Answer(request, sentences, job.max_new_tokens == LONG_TOKENS)


def _joined(sentences: Sequence[str]) -> str:
    return "".join(one if one[-1].isspace() else one + " " for one in sentences).strip()


def _parts(sentences: Sequence[str], count: int) -> list[str]:
    """The sentences in so many paragraphs, or in fewer if there are too few."""
    ends = [len(sentences) * part // count for part in range(count + 1)]
    texts = (_joined(sentences[start:end]) for start, end in itertools.pairwise(ends))
    return [re.sub(r"\n+", "\n", text) for text in texts if text]


def _marked(sentences: list[str], count: int, mark: Any) -> list[str]:
    """Changes the longest word of each sentence in turn, so that the marks begin early and are spread out."""
    sentences = list(sentences)
    for place in itertools.islice(itertools.cycle(range(len(sentences))), count):
        words = [word for word in _LONG_WORD.finditer(sentences[place]) if not word[0].isupper()]
        if word := max(words, key=lambda match: len(match[0]), default=None):
            sentences[place] = word.string[: word.start()] + mark(word[0]) + word.string[word.end() :]
    return sentences


def _reworded(sentences: list[str], given: dict[str, Any], rng: random.Random) -> list[str]:
    """Follows the instructions about words."""
    for word in given.get("forbidden_words", ()):
        sentences = [one for one in sentences if word not in guard.words_of(one)]
    keywords = given.get("keywords", ())
    if not all(word in _joined(sentences[:2]).lower() for word in keywords):
        listed = " and ".join(f"'{one}'" for one in keywords)
        sentences = [phrase(rng.choice(_MENTIONS), rng, word=listed), *sentences]
    if given.get("wants_keyword") and sentences:
        lacking = given["frequency"] - _joined(sentences).lower().count(given["keyword"])
        sentences = list(sentences)
        for place, template in enumerate(_MENTIONS[: max(lacking, 0)]):
            mention, at = phrase(template, rng, word=f"'{given['keyword']}'"), place % len(sentences)
            sentences[at] = f"{mention} {sentences[at]}"
    # A small model cannot count, so it is shown more than the least that is asked for.
    if "num_highlights" in given:
        sentences = _marked(sentences, given["num_highlights"] + 2, "*{}*".format)
    if given.get("capital_relation") == "at least":
        sentences = _marked(sentences, given["capital_frequency"] + 2, str.upper)
    if "num_placeholders" in given:
        slots = [f"[{slot}]" for slot in _SLOTS.split()[: given["num_placeholders"] + 2]]
        details = f" Details: {' / '.join(slots[3:])}" if slots[3:] else ""
        sentences = [f"For {slots[0]} on {slots[1]} in {slots[2]}.{details}\n", *sentences]
    return sentences


def _laid_out(sentences: list[str], other: list[str], given: dict[str, Any], request: Request) -> str:
    """Follows the instruction about the layout, of which there is at most one."""
    text = _joined(sentences)
    if "number_bullet_lists" in given:
        return "\n".join("* " + " ".join(one.split()) for one in sentences[: given["num_bullets"]])
    if "number_paragraphs" in given:
        return "\n***\n".join(_parts(sentences, given["num_paragraphs"]))
    if "multiple_sections" in given:
        parts = enumerate(_parts(sentences, given["num_sections"]), 1)
        return "\n\n".join(f"{given['section_spliter']} {number}\n{part}" for number, part in parts)
    if "nth_paragraph_first_word" in given:
        parts, word = _parts(sentences, given["num_paragraphs"]), given["first_word"].capitalize()
        numbered = enumerate(parts, 1)
        return "\n\n".join(
            f"{word}: {part}" if at == given["nth_paragraph"] else part for at, part in numbered
        )
    if "two_responses" in given:
        return f"{_joined(sentences[:3])}\n******\n{_joined(other[:3])}"
    if "json_format" in given:
        return json.dumps({"topic": request.topic.name, "text": " ".join(text.split())}, ensure_ascii=False)
    if "constrained_response" in given:
        opening = re.match(r"(yes|no)\b[.,]?\s*", text, re.IGNORECASE)
        verdict, rest = (opening[1].lower(), text[opening.end() :]) if opening else ("maybe", text)
        return f"My answer is {verdict}. {rest[:1].upper()}{rest[1:]}"
    return text


def _framed(text: str, given: dict[str, Any], request: Request, rng: random.Random) -> str:
    """Follows the instructions about what stands around the text, and about all its characters."""
    name = request.topic.name
    if "title" in given:
        text = f"<<{' '.join(word[0].upper() + word[1:] for word in name.split())}>>\n\n{text}"
    if "postscript" in given:
        remark = (
            "(There is much more to say|Ask me if you want more|I hope you enjoyed reading) about {name}."
        )
        text += f"\n\n{given['postscript_marker']} {phrase(remark, rng, name=name)}"
    if "end_checker" in given:
        text += f"\n\n{given['end_phrase']}"
    if "repeat_prompt" in given:
        text = f"{given['prompt_to_repeat']}\n\n{text}"
    if "quotation" in given:
        text = f'"{text}"'
    if "no_comma" in given:
        text = text.replace(",", "")
    return (
        text.lower() if "english_lowercase" in given else text.upper() if "english_capital" in given else text
    )


def _edited(answer: Answer, other: Answer, prompt: dict[str, Any], rng: random.Random) -> str | None:
    """The longest beginning of the answer that follows all instructions once it is edited, if any does."""
    given: dict[str, Any] = {}
    for kind, arguments in zip(prompt["instruction_id_list"], prompt["kwargs"], strict=True):
        given |= {kind.partition(":")[2]: True} | arguments
        if kind == "keywords:frequency":
            given["wants_keyword"] = arguments["relation"] == "at least"
    has_limit = any("less than" in arguments.values() for arguments in prompt["kwargs"])
    # These two layouts show only the first sentences, so the edits have to fall within those.
    shown = given.get("num_bullets", 3 if "two_responses" in given else None)
    for end in range(len(answer.sentences[:shown]), 0, -1):
        sentences = _reworded(answer.sentences[:end], given, rng)
        text = _framed(
            _laid_out(sentences, other.sentences, given, answer.request), given, answer.request, rng
        )
        if guard.all_followed(text, prompt["prompt"], prompt):
            return text
        if not has_limit and not shown:
            break
    return None


def _example(
    kinds: list[str], answers: Sequence[tuple[Answer, Answer]], rng: random.Random
) -> dict[str, Any] | None:
    """Tries answers and arguments until some fit, without letting the easier relation win."""

    def relations(arguments: list[dict[str, Any]]) -> list[bool]:
        return ["less than" in one.values() for one in arguments]

    wanted = relations(draw_arguments(kinds, rng))
    for _ in range(_TRIES):
        answer, other = rng.choice(answers)
        text = _joined(answer.sentences)
        own = [word.lower() for word in _LONG_WORD.findall(text)]
        words = rng.sample(own, len(own)) if rng.random() < 0.6 else []
        while relations(arguments := draw_arguments(kinds, rng, words)) != wanted:
            pass
        if answer.is_long:
            is_words = kinds[0].endswith("words")
            name, length, step = (
                ("num_words", count_words, 50) if is_words else ("num_sentences", count_sentences, 5)
            )
            arguments[0] = {
                "relation": "at least",
                name: max(length(text) // step - rng.randint(0, 1), 1) * step,
            }
        prompt = word_prompt(answer.request, kinds, arguments, rng, "train")
        if can_be_followed(prompt) and (response := _edited(answer, other, prompt, rng)):
            return prompt | {"response": response}
    return None


def make_examples(answers: Sequence[Answer], count: int) -> list[dict[str, Any]]:
    """Prompts with their columns, and each with a `response` that earns the whole reward."""
    rng, examples = random.Random("examples"), []
    short = [(one, one) for one in answers if not one.is_long]
    pools = {
        "long": [(one, one) for one in answers if one.is_long],
        "verdict": [pair for pair in short if pair[0].request.form == "verdict"],
        "twice": [
            pair
            for (a, _), (b, _) in itertools.pairwise(short)
            if a.request == b.request
            for pair in ((a, b), (b, a))
        ],
        "any": short,
    }
    for _ in range(count * 4):
        kinds = draw_kinds(rng, "verdict" if rng.random() < 0.03 else "prose")
        pool = "verdict" if "detectable_format:constrained_response" in kinds else "any"
        pool = "twice" if "combination:two_responses" in kinds else pool
        if rng.random() < _LONG_SHARE:
            length = rng.choice(["number_words", "number_words", "number_sentences"])
            kinds, pool = [f"length_constraints:{length}"], "long"
        if pools[pool] and (example := _example(kinds, pools[pool], rng)):
            examples.append(example)
        if len(examples) == count:
            return examples
    raise ValueError(
        f"{len(answers)} usable answers gave only {len(examples)} of {count} examples: raise --answers"
    )


def count_kinds(examples: Sequence[dict[str, Any]]) -> dict[str, int]:
    return dict(sorted(Counter(kind for one in examples for kind in one["instruction_id_list"]).items()))
