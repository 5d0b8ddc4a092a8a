"""How good are the predicted probabilities and error bars?"""
