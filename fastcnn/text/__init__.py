"""From files to texts, and from texts to ids. Import the submodules by name."""
