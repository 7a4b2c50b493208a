"""The machine's side of a job: files, caches, threads and progress."""
