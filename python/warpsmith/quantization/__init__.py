"""Calibration, and quantised weights as files hold them: ours, and those of other tools."""
