"""How much time and memory does it take?"""
