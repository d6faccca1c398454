"""What several backends share. None of it is a backend itself."""
