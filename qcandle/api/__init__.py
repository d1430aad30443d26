"""`Model`, `load` and `convert`, and all else that the command line and the server build on."""
