from magnitude_controls import BATTERY, CALCULATE, NO_EMOJI

from magnitude import testing


def test_it_registers():
    assert testing.check_plugin("controls") == {
        "inline_tools": ["calculate"],
        "logits_processors": ["no-emoji"],
        "throttle_policies": ["battery"],
    }


def test_the_calculator():
    refusal = "Error: ValueError: use only numbers, + - * / and parentheses"
    results = {"1234 * 5678": "7006652", " -(1 + 2) / 4": "-0.75", "9 ** 9 ** 9": refusal}
    samples = [({"expression": expression}, result) for expression, result in results.items()]
    testing.check_inline_tool(CALCULATE, samples)


def test_the_processor():
    testing.check_logits_processor(NO_EMOJI)


def test_the_policy():
    testing.check_throttle_policy(BATTERY)
