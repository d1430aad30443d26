import sys

from qcandle.cli import main

sys.exit(main())
