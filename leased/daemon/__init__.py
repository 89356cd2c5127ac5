"""The world around the scheduler: NVML, processes, sockets, SQLite, metrics and config."""
