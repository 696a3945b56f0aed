"""How a box ends its own bill, as lines of sh that need only curl or python3. Both stages of the guard run them."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..model.guard import Way

# The key goes through standard input or a variable, so it is in no argv.
_HELPERS = """\
export AUTH="{header}"
call() {{
  if command -v curl >/dev/null; then
    printf 'header = "%s"\\n' "$AUTH" | curl -fsS -m 60 -K - -A jupyter-gpuext -X "$1" \\
      -H 'Content-Type: application/json' ${{3:+-d "$3"}} "$2"
  else
    python3 -c 'import os,sys,urllib.request as u
m,l,*b=sys.argv[1:];k,v=os.environ["AUTH"].split(": ",1)
h={{k:v,"User-Agent":"jupyter-gpuext","Content-Type":"application/json"}}
print(u.urlopen(u.Request(l,b[0].encode() if b else None,h,method=m),timeout=60).read().decode())' "$@"
  fi
}}
"""
_PICK = """pick() { python3 -c "import json,sys;d=json.load(sys.stdin);print($1)"; }\n"""


@dataclass(frozen=True)
class SelfRelease:
    """The lines of sh with which a box ends its own bill.

    Each may use `call METHOD URL [BODY]`, and `pick EXPRESSION` on JSON that is piped in as `d`.
    """

    #: Changes nothing, and succeeds only where the other two would be let through.
    check: str
    #: Empty where the box cannot do that. A stop must keep the disk.
    destroy: str = ""
    stop: str = ""
    #: What `call` authenticates with. Variables in it are expanded.
    header: str = field(default="", repr=False)
    #: Those of the boot script's variables that the lines use. A login lacks them.
    variables: tuple[str, ...] = ()

    @property
    def ways(self) -> list[Way]:
        both: list[Way] = ["stop", "destroy"]
        return [way for way in both if getattr(self, way)]

    @property
    def helpers(self) -> str:
        return _HELPERS.format(header=self.header) + _PICK * ("pick " in self.check + self.destroy + self.stop)

    def keep_variables(self, label: str) -> str:
        """For the boot script."""
        if not self.variables:
            return ""
        pairs = " ".join(f"{name}='${name}'" for name in self.variables)
        return f'(umask 077; echo "{pairs}" >"$HOME/.{label}.own")\n'

    def script(self, label: str) -> str:
        """For the second stage. It takes `check`, `stop` or `destroy`."""
        cases = "".join(f"  {verb}) {getattr(self, verb)};;\n" for verb in ("check", *self.ways))
        return f'. "$HOME/.{label}.own"\n' * bool(self.variables) + f"{self.helpers}case $1 in\n{cases}esac\n"
