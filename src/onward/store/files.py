from onward.atomic_io import FileEntry, json_bytes, replace_file, sync, write_file, writing

__all__ = ["FileEntry", "json_bytes", "replace_file", "sync", "write_file", "writing"]
