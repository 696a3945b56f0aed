"""The next step after an error, as data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One thing that the user can do. An editor shows it as a button."""

    label: str
    #: The verb to run. Null repeats the command that failed.
    verb: str | None = None
    #: What follows the verb, such as the provider after `login`.
    argument: str | None = None
    #: The flag to add, by its name in a request: `yes`, `resume`, `max_time`.
    flag: str | None = None


@dataclass(frozen=True)
class Hint:
    """What to do about an error: a sentence for the command line, and the same as steps to choose from."""

    #: It is printed after the error's message. Empty where that message says it already.
    text: str
    steps: tuple[Step, ...]


SEE_OFFERS = Step("See the offers", "offers")
RESUME = Step("Resume", "attach", flag="resume")


def again(text: str = "") -> Hint:
    """A hint to repeat the command as it was."""
    return Hint(text, (Step("Try again"),))


def run(text: str, label: str, verb: str, argument: str | None = None, flag: str | None = None) -> Hint:
    """A hint to run another verb."""
    return Hint(text, (Step(label, verb, argument, flag),))


def log_in(provider: str, opening: str = "Give it a valid one with") -> Hint:
    return run(f"{opening} `gpuext login {provider}`.", "Add a key", "login", provider)
