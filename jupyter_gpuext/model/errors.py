"""Every failure that a user is meant to read, with a stable code, a message and a hint at the next step."""

from __future__ import annotations

from dataclasses import dataclass

from .hints import Hint, Step, again


@dataclass
class ErrorInfo:
    """An error as JSON."""

    #: The class in `model/errors.py`. Several codes may share one.
    kind: str
    message: str
    code: str = "failed"
    hint: Hint | None = None


class GpuextError(Exception):
    """An expected failure. `str()` gives the message followed by the hint's text."""

    code = "failed"
    hint: Hint | None = None
    exit_status = 1
    http_status = 500

    def __init__(self, message: str = "", *, code: str | None = None, hint: Hint | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.hint = hint or self.hint

    def __str__(self) -> str:
        if not (self.hint and self.hint.text):
            return self.message
        return self.message + ("" if self.message.endswith("\n") else " ") + self.hint.text

    @property
    def message(self) -> str:
        return super().__str__()

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(self.kind, self.message, self.code, self.hint)

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [str(self)]


class UsageError(GpuextError):
    """The command or a setting is wrong, and nothing was done."""

    code = "usage"
    exit_status = 2
    http_status = 400


class NotFound(GpuextError):
    """There is no such session, checkpoint or prompt."""

    code = "not_found"
    http_status = 404


class Refused(GpuextError):
    """The request was understood, but is not done now, or not without consent."""

    code = "refused"
    http_status = 409


class Unreachable(GpuextError):
    """No answer came, and trying again may help."""

    code = "unreachable"
    hint = again()
    http_status = 502


class TimedOut(GpuextError):
    """The time of `--timeout` has passed."""

    code = "timed_out"
    #: As `timeout` of coreutils has it.
    exit_status = 124


class AccessDenied(GpuextError):
    """An SSH key or a host key was refused, and trying again will not help."""

    code = "access_denied"
    http_status = 502


class BoxGone(GpuextError):
    """The box is no longer ours to use."""

    code = "box_gone"
    http_status = 410


class BoxStopped(BoxGone):
    """The box no longer runs, but its disk still exists."""

    code = "box_stopped"


class ProviderError(GpuextError):
    """A provider refused this one request. Each subclass tells the caller what to do next."""

    code = "provider_error"
    http_status = 502


class NoCapacity(ProviderError):
    """The offer cannot be had: try another."""

    code = "no_capacity"


class BadKey(ProviderError):
    """The provider's key is missing or refused: try another provider."""

    code = "bad_key"


class NoCredit(ProviderError):
    """The account lacks money or quota: try another provider."""

    code = "no_credit"
    #: A quota that holds for one region and one kind of rental, so that the provider's other offers may work.
    is_regional = False


class RateLimited(ProviderError):
    """The provider limits our requests: wait, then ask again."""

    code = "rate_limited"
    hint = again()
    retry_after_s: float | None = None


class Transient(ProviderError):
    """The request was not carried out: ask again."""

    code = "transient"
    hint = again()


class UnknownOutcome(ProviderError):
    """The request may have been carried out: look before asking again."""

    code = "unknown_outcome"


class Unhealthy(GpuextError):
    """This box is of no use, and another may be."""

    code = "unhealthy"


class Damaged(GpuextError):
    """Stored data fails its check, or comes from a newer release."""

    code = "damaged"


class ProtocolError(GpuextError):
    """The other side sent something that we cannot read."""

    code = "protocol_error"
    http_status = 502


def error_from(kind: str, message: str, code: str | None = None, hint: Hint | None = None) -> GpuextError:
    """Rebuild an error that crossed a process boundary. Pass no hint from a box, which must not choose our buttons."""
    classes = {cls.__name__: cls for top in GpuextError.__subclasses__() for cls in (top, *top.__subclasses__())}
    return classes.get(kind, GpuextError)(message, code=code, hint=hint)


def needs_consent(message: str, next_step: str, *other_steps: Step) -> Refused:
    """For a question that was not agreed to. `next_step` is the sentence with --yes.

    After an answer of No, the hub takes its steps away, and editors then show no error.
    """
    return Refused(message, code="needs_consent", hint=Hint(next_step, (Step("Ask again", flag="yes"), *other_steps)))


def session_in_use(message: str, next_step: str, fresh_label: str = "Start fresh") -> Refused:
    """The error for an `attach` that needs --resume or --fresh."""
    steps = (Step(fresh_label, flag="fresh"), Step("Resume", flag="resume"))
    return Refused(message, code="session_in_use", hint=Hint(next_step, steps))


def newer_format(what: str, found: object, supported: int) -> Damaged:
    return Damaged(
        f"{what} has format version {found}, and this release reads version {supported}. Upgrade jupyter-gpuext."
    )
