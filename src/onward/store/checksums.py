from onward.checksums import checksum_of_files, new_checksum

__all__ = ["checksum_of_files", "new_checksum"]
