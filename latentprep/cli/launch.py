"""Run a job on every rank, and turn the first failure into one message and one status."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from latentprep.errors import RunError, UsageError

if TYPE_CHECKING:
    from latentprep.run.ranks import Ranks

logger = logging.getLogger(__name__)

_HOW_TO_GO_ON = "Finished work is kept: run the same command to go on."


def run_on_all_ranks(job: Callable[["Ranks"], int]) -> int:
    from latentprep.run.ranks import PeerFailed, Ranks

    ranks = Ranks()
    try:
        status = job(ranks)
    except PeerFailed as failure:
        status = failure.status
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - reported here
        status = 2 if isinstance(error, UsageError) else 1
        if ranks.is_first_to_fail():
            _report(error, ranks.rank)
            ranks.announce_failure(status)
    ranks.leave()
    return status


def run_alone(tool: Callable[[], int]) -> int:
    """Run a command that has no ranks."""
    try:
        return tool()
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - reported here
        _report(error, rank=0)
        return 2 if isinstance(error, UsageError) else 1


def _report(error: BaseException, rank: int) -> None:
    if isinstance(error, UsageError | RunError):
        logger.error("%s", error)
    elif isinstance(error, KeyboardInterrupt):
        logger.error("Interrupted. %s", _HOW_TO_GO_ON)
    elif isinstance(error, OSError) and error.filename:
        advice = "Check the disk's free space and permissions."
        logger.error("%s: %s. %s %s", error.filename, error.strerror, advice, _HOW_TO_GO_ON)
    else:
        logger.error("Rank %d failed. %s", rank, _HOW_TO_GO_ON, exc_info=error)
