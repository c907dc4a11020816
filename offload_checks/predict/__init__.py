"""Where traffic would run, as a private copy of the switch translates it."""
