"""Each route's request and the form of its answer. Nothing here waits, or knows of a socket."""
