"""The guard's first stage: a script that starts with the box, and releases it unless a hub claims it.

It needs only sh, and curl or python3. A hub that is still setting the box up renews a lease; one that has
finished leaves a claim on the disk, so that on every later boot the script makes way for the second stage.
"""

from __future__ import annotations

import shlex

from .self_release import SelfRelease

#: How much longer a box waits for the hub than the hub waits for the box.
MARGIN_S = 300
RENEW_S = 120
_TICK_S = 10

# It counts ticks and reads no clock. It releases again and again, since only its own end confirms that.
_SCRIPT = """\
guard() {{
  left={ticks} last=
  while :; do
    now=$(cat "$HOME/.{label}" /root/.{label} /home/*/.{label})
    case $now in *claimed*) exec sh "$HOME/{boot_file}";; esac
    [ "$now" = "$last" ] || left={ticks}
    last=$now
    if [ $left -gt 0 ]; then left=$((left - 1)); else {release}; sleep 20; fi
    sleep {tick}
  done
}}
guard </dev/null
"""
_AUTHORISE = """\
h=$(getent passwd {user} | cut -d: -f6)
if [ -n "$h" ] && mkdir -p "$h/.ssh"; then
  f=$h/.ssh/authorized_keys k={key}
  grep -qsF "$k" "$f" || printf '\\n%s\\n' "$k" >>"$f"
  chown -R {user} "$h/.ssh"; chmod go-w "$h"; chmod 700 "$h/.ssh"; chmod 600 "$f"
fi
"""


def patience_s(boot_timeout_s: float) -> float:
    """How long a box waits for the hub's next sign of life."""
    return boot_timeout_s + MARGIN_S


def first_stage(label: str, release: SelfRelease | None, wait_s: float, *, foreground: bool = False) -> str:
    """Empty for a box that has no way to end itself. It goes through standard input, so no key is in an argv."""
    if not release:
        return ""
    loop = _SCRIPT.format(
        label=label, boot_file=boot_file(label), release=release.destroy, ticks=int(wait_s // _TICK_S), tick=_TICK_S
    )
    script = release.keep_variables(label) + release.helpers + loop
    start = "sh -s <<'GUARD' >/dev/null 2>&1" if foreground else "setsid sh -s <<'GUARD' >/dev/null 2>&1 &"
    return f"{start}\n{script}GUARD\n"


def authorise(user: str, public_key: str) -> str:
    """For a provider that has no other way, or no sure one, to put our key on a box.

    It may have put the key there itself, with an owner or a mode for which sshd refuses it.
    """
    return _AUTHORISE.format(user=user, key=shlex.quote(public_key))


def boot_file(label: str) -> str:
    """In the login's home folder. The second stage leaves it, to be started by."""
    return f".{label}.boot"


def renew(label: str, serial: int) -> str:
    return f'echo {serial} >>"$HOME/.{label}"'


def claim(label: str) -> str:
    return f'echo claimed >>"$HOME/.{label}" && chmod 644 "$HOME/.{label}"'
