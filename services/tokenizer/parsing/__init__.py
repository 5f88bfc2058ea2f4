"""What tool parsers and reasoning parsers share: the text that they read, and the message that they build."""
