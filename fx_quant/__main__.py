"""``python -m fx_quant`` is the `fx-quant` command."""

import sys

from fx_quant.cli import main

sys.exit(main())
