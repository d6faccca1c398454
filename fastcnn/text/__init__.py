"""From texts to ids: tokenizers and vocabularies. Import the submodules by name."""
