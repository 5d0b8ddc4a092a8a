"""Does it find the inputs that are unfamiliar, or worth labelling?"""
