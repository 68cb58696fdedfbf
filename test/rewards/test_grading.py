"""A reference equals itself however it is written, and differs from a changed value, at any magnitude."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from torchrl_llm import get_task
from torchrl_llm.rewards.runner import RewardRunner, make_row_sample

TASKS = ("custom", "demo", "gsm8k", "math")
MARKS = (
    "So $\\boxed{%s}$, in 2 steps.",
    "<think>Not 4.</think><answer>%s</answer>",
    "3 and 4\n#### %s",
    "<answer>\\boxed{%s}</answer>",
    "\\fbox{$%s$}",
    "\\boxed{x = %s}",
)
UNMARKED = ("%s", "After 2 steps it is $%s$.", "The answer is \\(%s\\).")
SOLUTIONS = ("%s", "$%s$", "Take 2 of 3, to get $\\boxed{%s}$.", "2 + 3 = 5\n#### %s")
SUPERSCRIPTS = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")


def grade(task, response, answer):
    return get_task(task).correct(response, answer, *["stop_token"] * (task == "demo"))


def spellings(digits, exponent):
    """Ways to write digits * 10**exponent, made with the standard library's formatting."""
    value = Decimal(f"{digits}e{exponent}")
    plain, grouped = f"{value:f}", f"{value:,f}"
    mantissa, power = f"{value:e}".split("e")
    top, bottom = Fraction(value).as_integer_ratio()
    sign = "-" * (digits < 0)
    return [
        plain,
        plain + ("0" if "." in plain else ".00"),
        plain.replace("-", "\N{MINUS SIGN}"),
        *(grouped.replace(",", comma) for comma in (",", "{,}", ",\\!", "\\,")),
        f"{value:e}",
        f"{value:E}",
        f"{digits}e{exponent}",
        f"{mantissa} \\times 10^{{{int(power)}}}",
        f"{mantissa}\\cdot10^{{{int(power)}}}",
        f"{mantissa} \N{MULTIPLICATION SIGN} 10{str(int(power)).translate(SUPERSCRIPTS)}",
        f"{top}/{bottom}",
        f"\\frac{{{top}}}{{{bottom}}}",
        f"{sign}\\dfrac{{{abs(top) * 3}}}{{{bottom * 3}}}",
        f"{sign}\\${grouped.lstrip('-')}",
        f"{plain} \\text{{ cm}}^2",
        f"{plain}^\\circ",
        f"\\mathbf{{{plain}}}",
    ]


def check_numbers(task, count):
    rng = random.Random(count)
    for _ in range(count):
        digits = rng.choice([1, -1]) * rng.randrange(2, 10 ** rng.choice([1, 2, 4, 9, 20]))
        exponent = rng.choice([0, 0, rng.randint(-4, 4), rng.randint(-40, 40)])
        written = rng.choice(spellings(digits, exponent))
        reference = rng.choice([*(solution % written for solution in SOLUTIONS), [written]])
        units = [
            unit for unit in ("cm", "circ") if unit not in written and ("cm" in written or "circ" in written)
        ]
        changed = [(digits + 1, exponent), (-digits, exponent), (digits, exponent + 1), (0, 0)]
        for number, right in [((digits, exponent), True)] * 4 + [(one, False) for one in changed]:
            forms = [form for form in spellings(*number) if not any(unit in form for unit in units)]
            response = rng.choice(MARKS + UNMARKED) % rng.choice(forms)
            assert grade(task, response, reference) is right, (response, reference)


@pytest.mark.parametrize("task", TASKS)
def test_a_number_equals_its_spellings_and_no_other_value(task):
    check_numbers(task, 150)


@pytest.mark.sweep
@pytest.mark.parametrize("task", TASKS)
def test_thousands_of_numbers_equal_their_spellings_and_no_other_value(task):
    check_numbers(task, 5000)


@pytest.mark.parametrize("task", TASKS)
def test_python_numbers_are_references_at_any_magnitude(task):
    for exponent in range(-300, 301, 20):
        assert grade(task, f"\\boxed{{2.5 \\times 10^{{{exponent}}}}}", float(f"2.5e{exponent}"))
        assert not grade(task, f"\\boxed{{2.6e{exponent}}}", float(f"2.5e{exponent}"))
        whole = 10 ** abs(exponent) + 1
        assert grade(task, f"It is {whole:,}.", whole) and not grade(task, f"It is {whole - 1}.", whole)


