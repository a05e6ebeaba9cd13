"""The processes that the tests run in. `install` changes Paddle for good, so pytest's own is spared."""

import legacy_migration
from legacy_migration.runtime import communication
from tests.launching import Job


def start():
    legacy_migration.install()
    communication.join()


ONE_RANK, TWO_RANKS, FOUR_RANKS = (Job(ranks, start, name=f"{ranks}ranks") for ranks in (1, 2, 4))
