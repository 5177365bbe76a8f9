"""Other libraries' functions under their own names and signatures: code moves over by changing its import."""
