"""The directories of `connect`: one per problem, inside the search's results directory.

Each holds an experiment of one run, so it is committed and resumed like any other. The search's own
commits hold its results, as the table `saddles` and additional rows of `minima`.
"""

from lowlands.store.reader import STATE_DIRECTORY
from lowlands.utils.storage import Storage

DIRECTORY_PREFIX = "landscape-"


def get_saddle_directory(storage: Storage, problem_index: int) -> Storage:
    """Return the saddle directory of the manifest's problem `problem_index`."""
    return storage.get_subdirectory(f"{STATE_DIRECTORY}/{DIRECTORY_PREFIX}{problem_index}")


def list_saddle_directories(storage: Storage) -> list[Storage]:
    """Return the saddle directories that exist in `storage`."""
    names = [
        name for name in storage.list_names(STATE_DIRECTORY) if name.startswith(DIRECTORY_PREFIX)
    ]
    return [storage.get_subdirectory(f"{STATE_DIRECTORY}/{name}") for name in names]
