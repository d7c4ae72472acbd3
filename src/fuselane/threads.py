"""Work on another thread. A thread pool refuses it once the main thread has ended, though callers may still run."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def start[Result](job: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run).start()
    return future
