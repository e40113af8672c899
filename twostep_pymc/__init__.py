"""Fit reinforcement-learning models to human choices, on PyMC."""

import logging

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# On Windows, importing PyTensor advises installing a C compiler, which nothing here needs.
logging.getLogger("pytensor.configdefaults").addFilter(lambda record: "g++ not available" not in record.getMessage())
