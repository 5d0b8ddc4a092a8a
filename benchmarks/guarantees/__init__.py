"""Do the conformal guarantees and PAC-Bayes bounds hold, and how tight are they?"""
