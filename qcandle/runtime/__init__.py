"""Runs programs: devices, the state store, the engine and the scheduler."""
