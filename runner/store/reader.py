"""Read a results directory, even while it is being written."""

from typing import Any

from lowlands.store import migrations
from lowlands.store.manifest import Manifest, read_manifest
from lowlands.store.result_set import ResultSet, SummaryTables, TableChunk
from lowlands.store.schemas import build_schemas
from lowlands.store.serialization import read_tree
from lowlands.strategies.common.errors import LowlandsError
from lowlands.utils.storage import MissingFileError, Storage

STATE_DIRECTORY = "_state"  # for files that only Lowlands reads


def list_committed_files(manifest: Manifest) -> list[str]:
    """Return the files of a commit, except the manifest and `list_private_files`."""
    entries = [*manifest["snapshot"].values(), *manifest["parts"]]
    models = [entry["model"] for entry in manifest["problems"]]
    names = [*manifest["checkpoints"], *(entry["file"] for entry in entries), *models]
    return [name for name in dict.fromkeys(names) if name]


def list_private_files(manifest: Manifest) -> list[str]:
    """Return the files that contain the user's data, which may have been deleted."""
    return [entry["file"] for entry in manifest["problems"] if entry["file"]]


def read_chunks(
    storage: Storage, manifest: Manifest, entries: list[dict[str, Any]]
) -> list[TableChunk]:
    """Read the table chunks that `entries` of `manifest` describe."""
    schemas_by_table = build_schemas(manifest["tables"])
    chunks = []
    for entry in entries:
        stored_rows = storage.read_table(entry["file"], entry["rows"])
        rows = migrations.migrate_table(entry["table"], stored_rows)
        schema = schemas_by_table[entry["table"]]
        if rows.schema != schema:
            raise storage.create_corruption_error(entry["file"])
        chunks.append(TableChunk(entry["table"], entry["lifetime"], rows.cast(schema)))
    return chunks


def read_summary_tables(storage: Storage, manifest: Manifest) -> SummaryTables:
    """Read the summary tables of the commit that `manifest` describes."""
    tables = {}
    for name, entry in manifest["snapshot"].items():
        rows = storage.read_table(entry["file"], entry["rows"])
        if rows.column_names != entry["columns"]:
            raise storage.create_corruption_error(entry["file"])
        tables[name] = migrations.migrate_table(name, rows)
    return SummaryTables(**migrations.migrate_summary_tables(tables))


def read_result_set(storage: Storage) -> ResultSet:
    """Read the last commit, and retry if a newer commit replaces its files meanwhile."""
    manifest = read_manifest(storage)
    while True:
        try:
            summary_tables = read_summary_tables(storage, manifest)
            chunks = read_chunks(storage, manifest, manifest["parts"])
            return ResultSet(manifest, chunks, summary_tables)
        except MissingFileError:
            commit = manifest["commit"]
            manifest = read_manifest(storage)
            if manifest["commit"] == commit:
                raise


def read_state(storage: Storage, name: str, has_user_code: bool = False) -> Any:
    """Deserialise the file `name`; user classes are allowed only if `has_user_code`."""
    content = storage.read_file(name)
    try:
        return read_tree(content, has_user_code)
    except LowlandsError:
        raise
    except ValueError:
        raise storage.create_corruption_error(name) from None


def read_saved_problem(storage: Storage, entry: dict[str, Any]) -> Any:
    """Read the saved state of the problem `entry`, including its data if readable."""
    if entry["file"] is None:
        raise LowlandsError(
            f'the problem "{entry["name"]}" is your own code, which is never stored in a results '
            "directory; pass it again as problem=, or its TOML file with --experiment"
        )
    has_rows = entry["model"] is None or storage.is_readable(entry["file"])
    return read_state(storage, entry["file"] if has_rows else entry["model"])
