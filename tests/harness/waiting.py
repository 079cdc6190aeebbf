import time


def eventually(condition, timeout=15.0):
    """The first truthy result of the condition. A failed assertion in it counts as not yet."""
    started = time.monotonic()
    while True:
        try:
            result = condition()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() > started + timeout:
                raise
        # A long wait must not take the CPU from the suites that run beside this one.
        time.sleep(min(0.02 + (time.monotonic() - started) / 20, 0.2))
