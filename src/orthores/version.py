"""The package's version, and when this process first imported it."""

import time

VERSION = "0.1.0"
IMPORTED_AT = time.time()  # a file that was saved later may differ from its module
