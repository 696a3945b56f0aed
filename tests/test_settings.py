from decimal import Decimal

import pytest

from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.settings import Settings, resolve


@pytest.fixture
def settle(tmp_path):
    def settle(user="", folder="", **flags):
        for name, text in (("config.toml", user), ("gpuext.toml", folder)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        values, warnings = resolve(tmp_path / "config.toml", tmp_path, flags)
        return Settings(**values), warnings

    return settle


def test_defaults(settle):
    settings, warnings = settle()
    assert (settings.idle, settings.max_price, settings.budget, settings.env, warnings) == (900, 10, None, "auto", [])


def test_gpus_may_be_a_list_as_providers_may(settle):
    assert settle(folder='gpu = ["a100", "L40S"]')[0].gpu == "A100,L40S"


def test_flags_beat_the_folder_which_beats_the_user(settle, tmp_path):
    user = 'version = 1\nidle = "5m"\nmax_price = 2.5\nbudget = 9\nidentity = "key"'
    settings, warnings = settle(user, 'idle = "30m"\nbudget = 3\nmax-time = "8h"', budget="20")
    assert (settings.idle, settings.max_price, settings.budget, settings.max_time) == (1800, Decimal("2.5"), 20, 28800)
    assert (settings.identity, warnings) == (str(tmp_path / "key"), [])


@pytest.mark.parametrize(
    "line",
    [
        *('idle = "off"', 'idle = "2h"', "max_price = 11", "budget = 6", 'budget = "off"', 'max_time = "9h"'),
        *(
            'ssh_config = "x"',
            'identity = "x"',
            'ssh_client = "system"',
            'remote_dir = "/"',
            'env = "./x"',
            'gpu = "ssh://x"',
        ),
    ],
)
def test_a_folders_file_cannot_loosen_a_limit_or_choose_where_to_go(settle, line):
    user, name = 'budget = 5\nmax_time = "8h"', line.split()[0]
    settings, (warning,) = settle(user, line)
    assert getattr(settings, name) == getattr(settle(user)[0], name) and f"Ignored {name}" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(settle, encoding):
    assert settle('# é\r\nIdle = "30m"\r\n'.encode(encoding))[0].idle == 1800


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("idle = 30m", "not valid TOML"),
        (r'identity = "C:\Users\me\key"', "goes in single quotes"),
        ("idle = 30", "Did you mean 30m?"),
        ('idel = "30m"', "Did you mean idle?"),
        ('[gpuext]\nidle = "30m"', "section"),
        ("version = 2", "upgrade"),
        (b"# \xe9", "UTF-8"),
        ("#" * 70_000, "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(settle, text, expected):
    with pytest.raises(UsageError) as error:
        settle(folder=text)
    assert expected in str(error.value) and "gpuext.toml" in str(error.value)


def test_a_folders_file_may_say_what_the_project_needs_but_not_whom_to_trust(settle):
    wanted = 'gpu = "a100:2"\nspot = true\ndisk = 200\nprovider = ["vast", "runpod"]\nsecure = false'
    settings, warnings = settle("", wanted)
    assert (settings.gpu, settings.spot, settings.disk, settings.provider) == ("A100:2", True, 200, ("vast", "runpod"))
    assert warnings == []
    settings, warnings = settle('secure = true\nprovider = "aws"', wanted)
    assert (settings.secure, settings.provider, settings.disk, len(warnings)) == (True, ("aws",), 200, 2)


def test_a_tilde_that_names_no_user_is_part_of_the_path(settle, tmp_path):
    settings, warnings = settle('identity = "~nobody-here/key"', 'identity = "~nobody-here/key"')
    assert (settings.identity, len(warnings)) == (str(tmp_path / "~nobody-here/key"), 1)
