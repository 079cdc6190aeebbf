"""The whole cluster as the scheduler sees it: what is offered, held and wanted, and what fits.

Pure, and free of Linux: the controller and `kubectl gpu` both decide with it.
"""
