"""Other frameworks on Onward's core. Each is imported only when its framework is used."""
