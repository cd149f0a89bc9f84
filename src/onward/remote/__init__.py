"""`remote_dir`: a run's mirror in object storage, from which an empty machine resumes. Only `mirror` needs ranks."""