ROOTS = "The roots are $\\boxed{4}$ and $\\boxed{-9}$."
# A reference, the responses that are right, and those that are wrong.
IN_EVERY_TASK = [
    (
        "35\\%",
        ["\\boxed{35} percent", "\\boxed{35\\%}", "It is 35%.", "\\boxed{0.35}", "#### 35 percent"],
        ["\\boxed{36}", "\\boxed{3500}", "\\boxed{0.35\\%}"],
    ),
    (0.35, ["\\boxed{35\\%}", "\\boxed{.35}"], ["\\boxed{35}"]),
    ("2.5e12", ["\\boxed{2.5 \\times 10^{12}}", "It is 2.5 trillion.", "#### 2.5 x 10^12"], ["\\boxed{30e}"]),
    (["12"], ["\\boxed{12}", "12"], ["\\boxed{13}", "\\boxed{1}"]),
    ("['\\frac{1}{2}']", ["\\boxed{0.5}"], ["\\boxed{2}"]),
    (["1/2", "0.5"], ["\\boxed{\\frac12}"], ["\\boxed{2}"]),
    (["4", "-9"], ["\\boxed{4, -9}", "\\boxed{[4,-9]}"], ["\\boxed{4}", "\\boxed{-9}"]),
    (
        ROOTS,
        ["\\boxed{4, -9}", "\\boxed{-9,4}", ROOTS, "\\boxed{x = 4 \\text{ or } x = -9}", "4 and -9"],
        ["\\boxed{-9}", "\\boxed{4}", "\\boxed{4, 9}", "\\boxed{4, -9, 1}", "It is -9."],
    ),
    ("First $\\boxed{4}$, so $\\boxed{4.0}$.", ["\\boxed{4}"], ["\\boxed{4, 5}"]),
    ("It is $\\boxed 2$.", ["\\boxed{2}"], ["\\boxed{3}"]),
    (
        3,
        [
            "It is 3 cm^2.",
            "\\boxed{+3}",
            "\\boxed{3\\text{ apples}}",
            "#### **3**",
            "\\boxed{\\textbf{(C) }3}",
        ],
        [
            *(f"It is {text}" for text in ("1e3", "2^3", "10^{3}", "\\sqrt{3}", "3\\pi", "3 million", "2:3")),
            *(f"\\boxed{{{text}}}" for text in ("3x", "3i", "3ab", "3!", "3+3", "x >= 3", "\\sin 3", "3 x")),
        ],
    ),
    (1000, ["<answer>1e3</answer>", "It is 1e3", "\\boxed{10^3}", "#### 1 000"], ["\\boxed{1e-3}", "#### 1"]),
    ("1/2", ["0.5", "It is ½.", "\\boxed{\\tfrac 1 2}", "\\boxed{{1 \\over 2}}", "#### 1 / 2"], ["2", "1"]),
    ("-1\\frac{1}{2}", ["\\boxed{-1.5}", "It is -1 1/2.", "\\boxed{\\frac{3}{-2}}"], ["\\boxed{-0.5}"]),
    (
        "\\frac{2}{3}",
        ["\\boxed{0.666667}", "\\boxed{0.6666666}", "\\boxed{0.\\overline{6}}"],
        ["\\boxed{0.67}", "\\boxed{0.666668}", "\\boxed{-0.666667}"],
    ),
    ("0.1234567", ["\\boxed{0.12345670}"], ["\\boxed{0.123457}"]),
    (0.1 + 0.2, ["\\boxed{0.3}"], ["\\boxed{0.3000001}"]),
    (1 / 7, ["\\boxed{1/7}"], ["\\boxed{1/8}"]),
    ("5 \\text{ cm}", ["\\boxed{5}", "\\boxed{5 centimetres}", "It is 5 in all."], ["\\boxed{5\\text{ km}}"]),
    (
        r"5 \text{ km/h}",
        [r"\boxed{5 \text{ kilometres per hour}}", r"\boxed{5\,\mathrm{km\,h^{-1}}}", "It is 5 kph.", "5 km"],
        [r"\boxed{5 \text{ km/s}}", "She goes 5 km a day.", "It is 5 mph."],
    ),
    (
        r"5 \text{ cm}^2",
        [r"\boxed{5 \text{ square centimetres}}", "It is 5 sq. cm in all.", "It is 5 cm². So we are done."],
        [r"\boxed{5 \text{ cm}^3}", "It is 5 cubic cm."],
    ),
    (
        r"30^\circ\text{C}",
        [r"\boxed{30 \text{ degrees Celsius}}", r"\boxed{30^\circ}", "It is 30 °C today."],
        [r"\boxed{30^\circ\text{F}}", "It is 30 degrees Fahrenheit."],
    ),
    (r"30^\circ\text{C}", ["It is 30 degrees today."], []),
    (r"12 \text{ years old}", ["She is 12 years of age."], ["She is 12 days old."]),
    (r"18 \text{ dollars per day}", ["She makes 18 dollars at the market every day."], []),
    (r"4 \text{ apples left}", ["#### 4 apples remaining"], []),
    (
        r"24 \text{ cm}^2",
        ["The area is 24 cm squared.", "#### 24 cm square"],
        ["It is 24 in^2.", "It is 24 cm cubed."],
    ),
    (r"5 \text{ in}^2", ["It is 5 in^2.", r"\boxed{5 \text{ square inches}}"], ["It is 5 square feet."]),
    (r"9.8 \text{ m/s}^2", ["It is 9.8 meters per second squared."], []),
    (0.5, ["#### 1/2, or half", "#### 50%, or a half"], ["#### 1/2, or a quarter"]),
    (12, ["#### 12, or twelve"], ["#### 12 or thirteen"]),
    (-5, ["#### minus 5", "The answer is minus 5."], ["Take 10 minus 5."]),
    (
        5,
        ["#### 5 hats, one for each child"],
        ["#### minus 5", "#### 5 and a half", "<answer>It is 5 or six.</answer>"],
    ),
    ("x = 5", ["\\boxed{5}", "\\boxed{x=5.0}", "That gives 5."], ["\\boxed{x = 6}"]),
    (
        18,
        [
            *(
                rf"\boxed{{{name}{{18}}}}"
                for name in ("", r"\underline", r"\textcolor{red}", r"\bm", r"\mathtt")
            ),
            *(rf"\boxed{{{text}}}" for text in (r"\Large 18", r"\ 18\ ", r"\pounds 18", r"18^{\text{th}}")),
            *(rf"\boxed{{18\,{unit}}}" for unit in (r"\Omega", r"\mu\text{m}", r"\mathrm{m\,s^{-1}}", "元")),
            *(r"\boxed{\text{Answer: } 18}", r"\framebox{18}", "#### 18 ####", "答案是18。"),
        ],
        ["<answer>less than 18</answer>", r"\boxed{\underline{19}}", r"\boxed{{18}{2}}"],
    ),
    (
        "-0.5",
        [r"\boxed{-\nicefrac{1}{2}}", r"\boxed{-{1}/{2}}", r"\boxed{-0{.}5}", "\\boxed{\u20101\u20442}"],
        [r"\boxed{\nicefrac{1}{2}}"],
    ),
    (
        "1/3",
        [r"\boxed{\frac13 \approx 0.33}", r"\boxed{0.\bar3}", r"\boxed{0.\dot{3}}"],
        [r"\boxed{\frac13 \approx 0.5}", r"\boxed{\frac{33}{100} \approx 0.33}"],
    ),
    (
        40,
        ["<answer>So 120 - 80 = 40 girls are not scouts.</answer>", "#### 40 packs of M&M's"],
        ["<answer>It is not really 40.</answer>", "<answer>40 is not it, 41 is</answer>"],
    ),
    ("[12]", [r"\boxed{12}", r"\boxed{[12]}"], [r"\boxed{2}"]),
    ("7", [], ["\\boxed{1e99999999999}", "\\boxed{7/0}", "\\boxed{" + "7" * 5000 + "}"]),
]
WITH_TEXT = [
    (["Lima"], ["Lima", "\\boxed{\\text{lima}}", "**Lima**."], ["Mali", "\\boxed{Mali}", ""]),
    (["New York", "NYC"], ["\\boxed{NYC}", "new york"], ["York"]),
    ('["Lima"]', ["Lima"], ["Quito"]),
    ("\\text{(C)}", ["\\boxed{C}", "\\boxed{(C) 12}"], ["\\boxed{D}"]),
    ("\\boxed{\\textbf{(C)}\\ 12}", ["\\boxed{C}", "\\boxed{12}"], ["\\boxed{(C) 13}", "\\boxed{B}"]),
    ("(1, \\frac12)", ["\\boxed{\\left(1,0.5\\right)}"], ["\\boxed{(0.5, 1)}", "\\boxed{[1, 0.5]}"]),
    ("\\{1, 2\\}", ["\\boxed{\\{2,1\\}}"], ["\\boxed{\\{1\\}}"]),
    ("x^{2} + 1", ["\\boxed{x^2+1}", "x² + 1"], ["\\boxed{x^2+2}"]),
    ("x = 5", [], ["\\boxed{y = 5}"]),
    ({"text": ["Lima"], "answer_start": [3]}, ["Lima", "\u201cLima\u201d"], ["3"]),
    ({"target": ["Lima", "Ciudad de los Reyes"]}, ["Lima"], ["Quito"]),
    ("O'Brien Café", ["O\u2019Brien Cafe\u0301"], ["O'Brien"]),
    (r"4:30 \text{ p.m.}", [r"\boxed{4:30 PM}"], [r"\boxed{4:30 AM}"]),
    (
        "B",
        [rf"\boxed{{{text}}}" for text in ("B)", "B. 12", r"\text{B: } 12", r"\text{B) Paris}")],
        [rf"\boxed{{{text}}}" for text in ("A. 12", "(B) or (C)", "B) 1 C) 2", "B. or C", "(B)+1")],
    ),
]
IN_CUSTOM = [
    (
        18,
        ["#### 18 t-shirts", "#### [18]", "<answer>She has 18 hats!</answer>", "#### 18 N", "It is 18Mb."],
        [],
    ),
    ([1, 2, 3], ["[1, 2, 3]", "1, 2, 3"], ["3, 2, 1", "3"]),
    ("1, 2, 3", ["1,2,3"], ["3, 2, 1"]),
    ("12 Angry Men", ["12 angry men"], ["12", "12 Monkeys"]),
    ("3 pm", ["3 p.m."], ["3 am", "It is at 3 am."]),
    ("4 apples", ["\\boxed{4}"], ["4 oranges"]),
    ("4th of July", ["4th July", "The 4th of July"], ["4th of June"]),
    ("3 days after", ["\\boxed{3 days}"], ["\\boxed{3 days before}"]),
    ("5 mg/L", ["5 milligrams per litre"], ["5 mg/kg"]),
    ("salt and pepper", ["Salt and pepper."], ["salt or pepper"]),
    ("2024-01-05", ["2024-01-05"], ["2024-02-05", "5"]),
    ("C++", ["c++"], ["C"]),
    (True, ["true"], ["1"]),
]
IN_MATH = [
    ("2 h", [r"\boxed{2h}"], [r"\boxed{3h}"]),
    ("4mn", [r"\boxed{4 m n}"], [r"\boxed{4}"]),
    ("2 abc", [r"\boxed{2abc}"], [r"\boxed{2}"]),
    ("R^2 - r^2", [r"\boxed{(R - r)(R + r)}"], [r"\boxed{r^2 - R^2}", r"\boxed{0}"]),
    (r"\frac{M}{m}", [r"\boxed{M/m}"], [r"\boxed{\frac{m}{M}}", r"\boxed{1}"]),
    ("52_8", [r"\boxed{52_{8}}", r"\boxed{52}"], [r"\boxed{52_9}"]),
    (r"\emptyset", [r"\boxed{\varnothing}"], [r"\boxed{0}"]),
    ("12", ["So the answer is 12, not 13."], ["The answer is 13, not 12."]),
    ("7", ["-" * 400 + " so 7", "We add the two of them. " * 9 + "It is 7."], ["(" * 400 + "8"]),
    ("Adding them both gives us 12.", ["\\boxed{12}"], ["\\boxed{2}"]),
    ("2e+1", ["\\boxed{1 + 2e}", "\\boxed{20}"], ["\\boxed{2e}"]),
    ("1 + 2e", ["\\boxed{2e+1}"], ["\\boxed{20}"]),
    ("025", ["\\boxed{25}"], ["\\boxed{52}"]),
    ("1024", ["\\boxed{2^{10}}", "The answer is $2^{10}$.", "The answer is 1024. It took 3 steps."], []),
    ("\\sqrt{2}", ["\\boxed{1.414214}", "\\boxed{\\sqrt2 \\text{ cm}}", "√2"], ["\\boxed{1.414215}", "2"]),
    ("2c", ["\\boxed{c + c}"], ["\\boxed{2}", "\\boxed{2d}"]),
    ("2m", ["\\boxed{m \\cdot 2}"], ["\\boxed{2}"]),
    ("\\frac{x}{2}", ["\\boxed{0.5x}", "So we get $\\frac12 x$."], ["\\boxed{0.5000001x}"]),
    ("1 \\pm \\sqrt{2}", ["\\boxed{1+\\sqrt2, 1-\\sqrt2}"], ["\\boxed{1+\\sqrt2}"]),
    ("1, 2", ["\\boxed{2, 1}", "They are $1$ and $2$."], ["\\boxed{2}"]),
    ("x = 1, y = 2", ["\\boxed{y = 2, x = 1}"], ["\\boxed{x = 2, y = 1}"]),
    ("y = 2x + 1", ["\\boxed{y = 1 + 2x}", "\\boxed{2x+1}"], ["\\boxed{y = 2x - 1}"]),
    ("(-\\infty, 0.5]", ["\\boxed{x \\le \\frac12}"], ["\\boxed{(-\\infty, 0.5)}"]),
    ("(0,1) \\cup (2,3)", ["\\boxed{(2,3)\\cup(0,1)}"], ["\\boxed{(0,3)}"]),
    ("3 + 4i", ["\\boxed{4i + 3}", "\\boxed{3+4 i}"], ["\\boxed{3 - 4i}", "\\boxed{7}"]),
    (
        "\\begin{pmatrix} 1/2 \\\\ 3 \\end{pmatrix}",
        ["\\boxed{\\begin{pmatrix} 0.5 \\\\ 3 \\end{pmatrix}}"],
        ["\\boxed{\\begin{pmatrix} 3 \\\\ 0.5 \\end{pmatrix}}"],
    ),
    ("Adding them both gives the total $\\frac{3}{4}$.", ["\\boxed{0.75}"], ["\\boxed{4}"]),
]
CASES = [
    *((task, *case) for task in TASKS for case in IN_EVERY_TASK),
    *((task, *case) for task in ("custom", "math") for case in WITH_TEXT),
    *(("custom", *case) for case in IN_CUSTOM),
    *(("math", *case) for case in IN_MATH),
]


