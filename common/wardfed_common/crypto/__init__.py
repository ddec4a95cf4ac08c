"""Keys, certificates and signatures, and the sealed sum that is built on them. No networking."""
