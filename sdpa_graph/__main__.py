import sys

from sdpa_graph.cli import main

if __name__ == "__main__":
    sys.exit(main())
