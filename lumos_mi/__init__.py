"""lumos_mi: find where a language model holds a fact, and why it does not say it.

The names in __init__.pyi are the public interface. Each loads on first use, so importing is quick.
"""

import lazy_loader

from lumos_mi.core.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