@pytest.mark.parametrize(("task", "answer", "right", "wrong"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES])
def test_a_reference_accepts_its_own_answer_and_no_other(task, answer, right, wrong):
    get_task(task).check({"answer": answer})
    assert [response for response in right + wrong if grade(task, response, answer)] == right


@pytest.mark.parametrize("exponent", [-90, -20, -7, 0, 20, 90])
def test_expressions_differ_from_changed_ones_at_any_magnitude(exponent):
    scale = f"\\times 10^{{{exponent}}}"
    for answer, same, changed in [
        (f"\\sqrt{{8}} {scale}", f"2\\sqrt{{2}} {scale}", f"\\sqrt{{7}} {scale}"),
        (f"2.5e{exponent} \\pi", f"\\frac{{5\\pi}}{{2}} {scale}", f"2.5000001e{exponent} \\pi"),
        (f"(1.5e{exponent}, x)", f"(\\frac32 {scale}, x)", f"(1.6e{exponent}, x)"),
    ]:
        assert grade("math", f"\\boxed{{{same}}}", answer)
        assert not grade("math", f"\\boxed{{{changed}}}", answer)


@pytest.mark.parametrize(
    ("name", "mark", "right", "wrong"),
    [
        ("gsm8k", "Working.\n#### %s", "20", "7"),
        ("math", "Working, so \\boxed{%s}", "20", "7"),
        ("countdown", "<think>Working.</think><answer>%s</answer>", "4 * 5", "4 + 5"),
    ],
)
def test_the_format_bonus_orders_right_answers_and_never_wrong_ones(name, mark, right, wrong):
    task = get_task(name)
    bare = mark.replace("Working.\n", "").replace("Working, so ", "").replace("Working.", "")
    endings = [
        (bare % wrong, "stop_token"),
        ("First 4 + 5 = 9, and then", "length"),
        (f"Working, so {wrong}", "stop_token"),
        (right, "stop_token"),
        (mark % right, "stop_token"),
    ]
    row = {"prompt": "q", "answer": 20, "numbers": [4, 5]}
    samples = [
        make_row_sample(row | {"response": text, "finish_reason": end}, task.thinking)
        for text, end in endings
    ]
    scores = RewardRunner(task.rewards, weights=task.weights).score(samples, [0] * 5)
    assert [score.reward for score in scores] == [0, 0, 0, 1, 1.1]


@pytest.mark.parametrize(
    ("name", "response"),
    [("gsm8k", "So \\boxed{\\$20}.\n#### %s"), ("math", "<answer>20.0</answer> \\boxed{%s}")],
)
def test_a_wrong_answer_in_the_format_that_was_asked_for_earns_no_bonus(name, response):
    task, row = get_task(name), {"prompt": "q", "answer": 20}
    samples = [make_row_sample(row | {"response": response % one}, task.thinking) for one in (20, 99)]
    scores = RewardRunner(task.rewards, weights=task.weights).score(samples, [0] * 2)
    assert [score.reward for score in scores] == [1.1, 1]
