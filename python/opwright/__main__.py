import sys

from opwright._cli import main

sys.exit(main())
