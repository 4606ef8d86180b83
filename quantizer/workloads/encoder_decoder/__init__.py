"""Models that encode a sound, a picture or a text, and then write a text for it, as Whisper and T5 do."""
