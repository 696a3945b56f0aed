"""Which git commands a copy of the laptop's repository can answer truthfully, and without a change to itself."""

from __future__ import annotations

import re

NEXT_STEP = "Run git in a %%local cell."
#: They do not depend on the repository that they are run in.
INDEPENDENT = (
    *("", "version", "help", "clone", "ls-remote", "credential", "credential-store", "credential-cache"),
    *("check-ref-format", "stripspace", "patch-id", "merge-file", "interpret-trailers", "var", "upload-pack"),
)
#: They compare the work tree.
COMPARING = ("status", "diff", "diff-files", "diff-index", "describe", "ls-files", "update-index")
#: They print commits.
LOGGING = ("log", "show", "shortlog")
_READING = (
    *("clean", "rev-parse", "rev-list", "merge-base", "name-rev", "ls-tree", "cat-file"),
    *("diff-tree", "check-ignore", "check-attr", "grep", "archive"),
)
_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source")
_NEEDS_ALL = re.compile(r"--(all|branches|tags|remotes|glob|reflog|walk-reflogs|grep|author|committer)(=.*)?|-g")
#: A field of a tag or a commit other than its name, id, type and time.
_PRINTS_TEXT = re.compile(
    r"%\((?!\*?(refname|objectname|objecttype|object|type|tag|parent|(creator|tagger|committer)date"
    r"|HEAD|upstream|symref|color|align|if|then|else|end)[:)])"
)
#: The refs through which git reads earlier commits would be listed, and their messages searched.
_SEES_REPLACEMENTS = re.compile(r"--(all|glob(=.*)?)|:/.*|.*\^\{/.*")
_ONLY_IDS = re.compile(r"--(format=|pretty=)(t?format:)?([^%]*%([HhPpn]|ct))+[^%]*")
_LISTING = r"-l|--list|--(sort|format|points-at|contains|merged|no-merged|color|column)(=.*)?|--no-col(or|umn)"


def split(words: list[str]) -> tuple[list[str], str, list[str]]:
    """Git's own options, the verb, and the verb's words."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in _WITH_VALUE else 1
    return words[:at], "".join(words[at : at + 1]), words[at + 1 :]


def options_of(words: list[str]) -> list[str]:
    return words[: words.index("--")] if "--" in words else words


def is_independent(verb: str, words: list[str]) -> bool:
    if verb == "config":
        return any(word in ("--global", "--system", "-f") or word.startswith("--file") for word in words)
    if verb == "lfs":
        return words[:1] in ([], ["install"], ["version"], ["--version"], ["env"], ["clone"])
    return verb in INDEPENDENT or (verb == "diff" and "--no-index" in words) or words in (["--help"], ["-h"])


def prints_only_ids(verb: str, words: list[str]) -> bool:
    formats = [word for word in options_of(words) if re.match("--(format|pretty|oneline)", word)]
    return verb != "shortlog" and bool(formats) and bool(_ONLY_IDS.fullmatch(formats[-1]))


def shows_no_content(words: list[str]) -> bool:
    names_file = any(":" in word and not word.startswith("-") for word in words)
    return not names_file and not {"-s", "--no-patch", "--quiet"}.isdisjoint(words)


def is_answerable(verb: str, words: list[str]) -> bool:
    flags = [word for word in options_of(words) if word.startswith("-")]
    others = [word for word in words if not word.startswith("-")]
    match verb:
        case "log" | "show" | "shortlog" | "rev-list":
            is_printed = verb == "rev-list" and any(re.match("--(pretty|format|oneline|header)", f) for f in flags)
            return not is_printed and not any(map(_NEEDS_ALL.fullmatch, flags))
        case "rev-parse":
            return not any(map(_SEES_REPLACEMENTS.fullmatch, options_of(words)))
        case "describe":
            return "--contains" not in flags
        case "update-index":
            return all(
                re.fullmatch("-q|--(really-)?refresh|--ignore-(submodules|missing)|--unmerged", w) for w in words
            )
        case "show-ref":
            return bool(others) or "--tags" in flags
        case "for-each-ref":
            return any(word.startswith("refs/tags") for word in others) and not _PRINTS_TEXT.search(" ".join(words))
        case "branch" | "tag":
            is_listing = not others or any(re.match("-l|--(list|points-at|contains|merged)", f) for f in flags)
            known = _LISTING + "|--show-current|-v+|--verbose" * (verb == "branch")
            return (
                is_listing
                and not _PRINTS_TEXT.search(" ".join(words))
                and all(re.fullmatch(known, flag) for flag in flags)
            )
        case "config":
            if others[:1] in (["get"], ["list"]) or any(re.match("--get|--list|-l$", flag) for flag in flags):
                return True
            return len(others) == 1 and "." in others[0] and not any(re.match("--(unset|re)", f) for f in flags)
        case "remote":
            return others[:1] in ([], ["get-url"])
        case "symbolic-ref":
            return len(others) == 1 and not {"-d", "--delete"}.intersection(flags)
        case "submodule":
            return others[:1] in ([], ["status"])
        case "apply":
            return not any(re.match("--(index|cached|3way|intent)|-[3N]", flag) for flag in flags)
        case "hash-object":
            return "-w" not in flags
    return verb in COMPARING or verb in _READING
