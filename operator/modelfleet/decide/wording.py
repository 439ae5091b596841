"""Makes whole sentences of counts and of other programs' messages."""

import re

_LOG_LINES = 12
_LOG_CHARACTERS = 1500
_SECRETS = re.compile(r"\bhf_\w+|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=\w\?)\w[^\s'\"]*=[^\s'\"]*")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ready_count(ready: int, wanted: int, noun: str = "replica") -> str:
    """Say how many replicas are ready. More may be ready than are wanted, as during a rollout."""
    subject = counted(ready, noun) if ready > wanted else f"{ready} of {counted(wanted, noun)}"
    return f"{subject} {'is' if 1 in (ready, max(ready, wanted)) else 'are'} ready."


def sentence(text: str) -> str:
    """End a text with a full stop, so that another sentence can follow it."""
    text = text.rstrip(" \n,;:")
    return text if text.endswith((".", "?", "!")) else f"{text}."


def shortened(text: str, most_characters: int) -> str:
    """Cut a long text between two words, and show that it was cut."""
    if len(text) <= most_characters:
        return text
    return text[: most_characters - 4].rsplit(" ", 1)[0].rstrip(",;:") + " ..."


def log_tail(log: str) -> str:
    """Return the end of a log, without tokens, passwords in addresses, or signed queries."""
    lines = _SECRETS.sub("<hidden>", log).strip().splitlines()
    return "\n".join(lines[-_LOG_LINES:])[-_LOG_CHARACTERS:]


def scheduler_cause(message: str) -> str:
    """Return the scheduler's reasons, without its report on preemption and on resource claims."""
    reasons, is_cut, _ = message.partition(" preemption:")
    if is_cut and reasons.endswith(","):
        reasons = reasons.rpartition(". ")[0] or reasons
    return sentence(reasons)


def refusal_cause(message: str) -> str:
    """Return why a pod was refused. The pod's name is left out, since it differs at each try."""
    return sentence(re.sub(r"^.*(?:is forbidden|is invalid|Error creating): ", "", message, flags=re.DOTALL))
