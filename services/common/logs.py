"""One log format for every process."""

import logging


def configure(service_name: str, level: str) -> None:
    """Logs to stderr: trunkline's own lines from `level` up, and other libraries' only from warnings up."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {service_name}: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(threshold, logging.WARNING),
        force=True,
    )
    for name in ("trunkline", "__main__"):
        logging.getLogger(name).setLevel(threshold)
