import json
import sys

from tests.support.clouds import tool
from tests.support.clouds.vendors.lambda_cloud import _instance_type


def command_table(clouds, folder, *, guarded=False, **changes):
    """For `config.toml`: it sells what the simulator of Lambda has in stock."""
    sim, key = clouds["lambda"], folder / "tool-key"
    key.write_text(sim.key)
    url = sim.url.removesuffix(sim.base) + sim.base
    run = f"{sys.executable} -IS {tool.__file__} {url} {key}"
    commands = {
        "create": f'{run} create "$GPUEXT_LABEL" "$GPUEXT_MACHINE" "$GPUEXT_REGION" "$GPUEXT_PUBLIC_KEY_FILE"',
        "address": f'{run} address "$GPUEXT_LABEL" {clouds.urls["GPUEXT_SSH_PORT"]}',
        "list": f"{run} list | cat",
        "destroy": f'{run} destroy "$GPUEXT_LABEL"',
    }
    if guarded:
        sim.lent = [tool.__file__, key]
        commands |= {"self_destroy": commands["destroy"], "self_check": commands["list"]}
    lines = ["[command]", *(f"{name} = {json.dumps(line)}" for name, line in (commands | changes).items())]
    for stock in sim.stocks or [None]:
        name, gpu = (_instance_type(stock)["name"], stock.gpu) if stock else ("none", "T4")
        lines += ["[[command.machines]]", f'name = "{name}"', f'gpu = "{gpu}"']
        lines += (
            [f"price = {stock.usd}", f"count = {stock.count}", f'region = "{stock.region}"'] if stock else ["price = 1"]
        )
    return "\n".join(lines) + "\n"
