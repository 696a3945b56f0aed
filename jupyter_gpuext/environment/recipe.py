"""What to install on a box, as plain data. The laptop decides it, and the box's installer follows it."""

from __future__ import annotations

from dataclasses import dataclass, field

#: In the box's root, for the packages that the laptop sends.
SENT_FOLDER = "sent"
#: Vast's images keep their Python here, and only an interactive shell has it on its path.
IMAGE_BIN = "/venv/main/bin"


@dataclass
class Recipe:
    """The packages of one box, where they come from, and the order in which they are installed."""

    #: By name, the requirement of every package that may be installed, and the version that each is held to.
    requirements: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    #: Installed before the first cell. The rest follow in the background.
    first: list[str] = field(default_factory=list)
    #: By top-level module, the packages that its import waits for.
    modules: dict[str, list[str]] = field(default_factory=dict)
    #: Lines of a requirement file that name no package. They may refer to the folder, so they come after it.
    unnamed: list[str] = field(default_factory=list)
    #: The project's indexes, for what a path or a URL depends on. Then those that only the box can reach, for all.
    index_options: list[str] = field(default_factory=list)
    box_only_options: list[str] = field(default_factory=list)
    #: By name, what never comes from the box's index: a file in `SENT_FOLDER` or a URL, or why it is not to be had.
    sent: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    #: Those that the laptop has from a folder, a repository or a URL, and those that a sent one asks for by its URL.
    from_laptop: list[str] = field(default_factory=list)
    named_by_url: list[str] = field(default_factory=list)
    #: The box has a GPU, so it needs the build of PyTorch that suits that and its driver.
    has_gpu: bool = False
    #: False where the installer runs on another machine than the cells, so that the index's own build must do.
    sees_driver: bool = True
    conda_channels: list[str] = field(default_factory=list)
    conda_specs: list[str] = field(default_factory=list)
    #: Each with `name`, `version`, `entry_points`, and `paths` in the folder.
    editables: list[dict[str, str | list[str]]] = field(default_factory=list)


@dataclass
class Additions:
    """What the user installed on a box, for the next one."""

    #: By name, a requirement. An empty one is a package of ours that they removed.
    pip: dict[str, str] = field(default_factory=dict)
    index_options: list[str] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    #: The arguments of each `%conda install`.
    conda: list[list[str]] = field(default_factory=list)
    version: int = 1
    #: By name, the index of a package that pip was given a password for. The password is not kept.
    private: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.pip or self.apt or self.conda)

    def with_news_of(self, other: Additions, before: Additions | None) -> Additions:
        """`before` is `other` as it was last seen. At the first look, only what we lack is news."""
        known = before.pip if before else {name: line for name, line in other.pip.items() if name in self.pip}
        pip = {name: line for name, line in other.pip.items() if known.get(name) != line}
        return Additions(
            self.pip | pip,
            self.index_options or other.index_options * bool(pip),
            list(dict.fromkeys([*self.apt, *other.apt])),
            [*self.conda, *(one for one in other.conda if one not in self.conda)],
            private=self.private | {name: other.private[name] for name in pip if name in other.private},
        )
