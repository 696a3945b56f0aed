"""The host's side of `run --via`: the commands that the laptop's hub runs there, and the keeper of the host's hub."""
