"""Each way in which Python or a library reports an error, in a process whose log is set up as a member's is."""

import subprocess
import sys

PROGRAM = """
import asyncio, logging, sys, threading, warnings
from baton_deploy.cli.main import _start_logging
from baton_shared.logs.privacy import censor_uncaught_errors

_start_logging()
censor_uncaught_errors()
private = sys.argv[1]

def fail(*_):
    try:
        {}[private]
    except KeyError as error:
        raise ValueError(private) from error

async def fail_in_a_task():
    fail()

async def fail_on_the_loop():
    asyncio.get_running_loop().call_soon(fail, private)
    asyncio.create_task(fail_in_a_task())
    await asyncio.sleep(0.01)

class FailsAtItsEnd:
    __del__ = fail

asyncio.run(fail_on_the_loop())
FailsAtItsEnd()
(thread := threading.Thread(target=fail)).start()
thread.join()
warnings.warn(private)
logging.getLogger("library").warning("Cannot read %r", private)
logging.getLogger("library").warning(f"Cannot read {private}")
logging.getLogger("baton_worker.engine").error("A step failed", exc_info=OSError(28, private))
raise ExceptionGroup(private, [UnicodeError(private)])
"""


def test_an_error_is_logged_by_its_type_and_place_and_never_by_its_text():
    log = subprocess.run([sys.executable, "-c", PROGRAM, "narwhal"], capture_output=True, text=True).stderr
    assert "narwhal" not in log
    assert log.count("in fail\nKeyError\n") == log.count("in fail\nValueError\n") == 4
    for kept in ("Cannot read ...", "A step failed", "OSError: No space left on device", "UnicodeError"):
        assert kept in log
