"""`python -m trunkline.worker.engine SOCKET_FD FRONTEND_PID` runs one rank. The frontend starts it."""

from trunkline.worker.engine import startup

startup.main(startup.load_model)
