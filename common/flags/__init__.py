"""From a script's flags and its recipe to the settings of a run."""
