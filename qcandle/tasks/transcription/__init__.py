"""Speech to text with Whisper (Radford et al., "Robust Speech Recognition via Large-Scale Weak Supervision", 2022)."""
