"""What every layer uses: errors, logging, the operating system, caches, files and checks."""
