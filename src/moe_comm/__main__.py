import sys

from moe_comm.cli import main

if __name__ == "__main__":
    sys.exit(main())
