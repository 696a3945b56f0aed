import asyncio

import pytest

from jupyter_gpuext.retry import Backoff, retry, retry_blocking


def test_a_backoff_grows_to_its_limit_and_starts_again():
    backoff = Backoff(1, 5)
    assert [backoff.next() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next() == 1


def retry_in_a_loop(attempt, on, delays_s):
    async def awaitable():
        return attempt()

    return asyncio.run(retry(awaitable, on, delays_s))


@pytest.mark.parametrize("run", [retry_blocking, retry_in_a_loop])
def test_only_the_named_errors_are_retried_and_only_once_for_each_delay(run):
    def attempt():
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    results = [OSError(), OSError(), "done", "unused"]
    assert run(attempt, OSError, (0, 0)) == "done"
    results = [OSError("first"), OSError("last"), "unused"]
    with pytest.raises(OSError, match="last"):
        run(attempt, OSError, (0,))
    results = [KeyError(), "unused"]
    with pytest.raises(KeyError):
        run(attempt, OSError, (0, 0))
