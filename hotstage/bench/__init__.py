"""The measurements behind `hotstage bench`."""
