"""NVML, in a child process. The plugin's own process never loads the library.

    client.py -- a socket for each call --> server.py -- calls.py, devices.py, mig.py
              <-- a socket for all Xids --- events.py

A call can hang or crash, and only the end of the process undoes either, or closes the driver for
certain. The child's modules import as little as they can, because its memory is the plugin's.
"""

from dra_driver.gpus.nvml.client import SLOW_TIMEOUT, Xid, call, follow_xids_of, pids, restart, xids

__all__ = ["SLOW_TIMEOUT", "Xid", "call", "follow_xids_of", "pids", "restart", "xids"]
