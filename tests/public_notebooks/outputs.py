"""What a cell showed, in a form that two runs can be compared in."""

import hashlib
import json
import re

#: What differs between any two kernels, and what stands for it.
ACCIDENTS = [
    (r"\x1b\[[0-9;]*[A-Za-z]", ""),
    (r"0x[0-9a-f]{6,}", "ADDRESS"),
    (r"\b[0-9a-f]{8}-?([0-9a-f]{4}-?){3}[0-9a-f]{12}\b", "ID"),
    (r"\S+/site-packages/", "PACKAGES/"),
    (r"\S*ipykernel_[0-9]+/[0-9]+\.py", "CELL"),
    (r"[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:,]+", "TIME"),
    (r"\[[0-9:]+<[0-9:?]+,[^]]*\]", "[RATE]"),
    (r"(?m)(   1: )pass$", r"\1"),  # in `%history`, what the plain run has in place of `%gpu attach`
    (r"(sk-(container|estimator)-id)-[0-9]+", r"\1"),
]
DISPLAYS = ("execute_result", "display_data", "update_display_data")


def is_the_relays(message):
    """Progress and notices. The box's messages keep the id that its kernel gave them."""
    return message["header"]["msg_id"].startswith(message["header"]["session"]) and message["msg_type"] != "error"


def shown_by(cell, folders, is_attached):
    """One line or more for each output, widget value and pager text.

    That a widget is opened does not count: one that comes back from a checkpoint sends its whole state again.
    """
    streams, lines = {}, [f"status: {cell.status} {cell.count}"]
    for message in cell.messages:
        kind, content = message["msg_type"], message["content"]
        if is_attached and is_the_relays(message):
            continue
        if kind == "stream":
            streams[content["name"]] = streams.get(content["name"], "") + content["text"]
        elif kind in DISPLAYS:
            lines += [f"{kind} {mime}: {_short(mime, value)}" for mime, value in sorted(content["data"].items())]
        elif kind == "error":
            lines += [f"error: {content['ename']}: {content['evalue']}", *content["traceback"]]
        elif kind == "comm_msg":
            state = content["data"].get("state", {})
            lines += [f"widget value: {state['value']}"] if "value" in state and "_model_name" not in state else []
        elif kind == "clear_output":
            lines.append(kind)
    lines += [f"{name}: {text}" for name, text in sorted(streams.items())]
    lines += [f"pager: {page['data']['text/plain']}" for page in cell.reply.get("payload", []) if "data" in page]
    text = "\n".join(lines).replace("~/", "/root/")  # IPython shortens the paths in a box's home
    for folder in folders:
        text = text.replace(str(folder), "FOLDER")
    for pattern, stand_in in ACCIDENTS:
        text = re.sub(pattern, stand_in, text)
    return text.splitlines()


def notices_of(cell):
    return [m["content"]["text"].strip() for m in cell.messages if m["msg_type"] == "stream" and is_the_relays(m)]


def files_in(folder):
    """But for Python's and git's own, which differ between any two runs."""
    paths = sorted(one for one in folder.rglob("*") if one.is_file() and not {"__pycache__", ".git"} & set(one.parts))
    return [f"{path.relative_to(folder)} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in paths]


def _short(mime, value):
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if mime.startswith("image/") else text
