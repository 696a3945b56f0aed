"""What cells write where no checkpoint reaches is named before a rented box goes."""

from .test_kept import vm  # noqa: F401

SERVICES = (
    "mkdir -p postgresql/main unused && touch unused/a && chown -R 999 postgresql unused && chmod 700 postgresql/main"
)


def test_a_services_folder_and_ours_are_named_once_a_cell_has_written_there(renter, vm):  # noqa: F811
    kernel = renter.attached(f"""{vm} --setup 'cd /var/lib && sudo sh -c "{SERVICES}"'""")
    said = kernel.run("x = 1\n%gpu checkpoint").stderr
    assert "will lack" not in said and "files that end" not in str(renter.session().at_risk)
    said = kernel.run(
        "!echo 1 | sudo tee /var/lib/postgresql/main/t; echo 1 | tee ../../code/a ../../state/m.pt"
    ).stderr
    said += kernel.run("%gpu sleep").stderr
    assert all(name in said for name in ("/var/lib/postgresql", "../../code/a", "../../state/m.pt"))
    assert "unused" not in said
