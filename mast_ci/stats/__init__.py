"""Statistics for the gate, insights and calibration. No module here performs I/O."""
